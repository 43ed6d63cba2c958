# ruff: noqa  # FORWARDER
from jaxloader.datasets.tokens import Isolation as Isolation
from jaxloader.datasets.tokens import WindowSpec as Cutting
from jaxloader.datasets.tokens import WindowSource as Windows
from jaxloader.datasets.tokens import JoinedWindows as JoinedWindows

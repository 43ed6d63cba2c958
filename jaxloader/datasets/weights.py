# ruff: noqa  # FORWARDER
from jaxloader.datasets.mixture import as_percentages as as_percentages
from jaxloader.datasets.mixture import as_source_code as as_source_code
from jaxloader.datasets.mixture import shares_of as shares_of

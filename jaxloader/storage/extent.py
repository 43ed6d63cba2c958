# ruff: noqa  # FORWARDER
from jaxloader.storage.files import Extent as Extent

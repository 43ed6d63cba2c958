# ruff: noqa  # FORWARDER
from jaxloader.storage.concatenated import ConcatenatedArray as JoinedArray

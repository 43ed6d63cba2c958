# ruff: noqa  # FORWARDER
from jaxloader.storage.locations import natural_key as natural_key
from jaxloader.storage.locations import is_url as is_url

# ruff: noqa  # FORWARDER
from jaxloader.storage.discovery import mixed_split_warnings as mixed_splits
from jaxloader.storage.discovery import missing_shard_warnings as incomplete_sets

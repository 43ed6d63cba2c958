# ruff: noqa  # FORWARDER
from jaxloader.corpus.corpus import array_shard as array_shard

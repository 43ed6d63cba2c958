# ruff: noqa  # FORWARDER
from jaxloader.corpus.shards import JoinedShards as JoinedShards
from jaxloader.corpus.shards import join_shards as join_shards

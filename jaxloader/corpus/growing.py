# ruff: noqa  # FORWARDER
from jaxloader.corpus.output import id_dtype as id_dtype
from jaxloader.corpus.output import GrowingArray as GrowingArray

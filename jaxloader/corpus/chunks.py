# ruff: noqa  # FORWARDER
from jaxloader.corpus.output import Origins as Origins
from jaxloader.corpus.output import origins_of as origins_of
from jaxloader.corpus.output import Chunk as Chunk

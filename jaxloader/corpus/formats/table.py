# ruff: noqa  # FORWARDER
from jaxloader.corpus.formats.registry import FORMATS as FORMATS

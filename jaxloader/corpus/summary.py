# ruff: noqa  # FORWARDER
from jaxloader.corpus.output import Summary as Summary
from jaxloader.corpus.output import summarize as summarize

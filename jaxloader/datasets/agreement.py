# ruff: noqa  # FORWARDER
from jaxloader.datasets.tokenizer_mismatch import TokenizerMismatch as Disagreement
from jaxloader.datasets.tokenizer_mismatch import tokenizer_mismatch as tokenizer_disagreement

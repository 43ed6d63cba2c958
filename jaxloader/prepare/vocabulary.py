# ruff: noqa  # FORWARDER
from jaxloader.prepare.tokenizer_training import train_tokenizer as train_tokenizer

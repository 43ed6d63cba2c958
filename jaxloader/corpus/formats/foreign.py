# ruff: noqa  # FORWARDER
from jaxloader.corpus.formats.not_tokens import RECORDS_ADVICE as RECORDS

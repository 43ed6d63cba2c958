# ruff: noqa  # FORWARDER
from jaxloader.corpus.discovery import is_metadata as is_paperwork
from jaxloader.corpus.discovery import is_other_data as is_stray
from jaxloader.corpus.discovery import abbreviate as some

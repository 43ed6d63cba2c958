# ruff: noqa  # FORWARDER
from jaxloader.storage.discovery import walk as walk
from jaxloader.storage.discovery import list_files as files_at

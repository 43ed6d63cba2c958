# ruff: noqa  # FORWARDER
from jaxloader.storage.atomic_write import PARTIAL_NAME_PATTERN as PARTIAL
from jaxloader.storage.atomic_write import DISK_FULL as DISK_FULL
from jaxloader.storage.atomic_write import temporary_file as draft
from jaxloader.storage.atomic_write import publish as publish
from jaxloader.storage.atomic_write import created_meanwhile as appeared

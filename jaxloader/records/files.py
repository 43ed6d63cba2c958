# ruff: noqa  # FORWARDER
from jaxloader.records.load import record_files as record_files
from jaxloader.records.load import has_record_suffix as is_named_as_records

# ruff: noqa  # FORWARDER
from jaxloader.records.nested_values import parse_nested as nested
from jaxloader.records.nested_values import drop_null_padding as unpadded
from jaxloader.records.nested_values import arrow_records as arrow_records
from jaxloader.records.nested_values import table_records as table_records

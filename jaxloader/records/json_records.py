# ruff: noqa  # FORWARDER
from jaxloader.records.json_reader import read_json as read_json

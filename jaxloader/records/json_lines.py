# ruff: noqa  # FORWARDER
from jaxloader.records.jsonl_reader import json_batches as json_runs

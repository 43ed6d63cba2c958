# ruff: noqa  # FORWARDER
from jaxloader.records.parquet_reader import MAGIC as MAGIC
from jaxloader.records.parquet_reader import parquet_batches as parquet_runs

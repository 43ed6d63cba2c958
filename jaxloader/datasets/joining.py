# ruff: noqa  # FORWARDER
from jaxloader.datasets.example_base import concat

# ruff: noqa  # FORWARDER
from jaxloader.datasets.checks import check_dataset

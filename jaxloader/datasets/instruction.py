# ruff: noqa  # FORWARDER
from jaxloader.datasets.example_base import ExampleDatasetBase as InstructionDataset, UnpackedDataset

# ruff: noqa  # FORWARDER
from jaxloader.datasets.finetuning import (
    AlpacaDataset,
    ChatDataset,
    ExampleDataset,
    PreferenceDataset,
    PromptDataset,
    kind_of,
)

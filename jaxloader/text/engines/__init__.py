"""One engine for each kind of tokenizer. They all implement `base.Engine`."""

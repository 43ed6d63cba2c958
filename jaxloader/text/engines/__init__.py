"""The kinds of tokenizer, a module each, behind the one interface in `base`."""

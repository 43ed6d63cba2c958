"""Tokenizers, record files, and prompt and chat templates."""

"""Tokenizers, templates, and the recipes that turn a record into ids and a loss mask."""

"""Streams: a series of ordinary datasets, each built from one chunk of records."""

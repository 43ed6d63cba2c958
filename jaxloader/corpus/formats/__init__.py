"""The token file formats. Each module reads and writes one, and `registry.py` lists them."""

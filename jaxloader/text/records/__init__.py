"""Files of records, in whatever way they were saved: bytes, then text, then dicts, then fields."""

from jaxloader.text.records.compression import decompressed
from jaxloader.text.records.decoding import stream_text
from jaxloader.text.records.fields import field, text_field
from jaxloader.text.records.load import load_records, located, stream_records
from jaxloader.text.records.places import Place, Records

__all__ = [
    "Place",
    "Records",
    "decompressed",
    "field",
    "load_records",
    "located",
    "stream_records",
    "stream_text",
    "text_field",
]

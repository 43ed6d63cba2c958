"""`Span`: where the tokens of a row came from."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Span:
    """A run of tokens within one file and one document, or one record. Fields that are unknown are None."""

    file: str | None = None
    """The token file or record file."""
    start: int | None = None
    """The first token, counted from the start of `file`, or of the array."""
    stop: int | None = None
    """One past the last token."""
    document: int | None = None
    """The document's number from 0, in the whole corpus as it was loaded."""
    record: int | None = None
    """The record's number from 0, among the records as they were given."""
    origin: str | None = None
    """Where the text came from, such as "web.jsonl:17"."""

    def __str__(self) -> str:
        tokens = "" if self.start is None else f"[{self.start}:{self.stop}]"
        parts = [
            (self.file or "") + tokens,
            "" if self.document is None else f"document {self.document}",
            "" if self.record is None else f"record {self.record}",
            f"({self.origin})" if self.origin else "",
        ]
        return " ".join(filter(None, parts))

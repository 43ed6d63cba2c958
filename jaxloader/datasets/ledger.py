"""What is known about each example besides its tokens: where it came from, and what became of it."""

import dataclasses
import os

import numpy as np

from jaxloader.spans import Span

ENTRY = np.dtype(
    [
        ("record", np.int64),
        ("file", np.int32),  # An index into Ledger.files.
        ("line", np.int64),  # 0 if it is unknown.
        ("length", np.int64),  # Before any cut; of a pair, the longer side's.
        ("tokens", np.int64),
        ("learned", np.int64),
        ("idle", np.bool_),  # It has nothing to learn; of a pair, one side has nothing.
    ]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """The figures of an instruction dataset. A pair is one example, and its tokens are both sides'."""

    records: int
    """The records that were given."""
    examples: int
    """Those that were kept."""
    rows: int
    """As many as examples, or fewer once they are packed."""
    truncated: int
    dropped: int
    nothing_to_learn: int
    """The examples without a learned label, or with a side that has none."""
    longest: int
    """The `context_len` that would hold every record whole."""
    tokens: int
    """The inputs that are not padding."""
    learned_tokens: int
    fill: float
    """The share of the rows' slots that is not padding."""


@dataclasses.dataclass(frozen=True)
class Ledger:
    """An entry for each example, in the dataset's order, and the lengths of the records that were dropped."""

    entries: np.ndarray
    files: tuple[str | None, ...]
    dropped: np.ndarray

    def part(self, indices: np.ndarray) -> "Ledger":
        return Ledger(self.entries[indices], self.files, self.dropped[:0])

    def span(self, index: int) -> Span:
        entry = self.entries[index]
        file = self.files[entry["file"]]
        origin = f"{os.path.basename(file)}:{entry['line']}" if file and entry["line"] else None
        return Span(file=file, record=int(entry["record"]), origin=origin)

    def stats(self, rows: int, context_len: int, sides: int) -> Stats:
        entries = self.entries
        tokens = int(entries["tokens"].sum())
        return Stats(
            records=len(entries) + len(self.dropped),
            examples=len(entries),
            rows=rows,
            truncated=int((entries["length"] > context_len).sum()),
            dropped=len(self.dropped),
            nothing_to_learn=int(entries["idle"].sum()),
            longest=int(max(entries["length"].max(initial=0), self.dropped.max(initial=0))),
            tokens=tokens,
            learned_tokens=int(entries["learned"].sum()),
            fill=tokens / max(1, rows * context_len * sides),
        )

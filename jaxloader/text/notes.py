"""Notes: what reading the records found, counted so that a dataset can give one warning for all of them.

A note is a sentence for the user. In it, `{records}` or `{pairs}` stands for the number of records that gave the
note, and the place of the first. A note that starts with COUNTER_PREFIX is only counted, and is never shown.
"""

from collections.abc import Iterable

from jaxloader.records import RecordLocation
from jaxloader.terminal import counted

COUNTER_PREFIX = "="
RECORD = COUNTER_PREFIX + "record"
"""Every record gives this note, so its count is the number of records."""
EMPTY_ANSWER = "There is an empty answer in {records}. Remove such records, unless you intend that."
TYPED_TOKEN = (
    "In {records}, a text starts or ends with a special token, typed out. It is encoded as ordinary text, not as "
    "that token. Remove it from the records: the template and the dataset add the real special tokens."
)
NoteCounts = dict[str, list]
"""Maps each note to `[count, first place]`, in order of first appearance. It is plain JSON, so a cache can store it."""


def count_notes(counts: NoteCounts, notes: Iterable[str], place: RecordLocation) -> None:
    """Adds the notes of one record to `counts`."""
    for note in notes:
        if note in counts:
            counts[note][0] += 1
        else:
            counts[note] = [1, str(place)]


def merge_notes(counts: NoteCounts, later: NoteCounts) -> None:
    """Adds the counts of later records to `counts`."""
    for note, (count, first) in later.items():
        counts.setdefault(note, [0, first])[0] += count


def count_of(counts: NoteCounts, note: str) -> int:
    return counts[note][0] if note in counts else 0


def format_notes(counts: NoteCounts) -> list[str]:
    """Returns the notes that are for the user, with their counts and places filled in."""
    # If only one of many records types a special token, its text is probably about that token.
    ignored = TYPED_TOKEN if count_of(counts, TYPED_TOKEN) == 1 < count_of(counts, RECORD) else None
    return [
        _format(note, *counts[note])
        for note in counts
        if not note.startswith(COUNTER_PREFIX) and note != ignored
    ]


def _format(note: str, count: int, first: str) -> str:
    noun = "pair" if "{pairs}" in note else "record"
    place = f"the first: {first}" if count > 1 else first
    return note.replace(f"{{{noun}s}}", f"{counted(count, noun)} ({place})")

"""Warnings about files that each open, but may not belong together in one corpus."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from posixpath import basename

import numpy as np

from jaxloader.corpus.discovery import TokenFile, abbreviate
from jaxloader.corpus.shards import Shard
from jaxloader.storage.discovery import missing_shard_warnings, mixed_split_warnings
from jaxloader.storage.locations import Location

_AUXILIARY = re.compile(
    r"((loss|labels?|attention|attn)?mask|offset|label)s?|(doc|seq)?(lens|lengths)|idx|index|indices|boundaries"
    r"|(position|segment|weight|score|start|end|bound|pointer|size)s|(position|segment|doc) ids"
)
_WORD = re.compile("[a-z]+")
# Words that say which file of a set this is, and not what it holds.
_FILLER = re.compile(r"part|shard|chunk|rank|of|train|val|valid|validation|test|document|sentence")


class AuxiliaryFiles:
    """Filters out masks, offsets and similar arrays among token files, unless the user `asked` for them by name."""

    def __init__(self, asked: set[Location]) -> None:
        self._asked, self._found = asked, list[Location]()

    def filter(self, files: Sequence[TokenFile], suspects: Sequence[bool]) -> list[bool]:
        """Returns whether to read each file. If all are suspects, all are read, since they describe no other ids."""
        if all(suspects):
            return [True] * len(files)
        self._found += [file.location for file in compress(files, suspects)]
        return [
            not suspect or file.location in self._asked for file, suspect in zip(files, suspects, strict=True)
        ]

    def filter_by_name(self, files: list[TokenFile]) -> list[TokenFile]:
        """Returns the files to read, judged by their names and then by their folders' names, as in `masks/0.npy`."""
        files = list(
            compress(files, self.filter(files, [has_auxiliary_name(file.location.name) for file in files]))
        )
        named = {location.path for location in self._asked}
        folders = [None if file.listed else file.location.path.rpartition("/")[0] for file in files]
        suspects = {
            folder for folder in set(folders) - named if folder and has_auxiliary_name(basename(folder))
        }
        return list(compress(files, self.filter(files, [folder in suspects for folder in folders])))

    def warnings(self) -> Iterator[str]:
        found = dict.fromkeys(self._found)
        if read := [file.path for file in found if file in self._asked]:
            yield (
                f"These files are read as ids, but seem to hold masks, offsets or similar values: {abbreviate(read)}. "
                "Remove any that hold no ids from the list."
            )
        if skipped := [file.path for file in found if file not in self._asked]:
            yield (
                f"Skipped files that seem to hold masks, offsets or similar values: {abbreviate(skipped)}. To keep a "
                "mask or document ends, pass the documents to jl.convert, as docs/guides/importing.md shows. To read "
                "such a file as ids, name it in a list."
            )


def has_auxiliary_name(name: str) -> bool:
    """Returns whether the last meaningful word of a name says that the file holds masks, offsets or the like.

    >>> [has_auxiliary_name(name) for name in ("labels_mask_part_0000.npy", "doc_offsets.bin", "mask_filling.bin")]
    [True, True, False]
    """
    return _words_are_auxiliary(tuple(_WORD.findall((name.rpartition(".")[0] or name).lower())))


@functools.lru_cache(64)  # The files of a set differ only in their numbers.
def _words_are_auxiliary(words: tuple[str, ...]) -> bool:
    telling = [word for word in words if not _FILLER.fullmatch(word)]
    return any(_AUXILIARY.fullmatch(" ".join(telling[-count:])) for count in (1, 2))


def looks_auxiliary(shard: Shard, head: bytes) -> bool:
    """Returns whether a raw or .npy array, whose file begins with `head`, looks like a mask or offsets."""
    _, offset, _, dtype = shard.tokens
    count = (len(head) - offset) // dtype.itemsize
    if shard.format not in ("raw", "npy") or count < 12:
        return False
    numbers = np.frombuffer(head, dtype, count, offset)
    if max(first := numbers[:12].tolist()) > 1 and first != sorted(
        first
    ):  # The first few values rule out real ids.
        return False
    if (numbers[1:] < numbers[:-1]).any():
        return count >= 32 and numbers.max() == 1 and numbers.min() == 0
    # Ids that count upwards are common in tests, but their steps are even.
    return len(np.unique(np.diff(numbers))) > 6


def file_set_warnings(groups: Sequence[Sequence[TokenFile]], given: Sequence[Location]) -> Iterator[str]:
    """Yields warnings about mixed splits and missing parts among the files of each `given` path."""
    for group in groups:
        yield from mixed_split_warnings([file.location.path for file in group])
    files = [file.location for group in groups for file in group if not file.listed]
    if files != list(given[:1]):  # A user who names a single part means only that part.
        yield from missing_shard_warnings(files)


def shard_warnings(shards: Sequence[Shard]) -> Iterator[str]:
    """Yields warnings about shards that differ in having document ends, or in their tokenizers."""
    without = [shard.tokens.file.name for shard in shards if not shard.documents]
    if 0 < len(without) < len(shards):
        yield f"The corpus has no document_ends, since these of its files record none: {abbreviate(without)}"
    tokenizers = {shard.tokenizer.digest: (shard.tokenizer, shard) for shard in shards if shard.tokenizer}
    if len(tokenizers) > 1:
        folders = [
            f"{shard.tokens.file.name.rpartition('/')[0]} by {info.name} (end id {info.eos_id})"
            for info, shard in tokenizers.values()
        ]
        yield (
            f"These folders were made by different tokenizers, so one id may mean different text in each: "
            f"{abbreviate(folders)}. Run `jaxloader tokenize` on all the text with one tokenizer."
        )

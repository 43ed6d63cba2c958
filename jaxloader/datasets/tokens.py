"""`TokenDataset`: windows of a fixed length over a corpus, for next-token prediction."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxloader.aliases import Array
from jaxloader.arguments import INT32_MAX, first_outside, flag, integer
from jaxloader.corpus.corpus import Corpus, as_corpus, store_of
from jaxloader.corpus.shards import join_shards
from jaxloader.corpus.store import Selection, Store
from jaxloader.datasets.base import Fingerprint, RowDataset, RowTokens, Source
from jaxloader.datasets.rows import Rows, add_prefix, bits, bits_at
from jaxloader.errors import DataError
from jaxloader.spans import Span
from jaxloader.terminal import counted, warn


class TokenDataset(RowDataset):
    """A dataset of fixed-length windows over token ids, for pre-training.

    Row `i` has the inputs `tokens[s : s + context_len]`, where `s = i * stride`, and each label is the token after
    its input. With `stride=context_len` an epoch shows each token once. With stride 1 it shows each token
    `context_len` times.

    Args:
        tokens: A `Corpus`, an array or a list of ids.
        context_len: The number of inputs in a row.
        stride: The number of tokens between the starts of neighbouring rows. The default, 1, gives overlapping
            windows. Pass `context_len` for ordinary epochs.
        isolate_documents: Whether to add segment ids and positions for each document, and to mask each label that
            belongs to the next document.
        eos_id: With `isolate_documents`, the id that ends a document. By default the corpus's `document_ends` are used.
        vocab_size: If given, reading an id that is not below it raises `DataError`.
        bos_id: The id that starts a document, to use in place of `eos_id`.
        score_once: Whether to make every token but the first a label exactly once, as evaluation needs. Where rows
            overlap, the overlap is only context, and the last row is padded with 0.

    >>> x, y = TokenDataset([0, 1, 2, 3, 4, 5], context_len=2, stride=2)[1]
    >>> x.tolist(), y.tolist()
    ([2, 3], [3, 4])
    """

    _SETTINGS = (
        "tokens",
        "context_len",
        "stride",
        "isolate_documents",
        "eos_id",
        "vocab_size",
        "bos_id",
        "score_once",
    )

    def __init__(
        self,
        tokens: Any,
        context_len: int,
        stride: int = 1,
        *,
        isolate_documents: bool = False,
        eos_id: int | None = None,
        vocab_size: int | None = None,
        bos_id: int | None = None,
        score_once: bool = False,
    ) -> None:
        self.tokens: Corpus = as_corpus(tokens)
        self.context_len = integer("context_len", context_len, 1, INT32_MAX - 1)
        self.stride = integer("stride", stride, 1, 2**62)
        self.isolate_documents = flag("isolate_documents", isolate_documents)
        self.vocab_size = None if vocab_size is None else integer("vocab_size", vocab_size, 1, 2**31)
        largest = (self.vocab_size or 2**31) - 1
        self.eos_id = None if eos_id is None else integer("eos_id", eos_id, 0, largest)
        self.bos_id = None if bos_id is None else integer("bos_id", bos_id, 0, largest)
        self.score_once = flag("score_once", score_once)
        if self.score_once and self.stride > self.context_len:
            raise ValueError(
                f"score_once cannot score the tokens between rows: stride {self.stride} is above context_len "
                f"{self.context_len}. Use a stride of at most that."
            )
        store = store_of(self.tokens)
        isolation = _isolation(store, self.isolate_documents, self.eos_id, self.bos_id)
        super().__init__(
            WindowSource(
                store, WindowSpec(self.context_len, self.stride, isolation, self.score_once), self.vocab_size
            )
        )

    def __repr__(self) -> str:
        isolated = ", documents isolated" if self.isolate_documents else ""
        scored = ", scored once" if self.score_once else ""
        return (
            f"TokenDataset({counted(len(self), 'row')}, context_len={self.context_len}, stride={self.stride}"
            f"{isolated}{scored}, over {self.tokens!r})"
        )

    def covering(self, start: int, stop: int) -> range:
        """Finds the rows that hold any of `tokens[start:stop]`, as inputs or as labels.

        Args:
            start: The first token, counted from the start of this dataset's tokens. It must not be past their end.
            stop: One past the last token.

        Returns:
            The indices of those rows, which you can pass to `DataLoader.find`.

        >>> TokenDataset(range(100), context_len=10, stride=10).covering(25, 45)
        range(2, 5)
        """
        start, stop = integer("start", start), integer("stop", stop)
        if stop > len(self.tokens) or start > len(self.tokens):
            message = (
                f"covering({start}, {stop}) reaches past the end of this dataset's {len(self.tokens):,} tokens. After "
                "a split or select, offsets count from the start of that part, as its document_ends do."
            )
            if start >= len(self.tokens):
                raise ValueError(message)
            warn(message)
        first = min(len(self), max(0, -((self.context_len - start) // self.stride)))
        return range(first, min(len(self), -(-stop // self.stride)) if start < stop else first)


def _isolation(store: Store, isolate: bool, eos_id: int | None, bos_id: int | None) -> Isolation | None:
    if bos_id is not None and (eos_id is not None or not isolate):
        raise ValueError(
            "bos_id tells isolate_documents=True where documents begin. Pass the two together, and no eos_id."
        )
    if not isolate:
        if eos_id is not None:
            warn("eos_id has no effect without isolate_documents=True. Add that, or leave eos_id out.")
        return None
    name, marker, edge = ("eos_id", eos_id, "closes") if bos_id is None else ("bos_id", bos_id, "opens")
    if marker is None and not store.has_ends:
        raise ValueError(
            "isolate_documents needs to know where documents end, but this corpus does not record that. "
            "Pass eos_id=, the id that closes each document, or bos_id=, the id that opens it."
        )
    if (marker or 0) > np.iinfo(store.dtype).max:
        raise ValueError(
            f"{name} {marker} cannot occur among {store.dtype} tokens. Pass the id that {edge} a document in the "
            "tokenizer that made them, or the right dtype= to load_tokens."
        )
    tokenizers = {shard.tokenizer for shard in store.shards if shard.tokenizer}
    if marker is not None and (others := {getattr(info, name) for info in tokenizers} - {marker}):
        stated = " or ".join(sorted("no id" if other is None else f"the id {other}" for other in others))
        warn(
            f"{name} is {marker}, but the corpus's manifest says that {stated} {edge} each document. "
            f"Leave {name} out to use the document ends that it records."
        )
    return Isolation(marker, bos_id is not None)


class Isolation(NamedTuple):
    """How documents are told apart."""

    boundary_id: int | None
    """The id that ends each document, or that starts it if `is_bos`. None uses the ends that the corpus stores."""
    is_bos: bool


class WindowSpec(NamedTuple):
    """How windows are cut from a corpus, and which of their labels are learned."""

    context_len: int
    stride: int
    isolation: Isolation | None
    score_once: bool

    @property
    def uses_ends(self) -> bool:
        return self.isolation is not None and self.isolation.boundary_id is None

    def rows(self, starts: Array, ids: Array, mask: Array | None, ends: Array | None) -> Rows:
        """Makes rows from windows of the ids, windows of the mask, and the bits of the document ends.

        It can be traced, so that `DataLoader.on_device` follows the same rules.
        """
        rows, learned = {"ids": ids}, []
        if self.isolation:
            marker, opens = self.isolation
            if marker is not None:
                marks = ids == ids.dtype.type(marker)
                ends = bits(marks[:, 1:] if opens else marks[:, :-1])
            rows["ends"] = ends
            learned.append(~rows["ends"])
        if mask is not None:
            learned.append(bits(mask[:, 1:]))
        if self.score_once and self.stride < self.context_len:
            is_new = np.arange(ids.shape[1] - 1)[None] >= self.context_len - self.stride
            learned.append(ids.__array_namespace__().where(starts[:, None] == 0, np.uint8(255), bits(is_new)))
        return rows | {"learned": reduce(operator.and_, learned)} if learned else rows


@dataclass(frozen=True, eq=False)
class WindowSource:
    """The source behind a `TokenDataset`."""

    store: Store
    spec: WindowSpec
    vocab_size: int | None

    @cached_property
    def remote(self) -> bool:
        return self.store.remote

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        return self.store.columns

    def __len__(self) -> int:
        context_len, stride, _, score_once = self.spec
        whole = max(0, -((context_len - self.store.length) // stride))
        labelled = (whole - 1) * stride + context_len if whole else 0
        return whole + (score_once and labelled < self.store.length - 1)

    def rows(self, indices: np.ndarray, columns: Sequence[str] = ()) -> Rows:
        context_len, stride, _, score_once = self.spec
        starts = indices * stride
        if not score_once:
            return self._read(starts, context_len, columns)
        sizes = np.minimum(self.store.length - 1 - starts, context_len)
        short = sizes < context_len
        rows = whole = self._read(starts[~short], context_len, columns)
        if short.any():  # The last row, which may be drawn more than once.
            rows = {name: np.zeros((len(starts), *c.shape[1:]), c.dtype) for name, c in whole.items()}
            for name, column in self._read(starts[short], int(sizes.min()), columns).items():
                rows[name][~short], rows[name][short, : column.shape[1]] = whole[name], column
        return rows | {"length": sizes.astype(np.int32), "pad": np.zeros(len(starts), np.int32)}

    def _read(self, starts: np.ndarray, count: int, columns: Sequence[str]) -> Rows:
        """Reads windows of `count` inputs."""
        store, ends = self.store, None
        ids = self.checked(store.windows(starts, count + 1), starts)
        if columns or self.spec.uses_ends:
            rows, beginnings = store.boundaries(starts, count + 1)
            ends = bits_at(rows, beginnings - 1, (len(starts), count))
        result = self.spec.rows(starts, ids, store.learned(starts, count + 1), ends)
        if columns:
            inside = (rows * count + beginnings)[beginnings < count]
            firsts = np.sort(np.concatenate([np.arange(len(starts)) * count, inside]))
            documents = store.documents_at(starts[firsts // count] + firsts % count)
            sizes = np.diff(firsts, append=len(starts) * count)
            values = {
                name: store.columns[name][documents].repeat(sizes).reshape(-1, count) for name in columns
            }
            result |= add_prefix("columns", values)
        return result

    def row_tokens(self) -> RowTokens:
        context_len, stride, isolation, score_once = self.spec
        store, real = self.store, float(context_len)
        learned = real
        if score_once:
            learned = (store.length - 1) / len(self)
            real = learned + (context_len - stride) * (len(self) - 1) / len(self)
        share = store.learned_share()
        if isolation and (store.has_mask or isolation.boundary_id is not None):
            return RowTokens(real, None)
        if isolation:
            share = 1 - (store.document_count - 1) / (store.length - 1)
        return RowTokens(real, learned * share)

    def checked(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Checks that every id of these windows is valid, and returns them in at most 32 bits."""
        if (at := first_outside(ids, self.vocab_size or 2**31)) is not None:
            row, column = divmod(at, ids.shape[1])
            raise DataError(self._bad_id(int(ids[row, column]), int(starts[row] + column)))
        return ids.astype(np.int32) if ids.itemsize > 4 else ids

    def _bad_id(self, token: int, place: int) -> str:
        if token < 0:
            cause = "is negative"
        elif self.vocab_size is not None:
            cause = f"is not below vocab_size {self.vocab_size}"
        else:
            cause = "does not fit in int32"
        span = self.store.spans(place, place + 1)[0]
        return (
            f"Id {token} at token {place}{f' ({span})' if span.file else ''} {cause}. Check that the tokens "
            f"come from this model's tokenizer, and that they really are {self.store.dtype}."
        )

    def spans(self, index: int) -> tuple[Span, ...]:
        context_len, stride, _, _ = self.spec
        start = index * stride
        return self.store.spans(start, min(start + context_len + 1, self.store.length))

    def fingerprint(self) -> Fingerprint:
        context_len, stride, isolation, score_once = self.spec
        isolated = None
        if self.spec.uses_ends:
            isolated = f"ends {self.store.ends_fingerprint()}"
        elif isolation:
            isolated = (
                f"start id {isolation.boundary_id}" if isolation.is_bos else f"id {isolation.boundary_id}"
            )
        return {
            "corpus": self.store.fingerprint(),
            "context_len": context_len,
            "stride": stride,
            "isolate_documents": isolated,
            **({"score_once": True} if score_once else {}),
        }


class JoinedWindows(NamedTuple):
    """Several token datasets seen as one, so that a mixture of them is read in one gather."""

    windows: WindowSource
    firsts: np.ndarray
    strides: np.ndarray

    @classmethod
    def of(cls, sources: Sequence[Source]) -> JoinedWindows | None:
        """Joins the sources. Returns None unless all are token datasets that make a window into a row alike."""
        parts = [source for source in sources if isinstance(source, WindowSource)]
        stores = [part.store for part in parts if not isinstance(part.store, Selection)]
        kinds = {(part.spec._replace(stride=1), part.vocab_size) for part in parts}
        if len(stores) < len(sources) or len(kinds) > 1:
            return None
        [(spec, vocab_size)] = kinds
        if spec.uses_ends or spec.score_once:
            return None
        files, firsts = join_shards([store.files for store in stores])
        starts, strides = [store.start for store in stores], [part.spec.stride for part in parts]
        return cls(WindowSource(Store(files), spec, vocab_size), np.add(firsts, starts), np.array(strides))

    def rows(self, sources: np.ndarray, indices: np.ndarray) -> Rows:
        """Reads row `indices[i]` of dataset number `sources[i]`, for each `i`."""
        return self.windows.rows(self.firsts[sources] + indices * self.strides[sources])

"""Pure functions that make next-token samples and batches from tokens or text in memory, without a loader.

An id outside the vocabulary raises `DataError`. Traced ids cannot be checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxloader.aliases import Array
from jaxloader.arguments import INT32_MAX, first_outside, integer, position
from jaxloader.batch import Batch
from jaxloader.corpus.corpus import Corpus, store_of
from jaxloader.errors import DataError
from jaxloader.sampling.samplers import random_indices

__all__ = [
    "byte_batch",
    "byte_sample",
    "byte_samples",
    "one_hot_batch",
    "one_hot_inputs",
    "one_hot_sample",
    "token_batch",
    "token_sample",
]

_CHECK_CHUNK = 1 << 22  # The number of tokens checked at a time, so that a corpus need not fit in memory.


def __dir__() -> list[str]:
    return list(__all__)


def token_sample(window: Array) -> Batch:
    """Splits windows of token ids into inputs and next-token labels.

    Args:
        window: Integer ids of shape `[..., L + 1]`.

    Returns:
        A `Batch` of `int32` arrays of shape `[..., L]`.

    Example:
        >>> x, y = token_sample([5, 6, 7])
        >>> x.tolist(), y.tolist()
        ([5, 6], [6, 7])
    """
    return _shift(_checked_ids(window, "window", None))


def one_hot_inputs(tokens: Array, vocab_size: int, dtype: DTypeLike = np.float32) -> jax.Array:
    """Encodes token ids as one-hot vectors.

    Args:
        tokens: Integer ids of any shape.
        vocab_size: The number of ids in the vocabulary.
        dtype: The dtype of the result.

    Returns:
        An array of shape `[*tokens.shape, vocab_size]`.

    Example:
        >>> one_hot_inputs([2, 0], 3).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    vocab_size = _checked_vocab_size(vocab_size)
    return jax.nn.one_hot(_to_device(_checked_ids(tokens, "tokens", vocab_size)), vocab_size, dtype=dtype)


def one_hot_sample(
    window: Array, vocab_size: int, dtype: DTypeLike = np.float32
) -> tuple[jax.Array, jax.Array]:
    """Splits windows of token ids into one-hot inputs and next-token labels.

    Args:
        window: Integer ids of shape `[..., L + 1]`.
        vocab_size: The number of ids in the vocabulary.
        dtype: The dtype of the result.

    Returns:
        A pair `(x, y)` of arrays of shape `[..., L, vocab_size]`.

    Example:
        >>> x, y = one_hot_sample([2, 0], 3)
        >>> x.tolist(), y.tolist()
        ([[0.0, 0.0, 1.0]], [[1.0, 0.0, 0.0]])
    """
    vocab_size = _checked_vocab_size(vocab_size)
    return _one_hot(_shift(_checked_ids(window, "window", vocab_size)), vocab_size, dtype)


def token_batch(
    tokens: Array,
    *,
    vocab_size: int,
    batch_size: int,
    context_len: int,
    seed: Array,
    step: Array,
    pad_id: int = 0,
) -> Batch:
    """Draws a batch of random windows from a sequence of token ids.

    For `N` tokens, the windows start at `random_indices(max(1, N - context_len), batch_size, seed, step)`.
    Each call outside `jit` checks all `N` ids, so use a `DataLoader` for a large corpus.

    Args:
        tokens: Integer ids, as a list, a one-dimensional array or a `Corpus`.
        vocab_size: The number of ids in the vocabulary.
        batch_size: The number of windows.
        context_len: The number of inputs in a window.
        seed: The random seed. It may be traced.
        step: The training step. It may be traced. The same seed and step always give the same batch.
        pad_id: The id that fills the window if there are `context_len` tokens or fewer. It is not masked.

    Returns:
        A `Batch` of `int32` arrays of shape `[batch_size, context_len]`.

    Example:
        >>> x, y = token_batch([3, 4], vocab_size=5, batch_size=1, context_len=3, seed=0, step=0)
        >>> x.tolist(), y.tolist()
        ([[3, 4, 0]], [[4, 0, 0]])
    """
    vocab_size = _checked_vocab_size(vocab_size)
    width = integer("context_len", context_len, 1) + 1
    pad_id = _checked_pad_id(pad_id, vocab_size)
    tokens = _checked_ids(tokens, "tokens", vocab_size)
    if not isinstance(tokens, Corpus) and tokens.ndim != 1:
        raise ValueError(f"tokens must have one axis, but its shape is {tokens.shape}")
    starts = random_indices(max(1, len(tokens) - width + 1), batch_size, seed, step)

    if len(tokens) < width:
        window = jnp.pad(_to_device(tokens), (0, width - len(tokens)), constant_values=pad_id)
        return _shift(jnp.broadcast_to(window, (*starts.shape, width)))
    if isinstance(tokens, jax.Array) or isinstance(starts, jax.core.Tracer):
        return _shift(_to_device(tokens)[starts[..., None] + np.arange(width)])
    starts = np.asarray(starts, np.int64)
    if isinstance(tokens, Corpus):
        return _shift(store_of(tokens).windows(starts.ravel(), width).reshape(*starts.shape, width))
    return _shift(tokens[starts[..., None] + np.arange(width)])


def one_hot_batch(
    tokens: Array,
    *,
    vocab_size: int,
    batch_size: int,
    context_len: int,
    seed: Array,
    step: Array,
    pad_id: int = 0,
    dtype: DTypeLike = np.float32,
) -> tuple[jax.Array, jax.Array]:
    """Draws the same windows as `token_batch`, and encodes them as one-hot vectors.

    Args:
        tokens: Integer ids, as a list, a one-dimensional array or a `Corpus`.
        vocab_size: The number of ids in the vocabulary.
        batch_size: The number of windows.
        context_len: The number of inputs in a window.
        seed: The random seed. It may be traced.
        step: The training step. It may be traced.
        pad_id: The id that fills the window if there are `context_len` tokens or fewer.
        dtype: The dtype of the result.

    Returns:
        A pair `(x, y)` of arrays of shape `[batch_size, context_len, vocab_size]`.

    Example:
        >>> x, y = one_hot_batch([0, 1, 2, 3], vocab_size=4, batch_size=8, context_len=2, seed=0, step=0)
        >>> x.shape
        (8, 2, 4)
    """
    batch = token_batch(
        tokens,
        vocab_size=vocab_size,
        batch_size=batch_size,
        context_len=context_len,
        seed=seed,
        step=step,
        pad_id=pad_id,
    )
    return _one_hot(batch, _checked_vocab_size(vocab_size), dtype)


def byte_sample(
    text: str | bytes, *, context_len: int, vocab_size: int = 256, encode: Callable[[int], int] | None = None
) -> tuple[jax.Array, jax.Array]:
    """Makes one-hot inputs and next-byte labels from the start of a text.

    Args:
        text: Bytes, or a string, which is encoded as UTF-8. A short text is padded with zero bytes.
        context_len: The number of inputs.
        vocab_size: The number of ids in the vocabulary.
        encode: A function from a byte to its id, which is applied to the padding too. By default the id is
            the byte's value.

    Returns:
        A pair `(x, y)` of `float32` arrays of shape `[context_len, vocab_size]`.

    Example:
        >>> x, y = byte_sample("hi", context_len=2)
        >>> x.argmax(-1).tolist(), y.argmax(-1).tolist()
        ([104, 105], [105, 0])
    """
    samples = byte_samples(
        text, context_len=context_len, window_count=1, vocab_size=vocab_size, encode=encode
    )
    x, y = samples[0]
    return jnp.asarray(x), jnp.asarray(y)


def byte_samples(
    text: str | bytes,
    *,
    context_len: int,
    window_count: int,
    vocab_size: int = 256,
    encode: Callable[[int], int] | None = None,
    pad_id: int = 0,
) -> Sequence[tuple[np.ndarray, np.ndarray]]:
    """Makes a dataset of evenly spaced windows of a text, as one-hot inputs and next-byte labels.

    For `N` bytes, window `i` starts at byte `i * max(1, N - context_len) // window_count`.

    Args:
        text: Bytes, or a string, which is encoded as UTF-8.
        context_len: The number of inputs in a window.
        window_count: The number of windows.
        vocab_size: The number of ids in the vocabulary.
        encode: A function from a byte to its id, which is applied to the padding too. By default the id is
            the byte's value.
        pad_id: The byte that a short text is padded with.

    Returns:
        A sequence of pairs `(x, y)` of `float32` NumPy arrays of shape `[context_len, vocab_size]`. Each pair
        is computed when it is read.

    Example:
        >>> [int(x[0].argmax()) for x, y in byte_samples(bytes(range(10)), context_len=2, window_count=4)]
        [0, 2, 4, 6]
    """
    context_len = integer("context_len", context_len, 1)
    window_count = integer("window_count", window_count, 0, 2**63 - 1)
    vocab_size = _checked_vocab_size(vocab_size)
    if encode is not None and not callable(encode):
        raise TypeError(f"encode must be a function from a byte to an id, not {encode!r:.60}")
    pad_id = _checked_pad_id(pad_id, vocab_size) if encode is None else integer("pad_id", pad_id)
    data = _to_bytes(text)

    def id_of(byte: int, where: str) -> int:
        token = byte if encode is None else integer(f"encode({byte})", encode(byte), -(2**63))
        if not 0 <= token < vocab_size:
            raise DataError(
                f"The byte {byte} {where} has the id {token}, outside the vocabulary of {vocab_size:,}. "
                "Increase vocab_size, or pass an encode= function that maps the byte to an id in the vocabulary."
            )
        return token

    table = np.zeros(256, np.int32)
    # `encode` is called only for the bytes that occur, since it may not know the others. They are taken in
    # the order of the text, so that an error names the first bad byte.
    for offset, byte in sorted((data.find(byte), byte) for byte in range(256)):
        if offset >= 0:
            table[byte] = id_of(byte, f"at offset {offset:,}")
    padding = id_of(pad_id, "of the padding") if len(data) <= context_len else 0
    return _ByteSamples(data, table, padding, context_len, window_count, vocab_size)


def byte_batch(
    text: str | bytes,
    *,
    batch_size: int,
    context_len: int,
    vocab_size: int = 256,
    encode: Callable[[int], int] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Makes a batch in which every row is the `byte_sample` of a text.

    Args:
        text: Bytes, or a string, which is encoded as UTF-8. A short text is padded with zero bytes.
        batch_size: The number of rows.
        context_len: The number of inputs in a row.
        vocab_size: The number of ids in the vocabulary.
        encode: A function from a byte to its id, as for `byte_sample`.

    Returns:
        A pair `(x, y)` of `float32` arrays of shape `[batch_size, context_len, vocab_size]`.

    Example:
        >>> x, y = byte_batch("hey", batch_size=2, context_len=2)
        >>> y.argmax(-1).tolist()
        [[101, 121], [101, 121]]
    """
    batch_size = integer("batch_size", batch_size, 1)
    x, y = byte_sample(text, context_len=context_len, vocab_size=vocab_size, encode=encode)
    return jnp.broadcast_to(x, (batch_size, *x.shape)), jnp.broadcast_to(y, (batch_size, *y.shape))


class _ByteSamples(Sequence[tuple[np.ndarray, np.ndarray]]):
    """The dataset that `byte_samples` returns. It holds a table of ids in place of `encode`, so that it pickles."""

    def __init__(
        self, data: bytes, table: np.ndarray, padding: int, context_len: int, count: int, vocab_size: int
    ) -> None:
        self._data, self._table, self._padding = data, table, padding
        self._context_len, self._count, self._vocab_size = context_len, count, vocab_size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(self._count)[index]]
        length = self._context_len
        start = position(index, self._count) * max(1, len(self._data) - length) // self._count
        found = np.frombuffer(self._data[start : start + length + 1], np.uint8)
        ids = np.full(length + 1, self._padding)
        ids[: len(found)] = self._table[found]
        rows = np.zeros((length + 1, self._vocab_size), np.float32)
        rows[np.arange(length + 1), ids] = 1
        return rows[:-1].copy(), rows[1:]

    def __repr__(self) -> str:
        return (
            f"byte_samples({len(self._data):,} bytes, context_len={self._context_len}, "
            f"window_count={self._count}, vocab_size={self._vocab_size})"
        )


def _checked_ids(tokens: Array, name: str, vocab_size: int | None) -> Array:
    """Returns `tokens` as a corpus, a NumPy array or a tracer. The ids are checked unless they are traced."""
    if isinstance(tokens, Corpus):
        for start in range(0, len(tokens), _CHECK_CHUNK):
            _check_range(tokens[start : start + _CHECK_CHUNK], name, vocab_size, start)
        return tokens
    if isinstance(tokens, str):
        raise TypeError(f"{name} must hold integer ids, not text. Encode it first, or use byte_sample.")
    try:
        ids: Array = np.frombuffer(tokens, np.uint8) if isinstance(tokens, bytes) else np.asarray(tokens)
    except jax.errors.TracerArrayConversionError:
        ids = jnp.asarray(tokens)
    if not ids.size:
        return ids.astype(np.int32)
    if ids.dtype.kind in "Of" and isinstance(tokens, list | tuple):
        # NumPy turns integers that do not fit int64 into floats or objects. Report those as out of range.
        exact = np.array(tokens, object)
        if all(isinstance(token, int) for token in exact.flat):
            _check_range(exact, name, vocab_size)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer ids, not {ids.dtype}")
    if isinstance(ids, np.ndarray):
        _check_range(ids, name, vocab_size)
    return ids


def _check_range(ids: np.ndarray, name: str, vocab_size: int | None, offset: int = 0) -> None:
    limit = vocab_size or INT32_MAX + 1
    if (at := first_outside(ids, limit)) is None:
        return
    where = np.unravel_index(at, ids.shape)
    place = f"{name}[{', '.join(str(offset + i) for i in where)}]" if where else name
    scope = f"the vocabulary of {limit:,}" if vocab_size else "the range of ids"
    advice = "Increase vocab_size" if vocab_size and ids[where] > 0 else "Remove it"
    raise DataError(
        f"{place} is {ids[where]}, outside {scope} (0 to {limit - 1:,}). {advice}, or check the tokenizer."
    )


def _to_device(ids: Array) -> jax.Array:
    # astype copies, so a CPU device never shares the caller's memory.
    return jnp.asarray((ids[:] if isinstance(ids, Corpus) else ids).astype(np.int32))


def _shift(windows: Array) -> Batch:
    windows = windows[:] if isinstance(windows, Corpus) else windows
    if not windows.ndim or windows.shape[-1] < 2:
        raise ValueError(
            f"a window needs at least 2 ids along its last axis, but its shape is {windows.shape}"
        )
    return Batch(_to_device(windows[..., :-1]), _to_device(windows[..., 1:]))


def _one_hot(batch: Batch, vocab_size: int, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    x, y = batch
    return jax.nn.one_hot(x, vocab_size, dtype=dtype), jax.nn.one_hot(y, vocab_size, dtype=dtype)


def _checked_vocab_size(value: object) -> int:
    return integer("vocab_size", value, 1, INT32_MAX + 1)


def _checked_pad_id(value: object, vocab_size: int) -> int:
    pad_id = integer("pad_id", value, -(2**63))
    if not 0 <= pad_id < vocab_size:
        raise DataError(
            f"pad_id is {pad_id}, outside the vocabulary of {vocab_size:,}. Choose an id from 0 to {vocab_size - 1:,}."
        )
    return pad_id


def _to_bytes(text: object) -> bytes:
    if isinstance(text, bytes | bytearray):
        return bytes(text)
    if not isinstance(text, str):
        raise TypeError(f"text must be str or bytes, not {text!r:.60} ({type(text).__name__})")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"text[{error.start}] is {text[error.start]!a}, a lone surrogate, which UTF-8 cannot encode. Remove it."
        ) from None

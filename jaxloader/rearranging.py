"""Pure functions from a batch to a batch. They work on NumPy arrays and inside `jit`, and keep the sharding."""

from collections.abc import Callable

import jax
import numpy as np

from jaxloader.aliases import Array
from jaxloader.arguments import integer
from jaxloader.batch import IGNORE_INDEX, Batch, is_per_token
from jaxloader.resharding import jit_if_on_devices, sharded_like, with_whole_rows


def mask_repetition(batch: Batch, max_period: int = 13, min_count: int = 32) -> Batch:
    """Masks every label of each row in which a short sequence of tokens repeats many times in succession.

    Such rows, for example tables of zeros, are a known cause of loss spikes. Only learned labels count as repeats.

    Args:
        batch: The batch to check.
        max_period: The length of the longest repeated sequence to look for.
        min_count: How many times in succession the sequence must occur.

    Returns:
        The batch, with all labels of those rows set to `IGNORE_INDEX`.

    >>> ids = np.array([[1, 2, 1, 2, 1, 2], [1, 2, 1, 2, 3, 4]])
    >>> mask_repetition(Batch(ids, ids), min_count=3).row_mask.tolist()
    [False, True]
    """
    _check_in_order(batch, "mask_repetition")
    max_period, min_count = integer("max_period", max_period, 1), integer("min_count", min_count, 2)
    labels = _mask_repetition(batch.labels, max_period, min_count)
    return batch.replace(labels=sharded_like(labels, batch.labels))


@jit_if_on_devices(1, 2)
def _mask_repetition(labels: Array, max_period: int, min_count: int) -> Array:
    labels = with_whole_rows(labels)
    xp, width = labels.__array_namespace__(), labels.shape[-1]
    is_repetitive = xp.zeros_like(labels[..., 0], bool)
    for period in range(1, min(max_period, width // min_count) + 1):
        later, needed = labels[..., period:], (min_count - 1) * period
        repeats = _counts_before((later == labels[..., :-period]) & (later != IGNORE_INDEX))
        is_repetitive |= (repeats[..., needed:] - repeats[..., :-needed] == needed).any(axis=-1)
    return xp.where(is_repetitive[..., None], IGNORE_INDEX, labels)


def shorten(batch: Batch, length: int) -> Batch:
    """Cuts each row into several shorter rows, for a warm-up of the sequence length.

    Args:
        batch: A batch of `[B, T]` inputs.
        length: The length of the new rows. It must divide `T`.

    Returns:
        A batch of `[B * T / length, length]` inputs. Segment ids and positions restart in each new row. A column with
        a value for each token is cut like the labels, and one with a value for each row is repeated.

    >>> ids = np.arange(4)[None]
    >>> shorten(Batch(ids, ids + 1, positions=ids), 2).positions.tolist()
    [[0, 1], [0, 1]]
    """
    width, length = _checked_width(batch, "shorten"), integer("length", length, 1)
    if width % length:
        raise ValueError(
            f"Rows of {width} cannot be cut into rows of {length}. Choose a length that divides {width}."
        )
    _check_columns(batch, "shorten")
    if "key" in (batch.columns or ()):
        raise ValueError(
            "The pieces of a row would share its random key. Use the column 'key' first, and remove it from the "
            "batch before you call shorten."
        )
    return jax.tree.map(sharded_like, _shorten(batch, length), batch)


@jit_if_on_devices(1)
def _shorten(batch: Batch, length: int) -> Batch:
    xp, pieces = batch.inputs.__array_namespace__(), batch.inputs.shape[1] // length

    def repeat(column: Array) -> Array:
        return xp.broadcast_to(column[:, None], (len(column), pieces)).reshape(-1)

    def cut(array: Array) -> Array:
        shape = (length, *array.shape[2:])
        return with_whole_rows(array, 1).reshape(-1, pieces, *shape).reshape(-1, *shape)

    short = _map_arrays(batch, cut, repeat)
    if (segments := short.segment_ids) is not None:
        numbers = _counts_before(segments[:, 1:] != segments[:, :-1]) + (segments[:, :1] > 0).astype(np.int32)
        short = short.replace(segment_ids=xp.where(segments > 0, numbers, 0))
    if (positions := short.positions) is not None:
        short = short.replace(positions=xp.minimum(positions, np.arange(length, dtype=positions.dtype)[None]))
    if batch.columns and short.columns and (lengths := batch.columns.get("length")) is not None:
        left = lengths[:, None].astype(np.int32) - np.arange(0, pieces * length, length, dtype=np.int32)[None]
        lengths = left.clip(0, length).reshape(-1).astype(lengths.dtype)
        short = short.replace(columns={**short.columns, "length": lengths})
    return short


def zigzag(batch: Batch, n: int) -> Batch:
    """Reorders the tokens of each row, so that `n` devices along the sequence have equal work under a causal mask.

    A row is cut into `2n` chunks, and device `i` gets chunks `i` and `2n - 1 - i`.

    Args:
        batch: A batch of `[B, T]` inputs, where `2n` divides `T`. A column may also have its tokens on the last axis,
            as in `[B, 3, T]`.
        n: The number of devices over which the sequence is split.

    Returns:
        The reordered batch. Labels and per-token columns move with their inputs. It always has positions, segment ids
        and the column `"place"`, which holds each token's original index and which `attention_mask` follows.

    >>> ids = np.arange(8)[None]
    >>> zigzag(Batch(ids, ids + 1), 2).inputs.tolist()
    [[0, 1, 6, 7, 2, 3, 4, 5]]
    """
    width, n = _checked_width(batch, "zigzag"), integer("n", n, 1)
    if width % (2 * n):
        raise ValueError(
            f"Rows of {width} cannot be cut into {2 * n} chunks. Use a context_len that {2 * n} divides."
        )

    _check_columns(batch, "zigzag", allow_tokens_last=True)

    def reorder(array: Array, original: Array = None) -> Array:
        axis = 1 if array.shape[:2] == batch.inputs.shape else array.ndim - 1
        return sharded_like(_zigzag(array, n, axis), array if original is None else original)

    ones, places = _ones_and_places(batch.inputs)
    result = _map_arrays(batch, reorder, lambda column: column)
    return result.replace(
        segment_ids=reorder(ones, batch.inputs) if batch.segment_ids is None else result.segment_ids,
        positions=reorder(places, batch.inputs) if batch.positions is None else result.positions,
        columns={**(result.columns or {}), "place": reorder(places, batch.inputs)},
    )


@jit_if_on_devices()
def _ones_and_places(inputs: Array) -> tuple[Array, Array]:
    zeros = (inputs * 0).astype(np.int32)  # Made from the inputs, so that they are sharded in the same way.
    return zeros + 1, zeros + np.arange(inputs.shape[1], dtype=np.int32)[None]


@jit_if_on_devices(1, 2)
def _zigzag(array: Array, n: int, axis: int) -> Array:
    # Unlike a gather, reshaping and stacking lets the compiler keep the tokens sharded.
    size = array.shape[axis] // (2 * n)
    halves = with_whole_rows(array, axis).reshape(*array.shape[:axis], 2, n, size, *array.shape[axis + 1 :])
    outer = (slice(None),) * axis
    first, second = halves[*outer, 0], halves[*outer, 1, ::-1]
    return array.__array_namespace__().stack([first, second], axis=axis + 1).reshape(array.shape)


def _map_arrays(
    batch: Batch, per_token: Callable[[Array], Array], per_row: Callable[[Array], Array]
) -> Batch:
    """Applies `per_token` to each array that has an axis of tokens, and `per_row` to the other columns."""
    columns = batch.columns and {
        name: (per_token if is_per_token(name, column) else per_row)(column)
        for name, column in batch.columns.items()
    }
    return jax.tree.map(per_token, batch.replace(columns=None)).replace(columns=columns)


def _counts_before(flags: Array) -> Array:
    """Counts the flags that are set before each position of a row. A last entry has the row's total."""
    padded = flags.__array_namespace__().pad(flags, [(0, 0)] * (flags.ndim - 1) + [(1, 0)])
    return padded.cumsum(axis=-1, dtype=np.int32)


def _checked_width(batch: Batch, caller: str) -> int:
    _check_in_order(batch, caller)
    if batch.inputs.ndim != 2:
        raise ValueError(
            f"{caller} takes inputs of the shape [rows, tokens], not {batch.inputs.shape}. Call it on one step's "
            "whole batch, before microbatches."
        )
    return batch.inputs.shape[1]


def _check_columns(batch: Batch, caller: str, allow_tokens_last: bool = False) -> None:
    width = batch.inputs.shape[1]
    for name, column in (batch.columns or {}).items():
        if not is_per_token(name, column) or column.shape[:2] == batch.inputs.shape:
            continue
        if not (allow_tokens_last and column.shape[-1] == width and width not in column.shape[1:-1]):
            raise ValueError(
                f"The column {name!r} has the shape {column.shape}, but {caller} needs one number for each row, or a "
                f"shape that starts with {batch.inputs.shape}. Remove the column from the batch first."
            )


def _check_in_order(batch: Batch, caller: str) -> None:
    if not isinstance(batch, Batch):
        raise TypeError(f"{caller} takes a Batch, not {type(batch).__name__}. For a Pair, pass each side.")
    if "place" in (batch.columns or ()):
        raise ValueError(
            f"{caller} needs the tokens in order, but zigzag has reordered them. Call zigzag only once, and last."
        )

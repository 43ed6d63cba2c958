"""Rows in the compact form in which they travel from a source to the devices, and `widen`, which makes a batch of them.

`Rows` is a dict of columns: arrays whose first axis counts the rows. For `n` rows of `T` inputs, these are:

    ids      [n, T + 1]  Input `t` is `ids[t]`, and its label is `ids[t + 1]`. This is the only required column.
    length   [n]         How many inputs are not padding. What the other columns hold after them is ignored.
    pad      [n]         With `length`: the id that fills the padding.
    learned  bits        Which labels are learned. Without it, all but the padding are.
    ends     bits        The last input of each segment. With it, the batch has segment ids and positions.
    tails    [n, K]      With `ends`: the label of each segment's last input. A row has up to K segments.
    labels   [n, T]      Every label, for data whose labels are not its next ids.

Ids have any integer dtype of at most 32 bits, and fit in int32. "bits" are `[n, T]` flags, packed by `bits`.

Columns can be grouped into parts, whose name and a dot come before theirs (see `add_prefix`). A pair has the parts
"chosen" and "rejected". A prompt has the part "prompt", with `ids`, `length` and `pad`. The part "columns" becomes
`batch.columns` unchanged.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxloader.aliases import Array, Tree
from jaxloader.batch import IGNORE_INDEX, Batch, Pair, Prompts

Rows = dict[str, Array]


def bits(flags: Array) -> Array:
    """Packs flags `[n, T]` into bytes `[n, ceil(T / 8)]`. Flag `t` is bit `t % 8` of byte `t // 8`."""
    return flags.__array_namespace__().packbits(flags, axis=-1, bitorder="little")


def bits_at(rows: np.ndarray, places: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Returns the `bits` of flags of this shape that are set only at `[rows, places]`, which must be distinct."""
    packed = np.zeros((shape[0], -(-shape[1] // 8)), np.uint8)
    masks = np.uint8(1) << (places.astype(np.uint8) & 7)
    np.add.at(packed.reshape(-1), rows * packed.shape[1] + (places >> 3), masks)  # Faster than bitwise_or.
    return packed


def add_prefix(name: str, columns: Mapping[str, Array]) -> Rows:
    """Returns the columns as the part `name`. Combine parts with `|`."""
    return {f"{name}.{key}": column for key, column in columns.items()}


def strip_prefix(rows: Rows, name: str) -> Rows:
    """Returns the columns that `add_prefix` put under `name`."""
    return {key[len(name) + 1 :]: column for key, column in rows.items() if key.startswith(f"{name}.")}


def sides(rows: Rows) -> tuple[str, ...]:
    """Returns the prefix of each column of ids: "", or "prompt.", or "chosen." and "rejected."."""
    return tuple(side for side in ("", "prompt.", "chosen.", "rejected.") if f"{side}ids" in rows)


def width(rows: Rows) -> int:
    """Returns how many inputs a row has, including padding."""
    return rows[f"{sides(rows)[0]}ids"].shape[-1] - 1


def lengths(rows: Rows, side: str) -> np.ndarray:
    """Returns how many inputs on this side of each row are not padding."""
    given = rows.get(f"{side}length")
    return np.full(len(rows[f"{side}ids"]), width(rows), np.int32) if given is None else given


def widen(rows: Rows) -> Tree:
    """Expands compact rows into a `Batch`, `Pair` or `Prompts`. It works on NumPy arrays and under `jax.jit`."""
    columns = dict(sorted(strip_prefix(rows, "columns").items())) or None
    if "ids" in rows:
        return _batch(rows, columns)
    if "prompt.ids" in rows:
        return _prompts(strip_prefix(rows, "prompt"), columns)
    return Pair(
        _batch(strip_prefix(rows, "chosen"), None),
        _batch(strip_prefix(rows, "rejected"), None),
        columns=columns,
    )


def _batch(rows: Rows, columns: Rows | None) -> Batch:
    ids = rows["ids"]
    xp, count = ids.__array_namespace__(), ids.shape[-1] - 1
    inputs, labels = ids[:, :-1].astype(np.int32), rows.get("labels", ids[:, 1:]).astype(np.int32)
    segment_ids = positions = None
    if "ends" in rows:
        segment_ids, positions = _segments(rows["ends"], count)
        if "tails" in rows and "labels" not in rows:
            labels = _with_tails(labels, rows["tails"], _flags(rows["ends"], count), segment_ids)
    if "learned" in rows:
        labels = xp.where(_flags(rows["learned"], count), labels, IGNORE_INDEX)
    if "length" in rows:
        real = xp.arange(count, dtype=np.int32)[None] < rows["length"][:, None]
        inputs = xp.where(real, inputs, rows["pad"].astype(np.int32)[:, None])
        labels = xp.where(real, labels, IGNORE_INDEX)
        if "ends" in rows:
            segment_ids, positions = xp.where(real, segment_ids, 0), xp.where(real, positions, 0)
    return Batch(inputs, labels, segment_ids=segment_ids, positions=positions, columns=columns)


def _with_tails(labels: Array, tails: Array, ends: Array, segment_ids: Array) -> Array:
    """Gives the last input of each segment its own label. NumPy's `labels` are changed in place."""
    if isinstance(labels, np.ndarray):
        rows, places = np.divmod(np.flatnonzero(ends), ends.shape[1])
        labels[rows, places] = tails[rows, np.minimum(segment_ids[rows, places], tails.shape[1]) - 1]
        return labels
    own = _take(tails.astype(np.int32), jnp.minimum(segment_ids, tails.shape[1]) - 1)
    return jnp.where(ends, own, labels)


def _prompts(rows: Rows, columns: Rows | None) -> Prompts:
    ids = rows["ids"].astype(np.int32)
    xp, count = ids.__array_namespace__(), ids.shape[-1] - 1
    places = xp.arange(-count, 0, dtype=np.int32)[None] + rows["length"].astype(np.int32)[:, None]
    mask, positions = places >= 0, xp.maximum(places, 0)
    inputs = xp.where(mask, _take(ids, positions), rows["pad"].astype(np.int32)[:, None])
    return Prompts(inputs, mask, positions, columns=columns)


def _take(values: Array, places: Array) -> Array:
    """Returns `values[row, places[row, t]]`. The places must be in range."""
    if isinstance(values, np.ndarray):
        return np.take_along_axis(values, places, 1)
    return jnp.take_along_axis(values, places.astype(np.uint32), 1, mode="promise_in_bounds")


def _flags(packed: Array, count: int) -> Array:
    """Undoes `bits`."""
    if isinstance(packed, np.ndarray):
        return np.unpackbits(packed, axis=1, count=count, bitorder="little").view(bool)
    return _by_token((_words(packed) >> _bit_numbers() & 1) != 0, count)


def _segments(ends: Array, count: int) -> tuple[Array, Array]:
    """Returns segment ids and positions, given the bits that mark where segments end."""
    if isinstance(ends, np.ndarray):
        begins = np.ones((len(ends), count), bool)
        begins[:, 1:] = _flags(ends, count - 1)
        firsts = np.flatnonzero(begins)
        sizes, (rows, places) = np.diff(firsts, append=begins.size), np.divmod(firsts, count)
        numbers = np.arange(1, len(firsts) + 1) - np.flatnonzero(places == 0)[rows]
        numbers, places = (v.astype(np.int32).repeat(sizes).reshape(begins.shape) for v in (numbers, places))
        return numbers, np.arange(count, dtype=np.int32) - places

    # A scan is slow on a device, so only whole words are scanned, and bits are counted within each.
    words, bit = _words(ends), _bit_numbers()
    offsets = 32 * lax.broadcasted_iota(np.int32, words.shape, 1)

    def ones(values: Array) -> Array:
        return lax.population_count(values).astype(np.int32)

    def after_last(values: Array) -> Array:
        return jnp.where(values != 0, offsets + 32 - lax.clz(values).astype(np.int32), 0)

    earlier = words & ((1 << bit) - 1)
    numbers = lax.cumsum(ones(words), axis=1) - ones(words) + 1 + ones(earlier)
    carried = lax.cummax(jnp.pad(after_last(words)[:, :-1], ((0, 0), (1, 0), (0, 0))), axis=1)
    positions = offsets + bit.astype(np.int32) - jnp.maximum(carried, after_last(earlier))
    return _by_token(numbers, count), _by_token(positions, count)


def _words(packed: Array) -> Array:
    """Returns packed bits as `uint32 [n, words, 1]`."""
    padded = jnp.pad(packed, ((0, 0), (0, -packed.shape[1] % 4)))
    words = lax.bitcast_convert_type(padded.reshape(len(packed), -1, 4), np.uint32)
    # Without the barrier, XLA joins the four bytes again for each token, and widens three times as slowly.
    return lax.optimization_barrier(words)[..., None]


def _bit_numbers() -> Array:
    return lax.broadcasted_iota(np.uint32, (1, 1, 32), 2)


def _by_token(values: Array, count: int) -> Array:
    """Reshapes `[n, words, 32]` to `[n, count]`."""
    return values.reshape(len(values), -1)[:, :count]


def common_schema(schemas: Sequence[Rows]) -> Rows:
    """Returns zero rows whose columns, shapes and dtypes can hold the rows of each of `schemas`."""
    common = {}
    for name in dict.fromkeys(name for schema in schemas for name in schema):
        columns = [schema[name] for schema in schemas if name in schema]
        if len({column.shape[2:] for column in columns}) > 1:
            shapes = " and ".join(dict.fromkeys(str(column.shape[2:]) for column in columns))
            raise ValueError(
                f"The column {name.removeprefix('columns.')!r} must have the same shape for a token in every "
                f"source, but it has {shapes}. Use with_columns to give it one shape."
            )
        dtype = functools.reduce(np.promote_types, (column.dtype for column in columns))
        is_id = name.rpartition(".")[2] in ("ids", "labels", "tails") and not name.startswith("columns.")
        if is_id and (dtype.itemsize > 4 or name.endswith("labels")):
            dtype = np.dtype(np.int32)  # It holds any id, and IGNORE_INDEX.
        common[name] = np.empty(max(column.shape for column in columns), dtype)
    return common


def conform(rows: Rows, schema: Rows) -> Rows:
    """Returns the same rows with the columns and shapes of a `common_schema`. Their dtypes stay as they are."""
    rows, count = dict(rows), len(next(iter(rows.values())))
    for side in sides(rows):
        if f"{side}labels" in schema and f"{side}labels" not in rows:
            rows[f"{side}labels"] = _batch(strip_prefix(rows, side[:-1]) if side else rows, None).labels
    for name, empty in schema.items():
        shape = (count, *empty.shape[1:])
        if name not in rows:
            neutral = {"learned": 255, "length": width(schema)}.get(name.rpartition(".")[2], 0)
            rows[name] = np.full(shape, neutral, empty.dtype)
        elif rows[name].ndim < empty.ndim:
            # The column has a value for each row here, and for each token in another source.
            real = np.arange(shape[1]) < lengths(rows, sides(rows)[0])[:, None]
            rows[name] = np.where(real, rows[name][:, None], rows[name].dtype.type(0))
        elif rows[name].shape != shape:
            rows[name] = np.pad(rows[name], ((0, 0), (0, shape[1] - rows[name].shape[1])))
    return rows


def pad_rows(rows: Rows, count: int, pad_id: int) -> Rows:
    """Appends rows that hold only padding, to make `count` rows."""
    rows = rows | {f"{side}length": lengths(rows, side) for side in sides(rows)}
    longer = {name: np.zeros((count, *column.shape[1:]), column.dtype) for name, column in rows.items()}
    for name, column in rows.items():
        longer[name][: len(column)] = column
    return longer | {f"{side}pad": np.full(count, pad_id, np.int32) for side in sides(rows)}

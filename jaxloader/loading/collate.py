"""Collators, which turn a list of samples into one batch of NumPy arrays.

They work on one column at a time, so that the loop over samples runs in C. A column is the same part of every sample.
In the helpers, `path` says which part that is, and `whole_lists` is whether a list of numbers counts as one array.
"""

import array
import collections
import copy
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import jax
import numpy as np

from jaxloader.aliases import Tree
from jaxloader.arguments import as_numpy
from jaxloader.devices.buffers import LARGE, aligned_empty
from jaxloader.errors import DataError

_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")
_NUMBERS = (int, float, complex, np.number, np.bool_)
_EXACT_IN_FLOAT64 = 2**53
_SAME_STRUCTURE = "Give every sample the same structure, or pass a function of your own as collate=."
_SAME_LENGTH = (
    "Pad or cut the samples to one size (transform= can), or pass a function that pads as collate=."
)

unregistered_classes: set[tuple[str, str]] = set()
"""The module and name of each class that has been collated and is no pytree. Workers report them to their parent."""


def stack_collate(samples: Iterable[Tree]) -> Tree:
    """Stacks samples into a batch. This is the default `collate` of a `DataLoader`.

    Args:
        samples: At least one sample. Each is an array, a number or a list of numbers, or has those nested in tuples,
            lists, mappings, dataclasses or registered pytrees.

    Returns:
        A value with the structure of one sample. Each array, number and list of numbers becomes a NumPy array with
        a new first axis for the samples. Strings and other objects are gathered in lists.

    Raises:
        DataError: If the samples differ in their lengths, keys, shapes or dtypes.

    >>> x, y = stack_collate([([0, 1], [1, 2]), ([2, 3], [3, 4])])
    >>> x.tolist(), y.tolist()
    ([[0, 1], [2, 3]], [[1, 2], [3, 4]])
    """
    return _collate(_non_empty_list(samples), "", True)


def default_collate(samples: Iterable[Tree]) -> Tree:
    """Collates samples by the rules of PyTorch's `default_collate`, into NumPy arrays.

    Args:
        samples: At least one sample, as for `stack_collate`.

    Returns:
        What `stack_collate` returns, except that a list of `n` numbers becomes a list of `n` arrays, one for each
        position in the list.

    >>> labels, (xs, ys) = default_collate([(0, [0.0, 0.0]), (1, [1.0, 10.0])])
    >>> labels.tolist(), xs.tolist(), ys.tolist()
    ([0, 1], [0.0, 1.0], [0.0, 10.0])
    """
    return _collate(_non_empty_list(samples), "", False)


def list_collate(samples: Iterable[Tree]) -> list[Tree]:
    """Keeps the samples as they are. With this collator, a `DataLoader` sends nothing to the devices.

    Args:
        samples: Any values.

    Returns:
        A list of the samples.

    >>> list_collate(["a", [1, 2]])
    ['a', [1, 2]]
    """
    return list(samples)


def _non_empty_list(samples: Iterable[Tree]) -> list[Tree]:
    listed = samples if isinstance(samples, list) else list(samples)
    if not listed:
        raise ValueError("A batch needs at least one sample, but the list of samples is empty.")
    return listed


@functools.lru_cache(maxsize=256)
def _kind(cls: type) -> str:
    """Returns how values of this type are collated. Error messages use the same words."""
    if cls is type(None):
        return "None"
    if issubclass(cls, str | bytes | bytearray):
        return "text"
    if issubclass(cls, _NUMBERS):
        return "a number"
    if hasattr(cls, "__array__") or hasattr(cls, "__array_interface__"):
        return "an array"
    if cls in (dict, collections.OrderedDict, collections.defaultdict):
        return "a mapping"
    if cls is tuple:
        return "a tuple"
    if cls in (list, range, array.array):
        return "a list"
    return "an object"


def _collate(column: Sequence[Tree], path: str, whole_lists: bool) -> Tree:
    types = set(map(type, column))
    kinds = set(map(_kind, types))
    if len(kinds) == 1:
        (kind,) = kinds
    elif kinds == {"a number", "an array"} or (whole_lists and kinds == {"a list", "an array"}):
        kind = "an array"
    elif not whole_lists and kinds == {"a list", "a tuple"}:
        kind = _kind(column[0].__class__)
    else:
        _raise_mismatch(column, path, lambda value: f"is {_describe(value)}", _SAME_STRUCTURE)

    if kind == "an array":
        return _stack_arrays(column, types, path)
    if kind == "a number":
        return _stack_numbers(column, lambda row: f"Sample {row} of the batch{_at(path)}")
    if kind == "a tuple":
        return tuple(_collate_by_position(column, path, whole_lists))
    if kind == "a list":
        return _collate_lists(column, path) if whole_lists else _collate_by_position(column, path, False)
    if kind == "a mapping":
        return _collate_mappings(column, path, whole_lists)
    if kind == "an object":
        return _collate_objects(column, types, path, whole_lists)
    return None if kind == "None" else list(column)


def _stack_arrays(column: Sequence[Tree], types: set[type], path: str) -> np.ndarray:
    if types != {np.ndarray}:
        torch = sys.modules.get("torch")
        if torch and types == {torch.Tensor} and len({(t.shape, t.dtype, t.device) for t in column}) == 1:
            return as_numpy(torch.stack(tuple(column)))
        if any(issubclass(cls, np.ma.MaskedArray) for cls in types):
            raise DataError(f"A sample{_at(path)} is a masked array, and would lose its mask. Use .filled().")
        column = [as_numpy(value) for value in column]
    dtypes = list(map(_DTYPE, column))
    # String arrays of different widths can be stacked.
    if dtypes.count(dtypes[0]) < len(dtypes) and {dtype.kind for dtype in dtypes} not in ({"U"}, {"S"}):
        _raise_mismatch(
            column, path, lambda value: f"has dtype {value.dtype}", "Cast the samples to one dtype."
        )
    first = column[0]
    if list(map(_SHAPE, column)).count(first.shape) < len(column):
        _raise_mismatch(column, path, lambda value: f"has shape {value.shape}", _SAME_LENGTH)
    # np.stack has a larger overhead for each sample than assigning or np.array.
    if first.dtype.kind in "biuf" and first.nbytes * len(column) >= LARGE:
        stacked = aligned_empty((len(column), *first.shape), first.dtype)
        stacked[...] = column
    else:
        stacked = np.stack(column) if first.dtype.hasobject else np.array(column)
    return stacked if stacked.dtype.isnative else stacked.astype(stacked.dtype.newbyteorder("="))


def _stack_numbers(values: Sequence[Tree], name: Callable[[int], str]) -> np.ndarray:
    """Stacks numbers, or lists of numbers of one length. Raises if the array would not hold each exactly."""
    stacked = np.array(values)
    if stacked.dtype.kind in "bi" or (stacked.dtype.kind in "fc" and not _may_be_rounded(stacked)):
        return stacked
    for row, sample in enumerate(values):
        for value in sample if stacked.ndim > 1 else [sample]:
            if not isinstance(value, int | np.integer):
                continue
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise DataError(
                    f"{name(row)} holds an integer that does not fit in 64 bits. Keep it as text."
                )
            if stacked.dtype.kind in "fc" and int(float(value)) != int(value):
                raise DataError(
                    f"{name(row)} holds {value}, which would be rounded, because the other samples' numbers "
                    f"make the array {stacked.dtype}. Give them all one type."
                )
    return stacked


def _may_be_rounded(floats: np.ndarray) -> bool:
    return floats.itemsize >= 8 and bool((np.abs(floats) >= _EXACT_IN_FLOAT64).any())


def _collate_lists(column: Sequence[Tree], path: str) -> Tree:
    """Stacks lists of numbers into one array, and collates any other lists by position."""
    _check_same_length(column, path)
    if not column[0]:
        return np.zeros((len(column), 0), np.int64)
    if isinstance(column[0][0], _NUMBERS):
        try:
            stacked = np.array(column)
        except ValueError:  # Not all are numbers.
            return _collate_by_position(column, path, True)
        if stacked.dtype.kind in "bi":
            return stacked
        if stacked.dtype.kind in "uf" and not _may_be_rounded(stacked):
            return stacked
        if all(isinstance(value, _NUMBERS) for sample in column for value in sample):
            return _stack_numbers(column, lambda row: f"Sample {row} of the batch{_at(path)}")
    return _collate_by_position(column, path, True)


def _collate_by_position(column: Sequence[Tree], path: str, whole_lists: bool) -> list[Tree]:
    _check_same_length(column, path)
    return [_collate(part, f"{path}[{i}]", whole_lists) for i, part in enumerate(zip(*column, strict=True))]


def _check_same_length(column: Sequence[Tree], path: str) -> None:
    if len(set(map(len, column))) > 1:
        _raise_mismatch(column, path, lambda value: f"has length {len(value)}", _SAME_LENGTH)


def _collate_mappings(column: Sequence[Tree], path: str, whole_lists: bool) -> dict[Tree, Tree]:
    first = column[0]
    # A defaultdict would make up a missing key, so only plain dicts may skip the comparison.
    plain = set(map(type, column)) == {dict} and len(set(map(len, column))) == 1
    if not plain:
        _check_same_keys(column, path)
    try:
        parts = {key: list(map(operator.itemgetter(key), column)) for key in first}
    except KeyError:
        _check_same_keys(column, path)
        raise
    batch = {key: _collate(part, f"{path}[{key!r}]", whole_lists) for key, part in parts.items()}
    return collections.OrderedDict(batch) if isinstance(first, collections.OrderedDict) else batch


def _check_same_keys(column: Sequence[Tree], path: str) -> None:
    keys = set(column[0])
    for row, sample in enumerate(column):
        if odd := keys.symmetric_difference(sample):
            key = min(odd, key=repr)
            this, that = ("lacks", "has") if key in keys else ("has", "lacks")
            raise DataError(
                f"Sample {row} of the batch{_at(path)} {this} the key {key!r}, which sample 0 {that}. "
                + _SAME_STRUCTURE
            )


def _collate_objects(column: Sequence[Tree], types: set[type], path: str, whole_lists: bool) -> Tree:
    """Collates containers of the user's own types field by field. Other objects are gathered in a list."""
    first = column[0]
    unregistered_classes.update(
        (cls.__module__, cls.__qualname__) for cls in types if not jax.tree_util.is_tree_node(cls)
    )
    if not any(map(_is_container, {type(value): value for value in column}.values())):
        return list(column)
    if len(types) > 1:
        _raise_mismatch(column, path, lambda value: f"is {_describe(value)}", _SAME_STRUCTURE)

    if _is_pytree(first):
        children, trees = zip(*map(_flatten_one_level, column), strict=True)
        if any(tree != trees[0] for tree in trees):
            _raise_mismatch(trees, path, lambda tree: f"has the structure {tree}", _SAME_STRUCTURE)
        return trees[0].unflatten(
            _collate([child[i][1] for child in children], path + jax.tree_util.keystr(key), whole_lists)
            for i, (key, _) in enumerate(children[0])
        )
    if dataclasses.is_dataclass(first):
        # This avoids __init__, whose checks were written for one sample.
        batch = copy.copy(first)
        for name in (field.name for field in dataclasses.fields(first)):
            part = list(map(operator.attrgetter(name), column))
            object.__setattr__(batch, name, _collate(part, f"{path}.{name}", whole_lists))
        return batch
    if isinstance(first, Mapping):
        return _collate_mappings(column, path, whole_lists)
    return _collate(list(map(tuple if isinstance(first, tuple) else list, column)), path, whole_lists)


def _is_container(value: Tree) -> bool:
    return isinstance(value, Mapping | Sequence) or dataclasses.is_dataclass(value) or _is_pytree(value)


def _is_pytree(value: Tree) -> bool:
    return not jax.tree_util.all_leaves([value])


def _flatten_one_level(node: Tree) -> tuple[Tree, Tree]:
    return jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda value: value is not node)


def _describe(value: Tree) -> str:
    kind = _kind(value.__class__)
    return f"a {type(value).__module__}.{type(value).__qualname__}" if kind == "an object" else kind


def _at(path: str) -> str:
    return f", at {path}," if path else ""


def _raise_mismatch(
    column: Sequence[Tree], path: str, describe: Callable[[Tree], str], advice: str
) -> NoReturn:
    """Raises an error that names the first sample whose description differs from that of sample 0."""
    first = describe(column[0])
    row = next((row for row, value in enumerate(column) if describe(value) != first), len(column) - 1)
    raise DataError(
        f"Sample {row} of the batch{_at(path)} {describe(column[row])}, but sample 0 {first}. {advice}"
    ) from None

"""Working on the numeric arrays of a collated batch, which may be made of any containers."""

import copy
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxloader.aliases import Array, Tree
from jaxloader.arguments import as_numpy
from jaxloader.errors import DataError


def map_arrays(function: Callable[[Array], object], batch: Tree) -> Tree:
    """Returns `batch` with `function` applied to each numeric array, in a fixed order.

    Unlike `jax.tree.map`, it keeps the order of a dict's keys, and also enters dataclasses and mappings that are not
    pytrees. Such a mapping becomes a dict.
    """
    kind = type(batch)
    if kind in (list, tuple):
        return kind([map_arrays(function, item) for item in batch])
    if _is_numeric(batch):
        return function(batch)
    if kind is not dict and not jax.tree_util.all_leaves([batch]):
        children, structure = jax.tree.flatten(batch, is_leaf=lambda node: node is not batch)
        return jax.tree.unflatten(structure, map_arrays(function, children))
    if isinstance(batch, Mapping):
        return {key: map_arrays(function, value) for key, value in batch.items()}
    if dataclasses.is_dataclass(kind):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, map_arrays(function, getattr(batch, field.name)))
    return batch


def arrays_in(batch: Tree) -> list[Array]:
    """Returns the numeric arrays of `batch`, in the order in which `map_arrays` visits them."""
    arrays: list[Array] = []
    map_arrays(arrays.append, batch)
    return arrays


def batch_shape(batch: Tree) -> object:
    """Returns a value that is equal for two batches if `stack_batches` can stack them."""
    if _is_numeric(batch):
        return batch.shape, batch.dtype
    if not arrays_in(batch):
        return type(batch)
    # A stack has one value for the static fields of a pytree, so its batches must agree on them.
    static = None if type(batch) in (dict, OrderedDict, defaultdict) else _one_level(batch)
    return type(batch), static, {key: batch_shape(child) for key, child in _children(batch).items()}


def stack_batches(batches: list[Tree]) -> Tree:
    """Stacks the arrays and numbers of batches along a new first axis. Other values become a list, one for each."""
    first = batches[0]
    if _is_numeric(first) or isinstance(first, int | float):
        return np.stack(batches)
    if not arrays_in(first):
        return None if first is None else batches
    children = list(map(_children, batches))
    return _with_children(
        first, {key: stack_batches([each[key] for each in children]) for key in children[0]}
    )


def _one_level(node: Tree) -> Any:
    """Returns the structure of `node` with its children as leaves."""
    return jax.tree.structure(node, is_leaf=lambda child: child is not node)


def _children(node: Tree) -> dict[object, Tree]:
    if type(node) is not dict and not jax.tree_util.all_leaves([node]):
        return dict(jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node))
    if isinstance(node, Mapping):
        return dict(node)
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def _with_children(node: Tree, children: dict) -> Tree:
    """The inverse of `_children`."""
    if type(node) is not dict and not jax.tree_util.all_leaves([node]):
        return jax.tree.unflatten(_one_level(node), children.values())
    if isinstance(node, Mapping):
        return children
    node = copy.copy(node)
    for name, child in children.items():
        object.__setattr__(node, name, child)
    return node


def with_jax_dtype(leaf: Array) -> np.ndarray:
    """Casts `leaf` to the dtype that JAX would give it. Raises where JAX would let an integer wrap around."""
    array = as_numpy(leaf)
    dtype = jax.dtypes.canonicalize_dtype(
        array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    )
    if dtype.itemsize < array.itemsize and dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            place = np.unravel_index(np.argmax((array < limits.min) | (array > limits.max)), array.shape)
            raise DataError(
                f"The value {array[place]} at {list(map(int, place))} of an {array.dtype} array in the batch "
                f"does not fit in JAX's {dtype}. Leave it out, make it text, or turn on jax_enable_x64."
            )
    return array.astype(dtype, copy=False)


def _is_numeric(leaf: Array) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        kind = leaf.dtype.kind
        return kind in "biufc" or (kind == "V" and jax.dtypes.issubdtype(leaf.dtype, np.number))  # bfloat16
    return hasattr(leaf, "__dlpack__") and hasattr(leaf, "__array__")

"""Functions for a training step: the loss, the attention mask, sums over segments, and microbatches."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxloader.aliases import Array, Tree
from jaxloader.arguments import choice, integer
from jaxloader.batch import IGNORE_INDEX, Batch
from jaxloader.resharding import jit_if_on_devices, with_whole_rows


def cross_entropy(logits: Array, labels: Array, *, reduction: str = "mean") -> jax.Array:
    """Computes the softmax cross-entropy at the labels that are not `IGNORE_INDEX`.

    Args:
        logits: An array of the shape `[..., vocabulary]`.
        labels: Integer ids of the shape `[...]`.
        reduction: `"mean"` over the learned labels, `"sum"`, or `"none"` for the loss at each position. To combine
            several batches, add up their sums and divide by the number of learned labels. A mean of means would give
            too much weight to the batches with few labels.

    Returns:
        The loss in `float32`. It is 0 where a label is masked, or if all are. It is NaN if a label is outside the
        vocabulary.

    >>> round(float(cross_entropy(jnp.zeros((2, 4)), jnp.array([3, IGNORE_INDEX]))), 4)  # log(4)
    1.3863
    """
    choice("reduction", reduction, ("mean", "sum", "none"))
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integer ids, not {labels.dtype}.")
    if logits.ndim == 0 or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits must have the labels' shape {labels.shape} and then a vocabulary axis, not {logits.shape}."
        )
    return _cross_entropy(logits, labels, reduction)


@functools.partial(jax.jit, static_argnums=2)
def _cross_entropy(logits: jax.Array, labels: jax.Array, reduction: str) -> jax.Array:
    logits, labels = logits.astype(jnp.float32), labels.astype(jnp.int32)
    learned, vocabulary = labels != IGNORE_INDEX, logits.shape[-1]
    # Masked logits are zeroed first. A NaN or infinity among them would otherwise reach the gradients.
    logits = jnp.where(learned[..., None], logits, 0)
    # A comparison, unlike a gather, works however the vocabulary is sharded.
    is_label = labels[..., None] == jnp.arange(vocabulary, dtype=jnp.int32).reshape(*[1] * labels.ndim, -1)
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(axis=-1)
    losses = _nan_where(learned & ((labels < 0) | (labels >= vocabulary)), jnp.where(learned, losses, 0))
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / jnp.maximum(learned.sum(), 1).astype(jnp.float32)


def _nan_where(invalid: Array, values: Array) -> Array:
    """Replaces the invalid `float32` values with NaN."""
    if not isinstance(values, jax.Array):
        return np.where(invalid, np.nan, values)
    # With the constant NaN here, `jax_debug_nans` would blame this line for a NaN that the user's model made.
    return jnp.where(invalid, jnp.sqrt(-invalid.astype(jnp.float32)), values)


def attention_mask(batch: Batch) -> jax.Array:
    """Makes a causal attention mask that keeps the documents or examples in a row apart.

    Args:
        batch: Any `Batch`. Without segment ids the mask is simply causal. After `zigzag` it follows the original order.

    Returns:
        A boolean array `[B, 1, T, T]`, which is True where a query may attend to a key. The padding is a segment of
        its own, so every query attends at least to itself.

    >>> ids = jnp.zeros((1, 3), int)
    >>> attention_mask(Batch(ids, ids, segment_ids=jnp.array([[1, 1, 2]])))[0, 0].astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    return _attention_mask(
        jnp.asarray(_segments(batch, "attention_mask")), (batch.columns or {}).get("place")
    )


@jax.jit
def _attention_mask(segments: jax.Array, places: jax.Array | None) -> jax.Array:
    # An explicit mesh axis can split only one of the mask's two sequence axes, so the keys are gathered.
    same = segments[..., None, :, None] == with_whole_rows(segments)[..., None, None, :]
    if places is not None:
        return same & (places[..., None, :, None] >= with_whole_rows(places)[..., None, None, :])
    return same & jnp.expand_dims(jnp.tri(segments.shape[-1], dtype=bool), range(same.ndim - 2))


def segment_sums(values: Array, batch: Batch, n: int) -> Array:
    """Adds up values within each segment of packed rows, for example to get each example's log-probability.

    Args:
        values: An array `[B, T]` with a value for each token.
        batch: The batch whose segment ids to use. Padding is left out. Without segment ids, a row is one segment.
        n: The largest number of segments in a row.

    Returns:
        A `float32` array `[B, n]` with the sum of segment `k` at index `k - 1`, and 0 after a row's last segment. A
        row with more than `n` segments is all NaN.

    >>> ids = np.zeros((1, 4), int)
    >>> segment_sums(np.array([[1, 2, 4, 8]]), Batch(ids, ids, segment_ids=np.array([[1, 1, 2, 0]])), 3).tolist()
    [[3.0, 4.0, 0.0]]
    """
    segments, n = _segments(batch, "segment_sums"), integer("n", n, 1)
    if np.shape(values) != segments.shape:
        raise ValueError(
            f"values must have one entry for each token, in the shape {segments.shape}, not {np.shape(values)}."
        )
    return _segment_sums(values if isinstance(values, jax.Array) else np.asarray(values), segments, n)


@jit_if_on_devices(2)
def _segment_sums(values: Array, segments: Array, n: int) -> Array:
    xp: ModuleType = jnp if isinstance(values, jax.Array) else np
    # A comparison, unlike a scatter, works however the tokens are sharded.
    numbers = np.arange(1, n + 1, dtype=np.int32).reshape(*[1] * segments.ndim, n)
    inside = segments.astype(np.int32)[..., None] == numbers
    sums = xp.where(inside, xp.asarray(values, np.float32)[..., None], 0).sum(axis=-2)
    return _nan_where(segments.max(axis=-1, keepdims=True) > n, sums)


def _segments(batch: Batch, caller: str) -> Array:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"{caller} takes a Batch, not {type(batch).__name__}. For a Pair, pass .chosen or .rejected."
        )
    return _one_segment(batch.inputs) if batch.segment_ids is None else batch.segment_ids


@jit_if_on_devices()
def _one_segment(inputs: Array) -> Array:
    return inputs * 0 + 1  # Made from the inputs, so that it is sharded in the same way.


def microbatches(batch: Tree, n: int) -> Tree:
    """Splits a batch into microbatches, to scan over when accumulating gradients.

    Microbatch `i` takes rows `i, i + n, ...`, so that no row moves to another device. A mixture interleaves its
    sources in a similar way, so a microbatch may hold only one of them.

    Args:
        batch: Any pytree of arrays whose first axis is the rows.
        n: The number of microbatches. It must divide the number of rows on each device.

    Returns:
        The same pytree, with each array reshaped from `[B, ...]` to `[n, B / n, ...]`.

    >>> microbatches(jnp.arange(6), 2).tolist()
    [[0, 2, 4], [1, 3, 5]]
    """
    n = integer("n", n, 1)

    def cut(leaf: Array) -> Array:
        if not getattr(leaf, "shape", ()):
            raise ValueError(f"Every leaf of the batch needs a row axis, but one is {leaf!r:.60}.")
        rows = held = leaf.shape[0]
        if isinstance(leaf, jax.Array):
            sharding = (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf).sharding
            held = sharding.shard_shape(leaf.shape)[0]
        if held % n:
            each = "" if held == rows else f" ({held} on each device)"
            raise ValueError(
                f"{rows} rows{each} cannot be cut into {n} microbatches. Choose an n that divides {held}."
            )
        return leaf.reshape(rows // n, n, *leaf.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(cut, batch)

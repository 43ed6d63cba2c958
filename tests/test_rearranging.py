import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxloader as jl
from tests.batches import assert_same

WIDTH = 12


def packed(lengths):
    """A row for each list of segment lengths, with a column of each kind."""
    rows = [[(k + 1, at) for k, n in enumerate(row) for at in range(n)][:WIDTH] for row in lengths]
    table = np.array([row + [(0, 0)] * (WIDTH - len(row)) for row in rows], np.int32)
    segments, positions = table[..., 0], table[..., 1]
    ids = np.arange(segments.size, dtype=np.int32).reshape(segments.shape)
    columns = {
        "length": np.array(list(map(len, rows)), np.int32),
        "source": np.arange(len(rows), dtype=np.int32),
        "weight": ids.astype(np.float32) / 2,
        "top": ids[..., None] * np.array([1, -1, 3], np.int32),
    }
    labels = np.where(segments > 0, ids % 2, -100).astype(np.int32)
    return jl.Batch(ids, labels, segment_ids=segments, positions=positions, columns=columns)


batches = st.lists(st.lists(st.integers(1, 6), max_size=5), min_size=1, max_size=3).map(packed)
SOME = packed([[3, 4, 2], [12], [], [1, 1, 9]])


@given(batches, st.integers(1, 5))
def test_segment_sums_add_up_each_segment(batch, n):
    values = np.where(batch.segment_ids > 0, batch.columns["weight"], np.nan)
    sums = jl.segment_sums(values, batch, n)
    assert type(sums) is np.ndarray and sums.dtype == np.float32
    for got, row, segments in zip(sums, values, batch.segment_ids, strict=True):
        wanted = [row[segments == k + 1].sum() if segments.max() <= n else np.nan for k in range(n)]
        np.testing.assert_array_equal(got, wanted)


def test_a_row_without_segment_ids_is_one_segment():
    plain = jl.Batch(SOME.inputs, SOME.labels)
    assert jl.segment_sums(plain.loss_mask, plain, 2).tolist() == [[9, 0], [12, 0], [0, 0], [11, 0]]


@given(
    st.lists(st.sampled_from([0, 0, 1, -100]), min_size=1, max_size=14), st.integers(1, 4), st.integers(2, 4)
)
def test_a_row_is_masked_just_if_it_repeats_itself(labels, max_period, min_count):
    repeats = any(
        -100 not in (run := labels[at : at + period])
        and labels[at : at + period * min_count] == run * min_count
        for period in range(1, max_period + 1)
        for at in range(len(labels) - period + 1)
    )
    rows = np.array([labels, range(len(labels))], np.int32)
    masked = jl.mask_repetition(jl.Batch(rows, rows), max_period, min_count)
    assert masked.labels.tolist() == [[-100] * len(labels) if repeats else labels, rows[1].tolist()]
    assert masked.labels.dtype == np.int32 and (masked.inputs == rows).all()


@given(batches, st.sampled_from([1, 2, 3, 4, 6, 12]))
def test_short_rows_restart_their_segments_and_positions(batch, length):
    short = jl.shorten(batch, length)
    assert {leaf.dtype for leaf in jax.tree.leaves(short)} == {np.dtype("int32"), np.dtype("float32")}
    for number, (row, at) in enumerate(itertools.product(range(len(batch.inputs)), range(0, WIDTH, length))):
        got, piece = (
            jax.tree.map(lambda leaf, number=number: leaf[number].tolist(), short),
            slice(at, at + length),
        )
        runs = [
            len(list(run)) for segment, run in itertools.groupby(batch.segment_ids[row, piece]) if segment
        ]
        padding = [0] * (length - sum(runs))
        assert (got.inputs, got.labels) == (
            batch.inputs[row, piece].tolist(),
            batch.labels[row, piece].tolist(),
        )
        assert got.segment_ids == [k + 1 for k, n in enumerate(runs) for _ in range(n)] + padding
        assert got.positions == [at for n in runs for at in range(n)] + padding
        weights = batch.columns["weight"][row, piece].tolist()
        top = [[token, -token, 3 * token] for token in got.inputs]
        assert got.columns == {"length": sum(runs), "source": row, "weight": weights, "top": top}


@pytest.mark.parametrize("n", [1, 2, 3, 6])
@pytest.mark.parametrize("batch", [SOME, jl.Batch(SOME.inputs, SOME.labels)], ids=["packed", "plain"])
def test_zigzag_moves_tokens_but_not_what_they_see(batch, n):
    chunks = np.split(np.arange(WIDTH), 2 * n)
    order = np.concatenate([chunks[k] for i in range(n) for k in (i, 2 * n - 1 - i)])
    mixed = jl.zigzag(batch, n)
    assert (mixed.columns["place"] == order).all() and (mixed.labels == batch.labels[:, order]).all()
    assert (mixed.positions == (order if batch.positions is None else batch.positions[:, order])).all()
    mask = np.asarray(jl.attention_mask(batch))
    np.testing.assert_array_equal(jl.attention_mask(mixed), mask[..., order, :][..., order])
    if batch.columns:
        assert (mixed.columns["weight"] == mixed.inputs / 2).all()
        assert (mixed.columns["top"] == batch.columns["top"][:, order]).all()
        assert mixed.columns["length"].tolist() == [9, 12, 0, 11]


@pytest.mark.parametrize("shape", [(1, WIDTH), (4, 3, WIDTH), (3, 4, WIDTH)])
def test_zigzag_reorders_a_column_whose_tokens_are_last(shape):
    column = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    batch = SOME.replace(columns={"own": column})
    for mixed in (jl.zigzag(batch, 2), jax.jit(lambda batch: jl.zigzag(batch, 2))(batch)):
        np.testing.assert_array_equal(mixed.columns["own"], column[..., mixed.columns["place"][0]])


def test_zigzag_refuses_a_column_with_two_axes_of_tokens():
    with pytest.raises(ValueError, match="'mask' has the shape"):
        jl.zigzag(SOME.replace(columns={"mask": np.ones((4, 1, WIDTH, WIDTH), bool)}), 2)


def test_shorten_divides_unsigned_lengths():
    batch = SOME.replace(columns={"length": SOME.columns["length"].astype(np.uint16)})
    assert jl.shorten(batch, 6).columns["length"].tolist() == [6, 3, 6, 6, 0, 0, 6, 5]


def test_keys_are_never_taken_for_tokens():
    ids = np.array([[1, 2]])
    wide = jl.zigzag(SOME.replace(columns={"key": np.arange(8).reshape(4, 2)}), 3)
    narrow = jl.zigzag(jl.Batch(ids, ids, columns={"key": ids}), 1)
    assert wide.columns["key"].ravel().tolist() == list(range(8)) and narrow.columns["key"] is ids


FUNCTIONS = {
    "mask_repetition": lambda batch: jl.mask_repetition(batch, 2, 6),
    "shorten": lambda batch: jl.shorten(batch, 4),
    "zigzag": lambda batch: jl.zigzag(batch, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [("data",), ("data", "sequence")])
def test_each_keeps_the_sharding(spec, axis_type, traced):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "sequence"), axis_types=(axis_type,) * 2)

    def sharding(leaf):
        return NamedSharding(mesh, PartitionSpec(*spec[: leaf.ndim]))

    def everything(batch):
        sums = jl.segment_sums(batch.columns["weight"], batch, 3)
        return (
            [function(batch) for function in FUNCTIONS.values()],
            sums,
            jl.attention_mask(jl.zigzag(batch, 2)),
        )

    placed = jax.device_put(SOME, jax.tree.map(sharding, SOME))
    results = (jax.jit(everything) if traced else everything)(placed)
    assert_same(results, everything(SOME))
    for path, leaf in jax.tree.leaves_with_path(results[0]):
        assert leaf.sharding.is_equivalent_to(sharding(leaf), leaf.ndim), path
    assert results[1].sharding.shard_shape((4, 3)) == (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
def test_every_function_of_a_batch_works_under_the_strict_modes_of_jax(traced, x64):
    records = [{"input_ids": range(1, n), "top": np.ones((n - 1, 2)), "reward": 0.5} for n in range(3, 11)]
    data = jl.ExampleDataset(records, 8, keep=["top", "reward"])
    mesh = Mesh(jax.devices("cpu")[:2], "data")

    def everything(batch, plain, logits):
        loss, gradient = jax.jit(jax.value_and_grad(jl.cross_entropy))(logits, batch.labels)
        losses = jl.cross_entropy(logits, batch.labels, reduction="none")
        return (
            [function(each) for function in FUNCTIONS.values() for each in (batch, plain)],
            [jl.attention_mask(each) for each in (batch, plain, jl.zigzag(batch, 2))],
            [jl.segment_sums(losses, each, 4) for each in (batch, plain)],
            (loss, gradient, jl.cross_entropy(logits, batch.labels), jl.microbatches(batch, 2)),
            (plain.unshifted(), batch.loss_mask, jl.Pair(batch, batch).row_mask),
        )

    with jax.enable_x64(x64):
        loaders = [
            jl.DataLoader(form, 4, sharding=mesh, columns=["top", "reward", "length"])
            for form in (jl.pack(data), data)
        ]
        logits = np.random.default_rng(0).normal(size=(4, 8, 10)).astype(np.float32)
        expected = everything(*(loader.host_batch(0) for loader in loaders), logits)
        logits = jax.device_put(logits, NamedSharding(mesh, PartitionSpec("data")))
        with (
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
            jax.debug_nans(True),
            jax.transfer_guard("disallow"),
        ):
            batches = [loader.batch(0) for loader in loaders]
            results = (jax.jit(everything) if traced else everything)(*batches, logits)
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_debug_nans_finds_no_nan_of_ours_when_it_runs_a_step_operation_by_operation():
    with jax.debug_nans(True), jax.disable_jit():
        losses = jl.cross_entropy(np.zeros((4, WIDTH, 2), np.float32), SOME.labels, reduction="none")
        sums = jl.segment_sums(losses, SOME, 3)
    np.testing.assert_allclose(sums.sum(axis=1), np.log(2) * SOME.loss_mask.sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_needs_the_tokens_in_order_refuses_a_zigzag_and_a_pair(name):
    with pytest.raises(ValueError, match="zigzag has reordered"):
        FUNCTIONS[name](jl.zigzag(SOME, 2))
    with pytest.raises(TypeError, match=f"{name} takes a Batch, not Pair"):
        FUNCTIONS[name](jl.Pair(SOME, SOME))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.shorten(SOME, 5), "length that divides 12"),
        (lambda: jl.shorten(SOME.replace(columns={"key": SOME.inputs[:, :2]}), 4), "random key"),
        (lambda: jl.shorten(jl.microbatches(SOME, 2), 4), "before microbatches"),
        (lambda: jl.shorten(SOME.replace(columns={"pair": SOME.inputs[:, :4]}), 4), r"'pair' has the shape"),
        (lambda: jl.zigzag(SOME, 4), "context_len that 8 divides"),
        (lambda: jl.mask_repetition(SOME, min_count=1), "min_count must be at least 2"),
        (lambda: jl.segment_sums(np.zeros(4), SOME, 2), r"shape \(4, 12\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""`loader.stacked(n)`. The reference is always the plain loader's batches, stacked by NumPy."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxloader as jl
from jaxloader.devices import programs
from tests.batches import assert_same, compiling_at_once, corpus_of, layouts, numbered

TOKENS = np.random.default_rng(0).choice([0, 1, 7, 300, 65535], 3000).astype(np.uint16)
LAYOUTS = layouts()
with_and_without_threads = pytest.mark.parametrize("prefetch", [0, None])


def expected(loader, start, stop):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(loader.host_batch, range(start, stop)))


def assert_stacks(loader, n, lengths, start=0):
    """The iterator and `batch` both give stacks of these lengths from `start`. Returns the iterator."""
    stacked = loader.stacked(n)
    stacks = iter(stacked)
    stacks.seek(start)
    for length in lengths:
        wanted = expected(loader, start, start + length)
        assert_same(next(stacks), wanted)
        assert_same(stacked.batch(start), wanted)
        start += length
        assert stacks.step == start
    return stacks


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["none", "device", "mesh", "both axes", "sequence", "shuffled devices"])
def test_stacks_are_sharded_on_their_rows_with_and_without_the_program(layout, monkeypatch):
    launches, launch = [], programs.WideningProgram.launch
    monkeypatch.setattr(programs.WideningProgram, "launch", lambda *args: launches.append(1) or launch(*args))
    corpus = corpus_of(np.split(TOKENS, 300)).with_columns(score=np.arange(300.0))
    data = jl.TokenDataset(corpus, 8, isolate_documents=True, eos_id=0)
    loader = jl.DataLoader(
        data, 16, shuffle=True, prefetch=12, columns=("index", "key", "score"), sharding=LAYOUTS[layout]
    )
    with compiling_at_once():
        stacks = list(itertools.islice(loader.stacked(3), 14))
    assert launches
    plain = jax.tree.leaves(loader.batch(0))
    for number, stack in enumerate(stacks):
        wanted = expected(loader, 3 * number, 3 * number + 3)
        for leaf, host, like in zip(jax.tree.leaves(stack), jax.tree.leaves(wanted), plain, strict=True):
            assert (leaf.dtype, leaf.committed, leaf.devices()) == (
                like.dtype,
                like.committed,
                like.devices(),
            )
            if isinstance(like.sharding, NamedSharding):
                assert leaf.sharding.spec == PartitionSpec(None, *like.sharding.spec)
            for shard in leaf.addressable_shards:
                np.testing.assert_array_equal(shard.data, host[shard.index])


@pytest.mark.slow
def test_a_scan_over_stacks_sees_the_steps_in_order():
    loader = jl.DataLoader(numbered(999), 8, shuffle=True, sharding=Mesh(jax.devices("cpu"), "data"))
    sums = jax.jit(lambda stack: jax.lax.scan(lambda _, batch: (None, batch.inputs.sum()), None, stack)[1])
    found = [total for stack in itertools.islice(loader.stacked(5), 3) for total in sums(stack).tolist()]
    assert found == [loader.host_batch(step).inputs.sum() for step in range(15)]


@with_and_without_threads
def test_a_stack_is_short_where_the_run_ends_and_includes_a_filled_last_batch(prefetch):
    stacks = assert_stacks(jl.DataLoader(numbered(29), 4, epochs=1, prefetch=prefetch), 3, [3, 3, 2])
    assert list(stacks) == []


@with_and_without_threads
def test_a_stack_ends_where_the_batch_size_changes(prefetch):
    loader = jl.DataLoader(numbered(99), jl.stages({0: 2, 7: 4, 8: 2}), shuffle=True, prefetch=prefetch)
    assert_stacks(loader, 3, [3, 3, 1, 1, 3, 3])


@with_and_without_threads
def test_a_stack_crosses_skipped_rows_and_changes_of_weights(prefetch):
    weights = jl.stages({0: {"a": 1}, 4: {"a": 1, "b": 3}})
    mixture = jl.mix({"a": numbered(50), "b": numbered(20, first=100)}, weights)
    assert_stacks(jl.DataLoader(mixture, 4, skip={2: 5, 6: 1, 10: 2}, prefetch=prefetch), 3, [3] * 6)


@with_and_without_threads
def test_a_users_short_last_batch_is_a_stack_of_its_own(prefetch):
    assert_stacks(jl.DataLoader(range(11), 2, epochs=1, prefetch=prefetch), 3, [3, 2, 1])


@with_and_without_threads
def test_a_stack_ends_where_a_collator_changes_the_shape(prefetch):
    widths = [1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 1, 2, 2, 2, 2]
    loader = jl.DataLoader(
        range(16), 1, epochs=1, prefetch=prefetch, collate=lambda rows: np.full((1, widths[rows[0]]), rows[0])
    )
    assert_stacks(loader, 3, [3, 1, 3, 3, 1, 1, 3, 1])


def test_a_stack_ends_where_a_static_field_changes():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Tagged:
        rows: np.ndarray
        task: int = dataclasses.field(metadata={"static": True})

    loader = jl.DataLoader(range(8), 1, epochs=1, collate=lambda rows: Tagged(np.array(rows), rows[0] // 4))
    found = [(stack.task, stack.rows.ravel().tolist()) for stack in loader.stacked(3)]
    assert found == [(0, [0, 1, 2]), (0, [3]), (1, [4, 5, 6]), (1, [7])]


BAD_AT_STEP_4 = {
    "a bad id": lambda: jl.TokenDataset(np.where(np.arange(200) == 17, -1, np.arange(200)), 2, 2),
    "samples of two lengths": lambda: [[n] * (1 + (n == 8)) for n in range(99)],
    "a value past int32": lambda: [2**40 if n == 8 else n for n in range(99)],
}


@with_and_without_threads
@pytest.mark.parametrize("fault", BAD_AT_STEP_4)
def test_a_stack_ends_before_a_failing_step_and_the_next_call_raises(fault, prefetch):
    loader = jl.DataLoader(BAD_AT_STEP_4[fault](), 2, prefetch=prefetch)
    stacks = assert_stacks(loader, 3, [3, 1])
    for call in (lambda: next(stacks), lambda: loader.stacked(3).batch(4)):
        with pytest.raises(jl.DataError, match="step 4"):
            call()
    assert stacks.step == 5
    for start in range(5, 32, 3):
        assert_same(next(stacks), expected(loader, start, start + 3))


def test_plain_and_stacked_iterators_restore_each_other():
    loader = jl.DataLoader(numbered(99), 4, shuffle=True)
    batches, stacks = iter(loader), iter(loader.stacked(5))
    next(batches), next(batches), next(stacks)
    stacks.set_state(batches.get_state())
    assert stacks.get_state() == batches.get_state()
    assert_same(next(stacks), expected(loader, 2, 7))
    batches.set_state(stacks.get_state())
    assert_same(next(batches), loader.host_batch(7))


def test_transformed_rows_and_pairs_are_stacked():
    noisy = jl.DataLoader(
        numbered(20), 8, transform=lambda row, rng: row.inputs + rng.integers(99, dtype="i4")
    )
    assert_stacks(dataclasses.replace(noisy, sharding=LAYOUTS["mesh"]), 2, [2, 2], start=3)
    records = [{"instruction": "q", "chosen": "a" * n, "rejected": "b"} for n in range(1, 9)]
    pairs = jl.PreferenceDataset(records, "bytes", 16, template=lambda record: "q")
    assert_stacks(jl.DataLoader(pairs, 2), 3, [3, 3])


def test_what_is_not_an_array_becomes_a_list_with_an_entry_for_each_step():
    samples = [{"name": f"s{n}", "x": n} for n in range(9)]
    stack = jl.DataLoader(samples, 2).stacked(2).batch(0)
    assert stack["name"] == [["s0", "s1"], ["s2", "s3"]] and stack["x"].tolist() == [[0, 1], [2, 3]]
    listed = jl.DataLoader(samples, 2, collate=jl.list_collate).stacked(2)
    assert next(iter(listed)) == [samples[:2], samples[2:4]]


def test_a_collator_may_reuse_its_buffer_and_reorder_its_keys():
    buffer = np.zeros(8, np.int32)

    def collate(rows):
        buffer[:] = rows
        items = [("rows", buffer), ("table", np.arange(3)), ("negated", -buffer)]
        return dict(items[:: 1 if rows[0] % 16 else -1])

    loader = jl.DataLoader(range(99), 8, collate=collate, sharding=LAYOUTS["mesh"])
    stack = next(iter(loader.stacked(3)))
    assert stack["rows"].tolist() == (-stack["negated"]).tolist() == np.arange(24).reshape(3, 8).tolist()
    assert stack["table"].shape == (3, 3) and stack["table"].is_fully_replicated


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_n_must_be_a_positive_integer(n, error):
    with pytest.raises(error, match="n must be"):
        jl.DataLoader(range(9), 2).stacked(n)

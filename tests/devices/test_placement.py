import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxloader as jl
from jaxloader.devices import placement, programs
from jaxloader.loading import pipeline
from tests.batches import assert_same, compiling_at_once, corpus_of, layouts, numbered

TOKENS = np.random.default_rng(0).choice([0, 1, 7, 300, 65535], 3000).astype(np.uint16)
ISOLATED = jl.TokenDataset(TOKENS, 8, isolate_documents=True, eos_id=0)
SAMPLES = [{"y": np.full((8, 3), n, np.float32), "x": n, "name": f"s{n}"} for n in range(40)]
LAYOUTS = layouts()
every_layout = pytest.mark.parametrize("sharding", LAYOUTS.values(), ids=LAYOUTS)


def assert_placed(array, sharding, expected):
    if sharding is None:
        assert not array.committed and array.devices() == {jax.devices()[0]}
    elif isinstance(sharding, jax.Device):
        assert array.committed and array.devices() == {sharding}
    elif array.shape[1:] == (8,):
        wanted = NamedSharding(sharding, PartitionSpec("data")) if isinstance(sharding, Mesh) else sharding
        assert array.sharding.is_equivalent_to(wanted, 2)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])


@pytest.mark.slow
@every_layout
def test_each_device_holds_its_part_of_the_same_batch(sharding):
    corpus = corpus_of(np.split(TOKENS, 300)).with_columns(score=np.arange(300.0))
    data = jl.TokenDataset(corpus, 8, isolate_documents=True, eos_id=0)
    options = {"shuffle": True, "prefetch": 4, "columns": ("index", "key", "score")}
    loader, plain = (jl.DataLoader(data, 16, sharding=s, **options) for s in (sharding, None))
    with compiling_at_once():
        batches = list(itertools.islice(loader, 12))
    # The first steps are widened on the host, and the last by a program. A user's jit must see no difference.
    kinds = [
        [(jax.typeof(leaf), leaf.sharding, leaf.committed) for leaf in jax.tree.leaves(b)] for b in batches
    ]
    assert all(kind == kinds[0] for kind in kinds)
    for step, batch in enumerate(batches):
        assert_same(batch, host := plain.host_batch(step))
        assert (
            batch.inputs.dtype
            == batch.labels.dtype
            == batch.segment_ids.dtype
            == batch.positions.dtype
            == np.int32
        )
        assert {shard.data.shape[1] for shard in batch.columns["key"].addressable_shards} == {2}
        for array, expected in zip(jax.tree.leaves(batch), jax.tree.leaves(host), strict=True):
            assert_placed(array, sharding, expected)


def test_no_step_waits_for_a_program_to_compile(monkeypatch):
    asked = []
    monkeypatch.setattr(pipeline, "in_background", asked.append)  # They never finish.
    loader = jl.DataLoader(numbered(99, 5), jl.stages({0: 3, 40: 7}), prefetch=16)
    for step, batch in enumerate(itertools.islice(loader, 60)):
        assert_same(batch, loader.host_batch(step))
    assert len(asked) == 2


@pytest.mark.slow
def test_rows_travel_narrow_once_their_program_is_ready(monkeypatch):
    sent, run = [], programs.WideningProgram.launch
    monkeypatch.setattr(
        programs.WideningProgram, "launch", lambda self, columns: sent.append(columns) or run(self, columns)
    )
    documents = np.split(TOKENS, [40, 700, 800, 1500, 1600, 2500])
    for data in (
        jl.TokenDataset(corpus_of(documents), 1024, isolate_documents=True),
        jl.pack(jl.ExampleDataset([{"input_ids": ids % 999} for ids in documents], 1024)),
    ):
        loader, sent[:] = jl.DataLoader(data, 3, prefetch=4), []
        with compiling_at_once():
            batches = list(itertools.islice(loader, 12))
        assert_same(batches, [loader.host_batch(step) for step in range(12)])
        assert len(sent) > 3 and sum(column.nbytes for column in sent[-1].values()) < 2.5 * 2 * 3 * 1024


@every_layout
def test_a_users_arrays_of_any_rank_are_placed_and_other_leaves_stay(sharding):
    batch = jl.DataLoader(SAMPLES, 16, sharding=sharding).batch(1)
    assert list(batch) == ["y", "x", "name"] and batch["name"] == [f"s{n}" for n in range(16, 32)]
    assert_placed(batch["x"], sharding, np.arange(16, 32))
    assert_placed(batch["y"], sharding, np.stack([sample["y"] for sample in SAMPLES[16:32]]))


def test_arrays_without_a_row_axis_are_replicated():
    def collate(samples):
        return np.array(samples), np.arange(3), np.float32(2), 5, np.array(["a"]), jnp.ones(8, jnp.bfloat16)

    rows, table, scalar, number, text, ones = jl.DataLoader(
        range(8), 8, collate=collate, sharding=LAYOUTS["mesh"]
    ).batch(0)
    assert rows.addressable_shards[0].data.shape == ones.addressable_shards[0].data.shape == (1,)
    assert table.is_fully_replicated and scalar.is_fully_replicated and len(table.devices()) == 8
    assert type(number) is int and type(text) is np.ndarray and ones.dtype == jnp.bfloat16


def test_list_collate_leaves_the_samples_untouched():
    assert all(
        a is b
        for a, b in zip(jl.DataLoader(SAMPLES, 40, collate=jl.list_collate).batch(0), SAMPLES, strict=True)
    )


def test_a_collator_may_reuse_its_buffer():
    from jaxloader.devices.buffers import aligned_empty

    buffer = aligned_empty((4, 1024), np.dtype(np.int32))

    def collate(samples):
        buffer[:] = np.array(samples)[:, None]
        return buffer

    batches = list(jl.DataLoader(range(20), 4, collate=collate, epochs=1))
    assert [int(batch[0, 0]) for batch in batches] == [0, 4, 8, 12, 16]


def test_batches_of_changing_shapes_are_placed():
    loader = jl.DataLoader([np.arange(n) for n in range(1, 6)], 1, epochs=1)
    assert [batch.tolist() for batch in loader] == [[list(range(n))] for n in range(1, 6)]


def test_an_integer_past_int32_is_refused_unless_x64_is_on():
    loader = jl.DataLoader([1, 2**31], 2)
    with pytest.raises(jl.DataError, match=r"2147483648 at \[1\]"):
        loader.batch(0)
    with jax.enable_x64(True):
        assert next(iter(loader)).tolist() == [1, 2**31]
        assert jl.DataLoader(ISOLATED, 2).batch(0).labels.dtype == np.int32


def test_a_batch_may_be_donated_without_harm_to_the_next():
    loader, eat = (
        jl.DataLoader(numbered(50), 4),
        jax.jit(lambda batch: jax.tree.map(jnp.negative, batch), donate_argnums=0),
    )
    for step, batch in enumerate(itertools.islice(loader, 10)):
        assert_same(eat(batch), jax.tree.map(np.negative, loader.host_batch(step)))


@pytest.mark.parametrize("prefetch", [0, None])
@pytest.mark.parametrize("data", [ISOLATED, list(range(20))], ids=["rows", "samples"])
def test_the_callers_settings_act_the_same_with_and_without_threads(data, prefetch):
    def first(**options):
        return jax.tree.leaves(next(iter(jl.DataLoader(data, 8, prefetch=prefetch, **options))))[0]

    device = jax.devices("cpu")[4]
    with jax.default_device(device):
        assert first().devices() == {device}
    with jax.set_mesh(LAYOUTS["mesh"]), jax.transfer_guard("disallow"), jax.disable_jit():
        assert not first().committed
        assert first(sharding=device).devices() == {device}
        assert len(first(sharding=LAYOUTS["mesh with a short axis"]).devices()) == 4


def test_a_batch_may_be_fetched_while_a_model_is_traced():
    assert jax.eval_shape(lambda: jl.DataLoader(ISOLATED, 2).batch(0).inputs * 2).shape == (2, 8)


@pytest.mark.slow
def test_prefetching_does_not_disturb_a_training_steps_collectives():
    total = jax.jit(lambda batch: batch.inputs.sum())
    loader = jl.DataLoader(numbered(64), 64, shuffle=True, sharding=LAYOUTS["mesh"], prefetch=2, workers=2)
    with compiling_at_once():
        assert {int(total(batch)) for batch in itertools.islice(loader, 100)} == {4 * sum(range(64)) + 64 * 6}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["none", "device", "sequence"])
@pytest.mark.parametrize("staged", [False, True])
def test_pin_memory_changes_no_value(monkeypatch, layout, staged):
    if staged:  # The CPU has a pinned memory kind too, on which the accelerators' path can run.
        monkeypatch.setattr(placement, "can_pin", lambda device: True)
    for data in (ISOLATED, SAMPLES):
        loader = jl.DataLoader(data, 8, sharding=LAYOUTS[layout], pin_memory=True, prefetch=2)
        with compiling_at_once():
            batches = [loader.batch(5), *itertools.islice(loader, 5, 6)]
        for batch in batches:
            assert_same(batch, loader.host_batch(5))
            leaf = jax.tree.leaves(batch)[-1]
            assert leaf.sharding.memory_kind == "device" and leaf.committed == (layout != "none")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 12}, ValueError, "batch_size 12 cannot be divided among the 8 devices.*8 or 16"),
        ({"batch_size": jl.stages({0: 8, 99: 20})}, ValueError, "batch_size 20 cannot be divided"),
        ({"data": range(20), "epochs": 1}, ValueError, "short last batch of 4 .*drop_last=True"),
        ({"data": numbered(9, 6), "sharding": LAYOUTS["sequence"]}, ValueError, "context_len 6 .* 4 devices"),
        ({"sharding": LAYOUTS["tensor"].mesh}, ValueError, r"NamedSharding\(mesh, PartitionSpec\('data'\)\)"),
        (
            {"sharding": LAYOUTS["tensor"].update(spec=PartitionSpec(None, None, "data"))},
            ValueError,
            "2 axes",
        ),
        ({"sharding": PartitionSpec("data")}, TypeError, r"NamedSharding\(mesh, spec\)"),
    ],
)
def test_a_layout_that_cannot_work_fails_when_the_loader_is_built(options, error, message):
    with pytest.raises(error, match=message):
        jl.DataLoader(**{"data": ISOLATED, "batch_size": 8, "sharding": LAYOUTS["mesh"]} | options)


def test_an_epochs_short_batch_is_checked_too():
    with pytest.raises(ValueError, match="short last batch of 4"):
        jl.DataLoader(range(20), 8, sharding=LAYOUTS["mesh"]).epoch(0)


def test_batches_that_are_kept_or_donated_stay_whole_while_memory_is_reused():
    data, negate = (
        np.arange(400 * 1024, dtype=np.int32).reshape(400, 1024),
        jax.jit(jnp.negative, donate_argnums=0),
    )
    kept = [
        negate(batch) if step % 2 else batch for step, batch in enumerate(jl.DataLoader(data, 2, epochs=1))
    ]
    assert (np.abs(np.concatenate(kept)).ravel() == np.arange(400 * 1024)).all() and data.min() == 0


def test_a_value_that_cannot_be_placed_fails_its_own_step_alone():
    batches = iter(jl.DataLoader([2**40 if n == 70 else n for n in range(99)], 1))
    for step in range(99):
        if step == 70:
            with pytest.raises(jl.DataError, match="step 70"):
                next(batches)
        else:
            assert next(batches).tolist() == [step]

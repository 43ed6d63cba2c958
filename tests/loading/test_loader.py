import copy
import dataclasses
import itertools
import pickle
import sys

import grain
import jax
import numpy as np
import pytest
from absl import flags

import jaxloader as jl
from tests.batches import assert_same, compiling_at_once, firsts, layouts, numbered, write_documents

TOKENS = np.random.default_rng(0).integers(0, 60_000, 5000).astype(np.uint16)


def test_the_first_batches_of_six_tokens():
    batches = iter(jl.DataLoader(jl.TokenDataset([0, 1, 2, 3, 4, 5], 2), 2))
    assert isinstance(batches, grain.DatasetIterator)
    for expected in ([[0, 1], [1, 2]], [[2, 3], [3, 4]], [[0, 1], [1, 2]]):
        x, y = next(batches)
        assert isinstance(x, jax.Array) and x.dtype == y.dtype == np.int32
        assert x.tolist() == expected and (y == x + 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefetch", "workers"), [(None, 0), (0, 0), (1, 0), (5, 0), (37, 0), (None, 3), (0, 2)]
)
def test_iterating_gives_the_windows_at_the_samplers_indices(prefetch, workers):
    data = jl.TokenDataset(TOKENS, 8, 3)
    loader = jl.DataLoader(data, 256, shuffle=True, seed=4, prefetch=prefetch, workers=workers)
    with compiling_at_once():
        batches = list(itertools.islice(loader, 300 if prefetch is None else 150))
    for step, (x, y) in enumerate(batches):
        places = 3 * jl.shuffled_indices(len(data), 256, 4, step)[:, None] + np.arange(8)
        assert_same((x, y), (TOKENS[places], TOKENS[places + 1]))


def test_every_way_to_a_step_gives_the_same_batch():
    loader = jl.DataLoader(jl.TokenDataset(TOKENS, 8), 4, shuffle=True)
    iterated, batches, elements = list(itertools.islice(loader, 140)), iter(loader), loader.to_grain()
    assert isinstance(elements, grain.MapDataset) and len(elements) == sys.maxsize
    for step in (139, 0, 1, 70, 69):
        batches.seek(step)
        for batch in (next(batches), loader.batch(step), loader.host_batch(step), elements[step]):
            assert_same(batch, iterated[step])
        assert batches.step == step + 1
    assert type(loader.host_batch(10**15).inputs) is np.ndarray


@pytest.mark.parametrize("cuts", [[2500], [1, 2, 3, 4999], list(range(7, 5000, 61))])
def test_how_the_corpus_is_cut_into_files_changes_nothing(tmp_path, cuts):
    for number, part in enumerate(np.split(TOKENS, cuts)):
        np.save(tmp_path / f"{number}.npy", part.astype([np.uint16, np.int64, np.uint32][number % 3]))
    cut, whole = (
        jl.DataLoader(jl.TokenDataset(t, 16), 64, shuffle=True) for t in (jl.load_tokens(tmp_path), TOKENS)
    )
    batches = iter(cut)
    for step in range(80):
        assert_same(next(batches), whole.host_batch(step))
    iter(whole).set_state(batches.get_state())


def test_a_finite_loader_fills_its_last_batch_with_masked_rows():
    data = jl.TokenDataset(np.arange(1, 304), 4, isolate_documents=True, eos_id=0)
    loader = jl.DataLoader(data, 8, shuffle=True, epochs=2, sharding=layouts()["mesh"])
    batches = jax.device_get(list(loader))
    assert len(loader) == len(batches) == len(loader.to_grain()) == 75
    assert sorted(first for b in batches for first in b.inputs[b.row_mask, 0]) == sorted([*range(1, 300)] * 2)
    last = batches[-1]
    assert last.row_mask.tolist() == [True] * 6 + [False] * 2 and not last.segment_ids[6:].any()
    assert_same(last, loader.host_batch(74))
    assert [origin.index is None for origin in loader.explain(74)] == (~last.row_mask).tolist()
    with pytest.raises(IndexError, match="75 steps"):
        loader.batch(75)


def test_filler_rows_hold_the_pad_id():
    data = jl.ExampleDataset([{"input_ids": [1, 2, 3]}], 2, pad_id=9)
    assert jl.DataLoader(data, 2, epochs=1).batch(0).inputs.tolist() == [[1, 2], [9, 9]]


def test_a_users_last_batch_comes_short_or_is_dropped():
    assert [b.tolist() for b in jl.DataLoader(range(5), 2, epochs=1)] == [[0, 1], [2, 3], [4]]
    assert [b.tolist() for b in jl.DataLoader(range(5), 2, epochs=1, drop_last=True)] == [[0, 1], [2, 3]]


def test_an_exhausted_iterator_stays_so_until_it_seeks():
    batches = iter(jl.DataLoader(numbered(4), 2, epochs=1))
    assert len(list(batches)) == 2 and list(batches) == [] and batches.step == 2
    batches.seek(1)
    assert [firsts(batch) for batch in batches] == [[2, 3]]
    with pytest.raises(ValueError, match="from 0 to 2"):
        batches.seek(3)


@pytest.mark.parametrize("sampler", [jl.sequential_indices, jl.shuffled_indices, jl.random_indices])
def test_epoch_is_a_finite_part_of_the_same_stream(sampler):
    loader = jl.DataLoader(numbered(10), 4, sampler=sampler, seed=1)
    for epoch in (0, 1, 10**12):
        part = loader.epoch(epoch)
        assert len(part) == 3 and part.explain(0)[0].epoch == epoch
        assert [first for batch in part for first in firsts(batch)][:10] == sampler(10, 10, 1, epoch).tolist()


def test_a_loader_is_an_immutable_value_whose_iterators_move_alone():
    loader = jl.DataLoader(numbered(10), 2)
    one, other = iter(loader), iter(loader)
    assert [firsts(next(one)), firsts(next(one)), firsts(next(other))] == [[0, 1], [2, 3], [0, 1]]
    with pytest.raises(dataclasses.FrozenInstanceError):
        loader.seed = 1
    with pytest.raises(TypeError, match="endless"):
        len(loader)
    assert loader and "batch_size=2" in repr(loader) and "10 rows" in repr(loader)
    assert all(
        f"1 {noun}," in repr(jl.DataLoader(numbered(1), 1, epochs=1))[:-1] + "," for noun in ("row", "step")
    )
    assert_same(pickle.loads(pickle.dumps(loader.epoch(3))).batch(1), loader.epoch(3).batch(1))


def test_a_users_sampler_gets_one_integer_step():
    def backwards(n, batch_size, seed, step):
        assert type(step) is int
        return [(seed - step - row) % n for row in range(batch_size)]

    loader = jl.DataLoader(numbered(10), 2, sampler=backwards, seed=7)
    assert [firsts(b) for b in itertools.islice(loader, 70)] == [
        backwards(10, 2, 7, step) for step in range(70)
    ]
    for refused in (
        lambda: loader.epoch(0),
        lambda: loader.find(0),
        lambda: jl.DataLoader(numbered(10), jl.stages({0: 2}), sampler=backwards),
        lambda: jl.DataLoader(jl.mix({"a": numbered(10)}, {"a": 1}), 2, sampler=backwards),
    ):
        with pytest.raises(ValueError, match="sampler of your own"):
            refused()


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0, 10], "index 10"), ([-1, 0], "index -1"), ([0], "2 integers"), ([0.0, 1.0], "2 integers")],
)
def test_a_users_sampler_is_checked(indices, message):
    with pytest.raises((IndexError, ValueError), match=message):
        jl.DataLoader(numbered(10), 2, sampler=lambda *_: indices).batch(0)


def noisy(row, rng):
    return row.replace(labels=rng.integers(0, 10**6, row.labels.shape, np.int32))


def test_a_transform_is_random_by_place_in_the_stream_alone():
    def labels(batch_size, steps, **options):
        loader = jl.DataLoader(numbered(8), batch_size, transform=noisy, **options)
        return np.concatenate([np.asarray(batch.labels) for batch in itertools.islice(loader, steps)])

    expected = labels(4, 4)
    assert len(np.unique(expected, axis=0)) == 16
    assert (labels(8, 2, workers=3, sharding=layouts()["sequence"]) == expected).all()
    assert (labels(4, 4, seed=1) != expected).any()
    assert (
        jl.DataLoader(numbered(8), 8, transform=noisy).epoch(1).host_batch(0).labels == expected[8:]
    ).all()


def test_a_transform_cannot_unmask_filler_rows():
    assert jl.DataLoader(numbered(3), 4, epochs=1, transform=noisy).batch(0).row_mask.tolist() == [
        True
    ] * 3 + [False]


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda row, rng: {"ids": row.inputs, "targets": row.inputs}},
        {"transform": lambda row, rng: (row.inputs, np.ones(4, bool))},
        {"collate": lambda rows: jl.Batch(*[np.stack([row.inputs for row in rows])] * 2)},
    ],
)
def test_filler_rows_that_would_be_learned_are_told(options):
    with pytest.warns(UserWarning, match="Step 1 is filled up with 3 masked rows.*drop_last=True"):
        jl.DataLoader(numbered(5), 4, epochs=1, **options).host_batch(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "keep",
    [
        lambda row: row.labels,
        lambda row: row.loss_mask,
        lambda row: row.loss_mask.astype(np.float32),
        lambda row: row.row_mask,
        lambda row: row.columns["index"],
    ],
)
def test_a_transform_that_keeps_a_mark_of_filler_rows_is_left_in_peace(keep):
    loader = jl.DataLoader(
        numbered(5),
        4,
        epochs=1,
        columns=["index"],
        transform=lambda row, rng: {"x": row.inputs, "y": keep(row)},
    )
    assert loader.host_batch(1)["x"].tolist() == [[4, 5, 6, 7]] + [[0] * 4] * 3


def test_epochs_count_the_rows_that_a_users_sampler_draws():
    loader = jl.DataLoader(numbered(8), 4, epochs=1, sampler=lambda n, size, seed, step: [step] * size)
    assert [firsts(batch) for batch in loader] == [[0] * 4, [1] * 4]


def test_what_cannot_be_pickled_says_what_can():
    loader = jl.DataLoader(numbered(16), 8, sharding=layouts()["mesh"])
    with pytest.raises(TypeError, match=r"Pickle loader.to_grain\(\)"):
        pickle.dumps(loader)
    assert_same(pickle.loads(pickle.dumps(loader.to_grain()))[1], copy.copy(loader).batch(1))
    assert_same(
        pickle.loads(pickle.dumps(dataclasses.replace(loader, sharding=None))).batch(1), loader.batch(1)
    )
    with pytest.raises(TypeError, match="get_state"):
        pickle.dumps(iter(loader))


def test_a_transform_that_forgets_to_return_is_named():
    with pytest.raises(TypeError, match="transform returned None"):
        jl.DataLoader(numbered(3), 2, transform=lambda row, rng: None).batch(0)


def test_a_subclass_that_indexes_in_its_own_way_is_obeyed():
    class Doubled(jl.TokenDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index).inputs

    assert jl.DataLoader(Doubled(range(9), 2), 2).batch(0).tolist() == [[0, 2], [2, 4]]


def test_a_batched_read_is_used_where_one_is_offered():
    class Batched(list):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert jl.DataLoader(Batched(range(9)), 3).batch(1).tolist() == [-3, -4, -5]


def test_to_grain_does_not_let_grain_drop_a_step():
    with pytest.raises(TypeError, match="Grain would drop"):
        jl.DataLoader(range(4), 2, collate=lambda samples: None).to_grain()[0]


@pytest.mark.slow
def test_to_grain_runs_in_grains_worker_processes_without_copying_the_corpus(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1_000_000, dtype=np.int32))
    data = jl.TokenDataset(jl.load_tokens(tmp_path / "a.npy"), 8, 20_000)
    loader = jl.DataLoader(data, 8, shuffle=True, epochs=1, sharding=layouts()["mesh"])
    assert len(pickle.dumps(loader.to_grain())) < 20_000
    flags.FLAGS.mark_as_parsed()  # Grain 0.2.18 starts workers only in a program that has parsed absl's flags.
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    batches = list(
        loader.to_grain().to_iter_dataset(options).mp_prefetch(grain.MultiprocessingOptions(num_workers=2))
    )
    assert_same(batches, [loader.host_batch(step) for step in range(7)])


def test_explain_leads_to_the_tokens_and_find_leads_back(tmp_path):
    parts = {str(tmp_path / "1.ds"): TOKENS[:30], str(tmp_path / "2.ds"): TOKENS[30:70]}
    for (path, ids), ends in zip(parts.items(), ([10, 30], [25, 40]), strict=True):
        write_documents(tmp_path / path, ids, ends)
    loader = jl.DataLoader(jl.TokenDataset(jl.load_tokens(tmp_path / "*.ds"), 6), 16, shuffle=True)
    for step in range(4, 8):
        batch = loader.host_batch(step)
        for row, origin in enumerate(loader.explain(step)):
            window = np.concatenate([parts[span.file][span.start : span.stop] for span in origin.spans])
            assert window.tolist() == [*batch.inputs[row], batch.labels[row, -1]]
            documents = np.searchsorted([10, 30, 55, 70], origin.index + np.arange(7), side="right")
            assert [span.document for span in origin.spans] == sorted(set(documents))
            assert (origin.source, origin.epoch) == ("main", 1) and loader.find(origin.index, 1) == (
                step,
                row,
            )
    table = str(loader.explain(0)).splitlines()
    assert table[0].split() == ["row", "source", "index", "epoch", "spans"] and ".ds[" in table[1]


def test_explain_prints_names_as_text():
    assert "\x1b" not in str(jl.DataLoader(jl.mix({"\x1b[2J": [1]}, {"\x1b[2J": 1}), 1).explain(0))


def test_find_refuses_what_is_never_drawn():
    loader = jl.DataLoader(numbered(10), 4, epochs=1, drop_last=True)
    assert loader.find(7) == (1, 3) and loader.epoch(5).find(2, 5) == (0, 2)
    for refused in (lambda: loader.find(8), lambda: loader.find(0, 1), lambda: loader.epoch(5).find(2)):
        with pytest.raises(ValueError, match="never draws"):
            refused()
    with pytest.raises(ValueError, match="many times or never"):
        jl.DataLoader(numbered(10), 4, sampler=jl.random_indices).find(0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"data": jl.TokenDataset(range(8), 8)},
            jl.DataError,
            "holds 8 tokens, and a row with context_len 8 needs 9",
        ),
        ({"data": []}, jl.DataError, "is empty"),
        ({"data": iter([1])}, TypeError, "len"),
        ({"data": "tokens.bin"}, TypeError, "load_tokens"),
        ({"data": jl.split(np.arange(9), 0.5)[0]}, TypeError, "TokenDataset"),
        ({"data": {"train": [1], "test": [2]}}, TypeError, "one of its datasets"),
        ({"data": grain.MapDataset.range(3).repeat()}, ValueError, "repeats forever"),
        ({"batch_size": 0}, ValueError, "batch_size must be"),
        ({"batch_size": {0: 4}}, TypeError, r"pass stages\("),
        ({"batch_size": jl.stages({0: 4, 9: 0})}, ValueError, "batch_size must be"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"epochs": 0}, ValueError, "epochs must be"),
        ({"shuffle": "false"}, TypeError, "True or False"),
        ({"shuffle": True, "sampler": jl.random_indices}, ValueError, "one of them"),
        ({"workers": -1}, ValueError, "workers must be"),
        ({"prefetch": -1}, ValueError, "prefetch must be"),
        ({"collate": "stack"}, TypeError, "collate must be a function"),
        ({"batch_size": 16, "epochs": 1, "drop_last": True}, ValueError, "10 rows, and batch_size is 16"),
    ],
)
def test_bad_arguments_fail_when_the_loader_is_built(options, error, message):
    with pytest.raises(error, match=message):
        jl.DataLoader(**{"data": numbered(10), "batch_size": 2} | options)


def test_a_batched_read_never_bypasses_the_datasets_own_indexing():
    class Base(list):
        def __getitems__(self, indices):
            return [list.__getitem__(self, index) for index in indices]

    class Subclass(Base):
        def __getitem__(self, index):
            return index + 90

    class Wrapper:
        __len__, __getitem__ = lambda self: 9, Subclass.__getitem__

        def __getattr__(self, name):
            return getattr(Base(range(9)), name)

    for data in (Subclass(range(9)), Wrapper()):
        assert jl.DataLoader(data, 2).batch(0).tolist() == [90, 91]


def test_a_changed_copy_of_an_epoch_is_still_that_epoch():
    epoch = jl.DataLoader(numbered(50), 5, shuffle=True).epoch(3)
    assert_same(dataclasses.replace(epoch, prefetch=0).batch(1), epoch.batch(1))


def test_the_settings_of_a_dataset_cannot_change_under_its_loader():
    for data, name in [
        (numbered(9), "stride"),
        (jl.ExampleDataset([{"input_ids": [1, 2]}], 4), "context_len"),
    ]:
        with pytest.raises(AttributeError, match=f"{name}.*new"):
            setattr(data, name, 2)


def test_a_traced_step_or_one_past_the_stream_is_explained():
    loader = jl.DataLoader(numbered(9), 8)
    with pytest.raises(TypeError, match="on_device"):
        jax.jit(loader.batch)(0)
    with pytest.raises(IndexError, match="past the end"):
        loader.to_grain()[2**62]

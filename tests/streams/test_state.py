"""Saving and restoring an iterator over a stream, and what each costs in chunks."""

import json
import pickle

import pytest

import jaxloader as jl
from tests.streams.support import Recording, numbered, numbers, one_row_each, tens, write, write_files


def loader_of(inputs, build=one_row_each, buffer=2**13, **options):
    return jl.DataLoader(
        jl.stream(inputs, build, buffer=buffer), 8, **{"shuffle": True, "prefetch": 0} | options
    )


def state_at(loader, step):
    batches = iter(loader)
    batches.seek(step)
    return json.loads(json.dumps(batches.get_state()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("records"), each=100)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".jsonl.gz", ".csv"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_restored_run_draws_the_same_batches(tmp_path, suffix, shuffle):
    folder = write_files(tmp_path, suffix, each=60, row_group_size=40)
    original = loader_of(folder, shuffle=shuffle)
    expected = [numbers([original.host_batch(step)]) for step in range(40)]
    for step in (0, 1, 9, 22, 23, 31):
        resumed = iter(loader := loader_of(folder, shuffle=shuffle))
        resumed.set_state(state_at(original, step))
        assert resumed.step == step
        assert [numbers([loader.host_batch(s)]) for s in range(step, step + 9)] == expected[step : step + 9]


def test_the_state_does_not_depend_on_what_was_prepared_ahead(folder):
    batches = iter(loader_of(folder, prefetch=30, workers=2))
    for _ in range(5):
        next(batches)
    far_ahead = loader_of(folder)
    far_ahead.host_batch(60)
    assert batches.get_state() == state_at(far_ahead, 5) == state_at(loader_of(folder), 5)
    counts = [chunk[0] for chunk in batches.get_state()["sources"]["main"]["stream"]["chunks"]]
    assert sum(counts[:-1]) < 40 <= sum(counts)


def test_restoring_builds_one_chunk_and_so_does_any_earlier_step():
    def loader(build):
        return jl.DataLoader(jl.stream(tens, build), 5, prefetch=0)

    state, build = state_at(loader(one_row_each), 2_001), Recording()
    resumed = iter(fresh := loader(build))
    resumed.set_state(state)
    assert numbers([next(resumed)]) == list(range(10_005, 10_010))
    assert numbers([fresh.host_batch(600)]) == list(range(3_000, 3_005))
    assert resumed.get_state()["step"] == 2_002
    assert [chunk[0] for chunk in build.chunks] == [0, 10_000, 3_000]
    fresh.host_batch(2_006)
    assert [chunk[0] for chunk in build.chunks[3:]] == [10_010, 10_020, 10_030]


def test_a_state_saved_after_restoring_is_that_of_the_unbroken_run(folder):
    original, resumed = loader_of(folder), iter(loader_of(folder))
    resumed.set_state(state_at(original, 30))
    for step in (30, 45, 7):
        resumed.seek(step)
        assert resumed.get_state() == state_at(original, step)


def shifted(records):
    return one_row_each([{"n": record["n"] + 1} for record in records])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"buffer": 2**14}, "buffer=8192"),
        ({"seed": 1}, "seed=0"),
        ({"shuffle": False}, "shuffle"),
        ({"build": shifted}, r"chunk \d+.*build"),
        ({"build": lambda records: one_row_each(records[1:])}, r"chunk \d+.*build"),
    ],
)
def test_another_run_is_refused_and_leaves_the_loader_as_it_was(folder, change, message):
    batches = iter(loader := loader_of(folder, **change))
    with pytest.raises(jl.StateError, match=message):
        batches.set_state(state_at(loader_of(folder), 20))
    assert batches.step == 0
    assert numbers([loader.host_batch(20)]) == numbers([loader_of(folder, **change).host_batch(20)])


def test_files_of_other_sizes_are_refused_and_moved_files_are_not(tmp_path, folder):
    state, copy = state_at(loader_of(folder), 20), write_files(tmp_path, each=100)
    iter(loader_of(copy)).set_state(state)
    write(copy / "part2.jsonl", numbered(200, 301))
    with pytest.raises(jl.StateError, match="file sizes"):
        iter(loader_of(copy)).set_state(state)


def test_a_stream_and_a_dataset_refuse_each_others_states(folder):
    streamed, plain = loader_of(folder), jl.DataLoader(one_row_each(numbered(0, 99)), 8, shuffle=True)
    for loader, other in ((streamed, plain), (plain, streamed)):
        with pytest.raises(jl.StateError, match="stream"):
            iter(loader).set_state(state_at(other, 3))


@pytest.mark.parametrize(
    "damage",
    [
        lambda stream: stream.pop("chunks"),
        lambda stream: stream["chunks"].clear(),
        lambda stream: stream["chunks"].pop(),
        lambda stream: stream["chunks"][-1].append(3),
        lambda stream: stream["chunks"][-1].__setitem__(2, 10**15),
        lambda stream: stream["chunks"][3].__setitem__(0, -1),
        lambda stream: stream["chunks"][3].__setitem__(1, 5),
        lambda stream: stream["chunks"].__setitem__(3, []),
    ],
)
def test_a_damaged_state_is_refused(folder, damage):
    state = state_at(loader_of(folder), 20)
    damage(state["sources"]["main"]["stream"])
    with pytest.raises(jl.StateError, match="damaged"):
        iter(loader_of(folder)).set_state(state)


def test_a_finished_run_stays_finished_or_goes_on_with_more_epochs(folder):
    batches = iter(loader_of(folder, epochs=1, drop_last=True))
    assert len(list(batches)) == 300 // 8
    state = batches.get_state()
    for epochs, steps in ((1, 0), (2, 600 // 8 - 300 // 8)):
        resumed = iter(loader_of(folder, epochs=epochs, drop_last=True))
        resumed.set_state(state)
        assert len(list(resumed)) == steps


def test_other_epochs_are_refused_where_they_would_change_past_steps(folder):
    list(batches := iter(loader_of(folder, epochs=1)))
    resumed = iter(loader_of(folder, epochs=1))
    resumed.set_state(batches.get_state())
    assert list(resumed) == []
    with pytest.raises(jl.StateError, match="partial batch"):
        iter(loader_of(folder, epochs=2)).set_state(batches.get_state())
    with pytest.raises(jl.StateError, match="epochs"):
        iter(loader_of(folder, epochs=1)).set_state(state_at(loader_of(folder), 50))


def test_a_stream_can_join_a_run_or_take_over_from_another(folder):
    old, new = jl.stream(folder, one_row_each, buffer=2**13), jl.stream(tens, one_row_each)
    state = state_at(jl.DataLoader(old, 8, shuffle=True), 10)
    both = jl.mix({"main": old, "new": new}, jl.stages({0: {"main": 1}, 10: {"new": 1}}))
    batches = iter(jl.DataLoader(both, 10 - 2, shuffle=True))
    batches.set_state(state)
    assert set(numbers([next(batches)])) < set(range(10))
    iter(jl.DataLoader(both, 8, shuffle=True)).set_state(batches.get_state())


def test_a_run_that_ended_on_a_partial_batch_goes_on_with_new_data_and_builds_little_of_the_old(folder):
    list(finished := iter(loader_of(folder, epochs=1)))
    state, build = finished.get_state(), Recording()

    def continued():
        sources = {"main": jl.stream(folder, build, buffer=2**13), "new": jl.stream(tens, one_row_each)}
        weights = jl.stages({0: {"main": 1}, state["step"]: {"new": 1}})
        return iter(jl.DataLoader(jl.mix(sources, weights), 8, shuffle=True, prefetch=0))

    (batches := continued()).set_state(state)
    assert sorted(numbers(next(batches) for _ in range(5))) == list(range(40))
    assert len(build.chunks) <= 3 < len(state["sources"]["main"]["stream"]["chunks"])
    (again := continued()).set_state(batches.get_state())
    assert numbers([next(again)]) == numbers([next(batches)])


def test_loaders_over_one_stream_count_for_themselves(folder):
    data = jl.stream(folder, one_row_each, buffer=2**13)
    first, second = (iter(jl.DataLoader(data, 8, shuffle=True, seed=seed)) for seed in (0, 1))
    rows = [numbers([next(first), next(second)]) for _ in range(5)]
    for seed in (0, 1):
        alone = numbers(map(loader_of(folder, seed=seed).host_batch, range(5)))
        assert [n for step in rows for n in step[8 * seed : 8 * seed + 8]] == alone


def test_a_stream_and_its_loader_pickle(folder):
    loader = loader_of(folder)
    expected = numbers([loader.host_batch(12)])
    assert numbers([pickle.loads(pickle.dumps(loader)).host_batch(12)]) == expected
    data = pickle.loads(pickle.dumps(loader.data))
    assert numbers([jl.DataLoader(data, 8, shuffle=True).host_batch(12)]) == expected

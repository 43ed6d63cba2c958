import json

import jax
import numpy as np
import pytest

import jaxloader as jl
from tests.loading import host
from tests.processes import finish, launched

pytestmark = [pytest.mark.xdist_group("hosts"), pytest.mark.slow]

# Of each batch's 8 rows, how many a process must read. Four devices are dealt out to the processes in order.
ROWS_READ = {
    "data": {1: 8, 2: 4, 4: 2},
    "tensor": {1: 8, 2: 4, 4: 4},
    "tensor across hosts": {1: 8, 2: 8, 4: 4},
    "sequence": {1: 8, 2: 4, 4: 4},
    "replicated": {1: 8, 2: 8, 4: 8},
    "shuffled devices": {1: 8, 2: 4, 4: 2},
}


@pytest.fixture(scope="module", params=[1, 2, 4])
def results(request, tmp_path_factory):
    count, folder = request.param, tmp_path_factory.mktemp("hosts")

    def arguments(address, number):
        return host.__file__, address, count, number, folder / f"{number}.json"

    with launched(count, arguments, folder) as processes:
        finish(processes)
    return [json.loads((folder / f"{number}.json").read_text()) for number in range(count)]


def assert_shards_make(expected, shards):
    covered = np.zeros(expected.shape, bool)
    for bounds, values in shards:
        index = tuple(slice(*bound) for bound in bounds)
        assert values == expected[index].tolist()
        covered[index] = True
    assert covered.all()


@pytest.mark.parametrize("layout", host.LAYOUTS)
def test_global_batches_are_those_of_one_plain_process(results, layout):
    for kind, loader in host.loaders():
        runs = [result[f"{layout}/{kind}"]["steps"] for result in results]
        assert [len(steps) for steps in runs] == [host.STEPS] * len(results)
        for step in range(host.STEPS):
            for leaf, expected in enumerate(jax.tree.leaves(loader.host_batch(step))):
                assert_shards_make(expected, (shard for steps in runs for shard in steps[step][leaf]))


def test_global_stacks_are_those_of_one_plain_process(results):
    for kind, loader in host.loaders():
        stacks = [jax.tree.leaves(stack) for stack in jax.device_get(list(loader.stacked(2)))]
        runs = [result[f"stacks/{kind}"] for result in results]
        assert [len(run) for run in runs] == [len(stacks)] * len(results)
        for number, leaves in enumerate(stacks):
            for leaf, expected in enumerate(leaves):
                assert_shards_make(expected, (shard for run in runs for shard in run[number][leaf]))


def test_a_process_that_holds_none_of_the_devices_gets_arrays_without_shards(results):
    for kind, loader in host.loaders():
        for leaf, expected in enumerate(jax.tree.leaves(jax.device_get(loader.batch(0)))):
            shapes, dtypes, shards = zip(
                *(result[f"two devices/{kind}"][leaf] for result in results), strict=True
            )
            assert set(map(tuple, shapes)) == {expected.shape} and set(dtypes) == {str(expected.dtype)}
            assert_shards_make(expected, (shard for own in shards for shard in own))
            assert len(results) == 1 or shards[-1] == []


@pytest.mark.parametrize("layout", host.LAYOUTS)
def test_a_process_reads_only_the_rows_that_its_devices_hold(results, layout):
    order = jl.shuffled_indices(100, 100, 0, 0).tolist()
    for result in results:
        for kind in ("rows", "samples"):
            run = result[f"{layout}/{kind}"]
            held = [{row for bounds, _ in leaves[0] for row in range(*bounds[0])} for leaves in run["steps"]]
            assert len(held[0]) == ROWS_READ[layout][len(results)]
            places = [8 * step + row for step, rows in enumerate(held) for row in rows]
            assert sorted(run["read"]) == sorted(order[place] for place in places if place < 100)
        assert sorted(result[f"{layout}/collator"]["read"]) == list(range(100))


def test_processes_that_draw_different_numbers_of_batches_do_not_hang(results):
    expected = jl.DataLoader(jl.TokenDataset(host.TOKENS, 8), 8, shuffle=True).host_batch(7).inputs.sum()
    assert [result["totals"] for result in results] == [[expected, expected]] * len(results)

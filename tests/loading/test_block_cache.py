from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.datasets.base import source_of
from jaxloader.loading.block_cache import BlockCache
from jaxloader.sampling.samplers import order_of
from tests.batches import assert_same, firsts, numbered

pytestmark = pytest.mark.filterwarnings("ignore:.*near copies")
SAMPLER = jl.block_shuffle(4, 3)
PACKED = jl.pack(jl.ExampleDataset([{"input_ids": list(range(n, n + 2 + n % 3))} for n in range(70)], 4))


@pytest.mark.parametrize(
    "data",
    [numbered(53), numbered(3), PACKED, jl.mix({"a": numbered(53), "b": PACKED}, {"a": 2, "b": 1})],
    ids=["windows", "under a block", "packed", "a mixture"],
)
def test_an_iterator_gives_the_batches_that_are_read_one_by_one(data):
    loader = jl.DataLoader(data, 5, sampler=SAMPLER, seed=3, workers=3, prefetch=8, columns=("index",))
    with iter(loader) as batches:
        for step in [*range(30), 10**9, 7]:
            batches.seek(step)
            assert_same(next(batches), loader.host_batch(step))


class Watched:
    """A source that notes the rows that it is asked for, and fails as often as it is told to."""

    def __init__(self, rows, failures=0):
        self.source, self.asked, self.failures = source_of(numbered(rows)), [], iter(range(failures))

    def __len__(self):
        return len(self.source)

    def rows(self, indices, columns=()):
        if len(indices) and next(self.failures, None) is not None:
            raise OSError("the bucket is away")
        self.asked += indices.tolist()
        return self.source.rows(indices, columns)


def read(blocks, n, ranks):
    indices = SAMPLER(n, 1, 0, np.array(ranks))[:, 0]
    assert blocks.rows(indices, np.array(ranks))["ids"][:, 0].tolist() == indices.tolist()


@pytest.mark.parametrize("failures", [0, 3])
def test_threads_fetch_each_block_once_and_a_failure_costs_only_its_own_read(failures):
    source = Watched(101, failures)
    blocks = BlockCache(source, (), order_of(SAMPLER), seed=0)
    with ThreadPoolExecutor(4) as pool:
        reads = [pool.submit(read, blocks, 101, [at, at + 1]) for at in range(0, 202, 2)]
    errors = [type(done.exception()) for done in reads if done.exception()]
    assert errors == [OSError] * failures and sorted(source.asked) == sorted([*range(101)] * 2)


def test_a_host_fetches_only_the_blocks_of_its_own_rows():
    source = Watched(120)
    blocks = BlockCache(source, (), order_of(SAMPLER), seed=0)
    for step in range(40):
        read(blocks, 120, [3 * step + 1])
    assert sorted(source.asked) == sorted(SAMPLER(120, 3, 0, np.arange(40))[:, 1])


def test_a_bad_row_does_not_fail_the_steps_of_its_neighbours():
    tokens = np.where(np.arange(49) == 21, -1, np.arange(49))
    batches = iter(jl.DataLoader(jl.TokenDataset(tokens, 2, 2), 1, sampler=SAMPLER, epochs=1))
    good = []
    for _ in range(24):
        try:
            good += firsts(next(batches))
        except jl.DataError as error:
            assert "index 10" in error.__notes__[0]
    assert sorted(good) == [start for start in range(0, 48, 2) if start != 20]


def test_overlapping_windows_are_warned_of():
    with pytest.warns(UserWarning, match="near copies.*stride=4") as caught:
        jl.DataLoader(jl.mix({"a": numbered(9)}, {"a": 1}), 2, sampler=SAMPLER)
    assert caught[0].filename == __file__

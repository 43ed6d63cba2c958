"""Released orders. A failure here means that users' runs would change: mend the code, never these numbers."""

import pytest

import jaxloader as jl
from tests.batches import firsts, numbered

SAMPLED = [
    (jl.shuffled_indices, (2, 8, 0, 0), [0, 1, 0, 1, 1, 0, 1, 0]),
    (jl.shuffled_indices, (7, 7, 1, 3), [6, 3, 4, 5, 0, 2, 1]),
    (jl.shuffled_indices, (64, 6, 4294967295, 1), [38, 25, 56, 20, 34, 29]),
    (jl.shuffled_indices, (1000, 6, 42, 166), [27, 288, 484, 836, 556, 706]),
    (jl.shuffled_indices, (2147483647, 4, 5, 2147483647), [1412590027, 1840901105, 441982875, 2086725121]),
    (jl.shuffled_indices, (1000000000000, 3, 0, 1000000000), [76969222832, 368894545710, 655685420302]),
    (
        jl.shuffled_indices,
        (4611686018427387904, 2, 123456789, 2305843009213693951),
        [2283587092075430868, 3322546728322826832],
    ),
    (jl.random_indices, (2, 8, 0, 0), [0, 1, 1, 0, 0, 0, 0, 1]),
    (jl.random_indices, (7, 7, 1, 3), [5, 2, 4, 6, 5, 3, 1]),
    (jl.random_indices, (64, 6, 4294967295, 1), [2, 40, 41, 40, 42, 36]),
    (jl.random_indices, (1000, 6, 42, 166), [902, 890, 734, 883, 597, 462]),
    (jl.random_indices, (2147483647, 4, 5, 2147483647), [1557116861, 1035519858, 1118738336, 1224019560]),
    (jl.random_indices, (1000000000000, 3, 0, 1000000000), [185316390104, 968329475554, 647487687943]),
    (
        jl.random_indices,
        (4611686018427387904, 2, 123456789, 2305843009213693951),
        [3746771237461334357, 2821480899227089045],
    ),
]


@pytest.mark.parametrize(("sampler", "arguments", "indices"), SAMPLED)
def test_samplers_keep_their_order(sampler, arguments, indices):
    assert sampler(*arguments).tolist() == indices


def test_staged_mixtures_keep_their_order():
    sources = {"main": numbered(9), "code": numbered(5, first=100), "wéb": numbered(7, first=200)}
    weights = jl.stages({0: {"main": 0.6, "code": 0.4}, 2: {"main": 1, "code": 2, "wéb": 3.5}})
    loader = jl.DataLoader(jl.mix(sources, weights), jl.stages({0: 4, 3: 6}), shuffle=True, seed=5)
    assert [firsts(loader.host_batch(step)) for step in (0, 1, 2, 3, 10**12)] == [
        [0, 103, 2, 104],
        [4, 3, 100, 5],
        [205, 102, 203, 1],
        [101, 201, 206, 200, 103, 6],
        [206, 201, 202, 100, 3, 203],
    ]


def test_transforms_keep_their_random_bits():
    loader = jl.DataLoader(
        [0, 0, 0], 3, seed=9, transform=lambda _, rng: int(rng.bit_generator.random_raw()) >> 40
    )
    assert loader.host_batch(2**33).tolist() == [14894852, 13957759, 15291611]


def test_seeded_splits_keep_their_parts():
    assert jl.split(list(range(10)), 0.7, seed=3) == ([8, 4, 0, 6, 7, 2, 5], [9, 3, 1])


@pytest.mark.parametrize(
    ("sizes", "arguments", "indices"),
    [
        ((3, 2), (11, 11, 0, 0), [8, 5, 9, 6, 7, 4, 3, 0, 1, 10, 2]),
        ((64, 1024), (1000000000, 4, 7, 12345), [417245622, 268195586, 487316822, 571844625]),
        ((64, 1024), (100003, 4, 4294967295, 25000), [98891, 12087, 40067, 13895]),
        ((5, 7), (4611686018427387904, 2, 1, 2305843009213693951), [946177962715533856, 946177962715533855]),
    ],
)
def test_the_block_shuffle_keeps_its_order(sizes, arguments, indices):
    assert jl.block_shuffle(*sizes)(*arguments).tolist() == indices


def test_splits_by_value_follow_the_specification(spec):
    values = [*range(-3, 9), 2.0, 0.5, True, "é", "2", *"abcdefgh", [{"role": "user", "content": "Hi"}]]
    first, _ = jl.split([{"v": value} for value in values], 0.5, seed=7, by="v")
    assert [record["v"] for record in first] == [
        value for value in values if spec.in_first_part(value, 0.5, 7)
    ]


def test_mixtures_with_carry_keep_their_order():
    sources = {"main": numbered(9), "code": numbered(5, first=100), "wéb": numbered(7, first=200)}
    weights = jl.stages({step: {"main": 5 + step, "code": 1, "wéb": step % 3 * 0.5} for step in range(40)})
    loader = jl.DataLoader(jl.mix(sources, weights, carry=True), 3, shuffle=True, seed=5)
    assert [firsts(loader.host_batch(step)) for step in (0, 1, 2, 3, 4, 5, 17, 39, 40, 10**12)] == [
        [0, 2, 4],
        [103, 3, 5],
        [1, 6, 205],
        [8, 7, 4],
        [104, 3, 5],
        [1, 2, 0],
        [7, 0, 3],
        [3, 4, 6],
        [0, 7, 5],
        [8, 6, 1],
    ]
    assert [used.rows for used in loader.usage(40).values()] == [6, 111, 3]

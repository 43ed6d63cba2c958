"""The shuffle passes as a true one. Inputs are fixed, so a test that passes once always does."""

import math

import numpy as np
import pytest
from scipy import stats

import jaxloader as jl
from jaxloader.sampling.keys import Use, make_key
from jaxloader.sampling.permutation import permute

ALPHA = 1e-4


def assert_uniform(values, cells):
    """Neither too uneven nor too even."""
    assert ALPHA < stats.chisquare(np.bincount(np.ravel(values), minlength=cells)).pvalue < 1 - ALPHA


def heads(n, length, count, across):
    """The first `length` indices of `count` shuffles, from consecutive epochs or seeds."""
    if across == "epochs":
        return jl.shuffled_indices(n, 1, 0, np.arange(count)[:, None] * n + np.arange(length))[..., 0]
    seeds, zero = np.repeat(np.arange(count, dtype=np.uint32), length), np.zeros(1, np.uint32)
    rows = permute(np.tile(np.arange(length), count), n, make_key(Use.SHUFFLE, seeds, zero, zero)).reshape(
        count, length
    )
    assert rows[5].tolist() == jl.shuffled_indices(n, length, 5, 0).tolist()
    return rows


across = pytest.mark.parametrize("across", ["epochs", "seeds"])


@across
@pytest.mark.parametrize("n", [2, 3, 4, 5, 6])
def test_every_order_of_a_tiny_dataset_is_as_likely(n, across):
    _, orders = np.unique(heads(n, n, 20_000, across), axis=0, return_inverse=True)
    assert_uniform(orders, math.factorial(n))


@across
@pytest.mark.parametrize("n", [8, 17, 64, 65, 128])
def test_each_index_is_as_likely_at_each_position(n, across):
    orders = heads(n, n, 4000, across)
    counts = np.bincount((np.arange(n) * n + orders).ravel(), minlength=n * n)
    statistic = stats.chisquare(counts).statistic * (n - 1) / n  # Rows and columns have fixed sums.
    assert ALPHA < stats.chi2.sf(statistic, (n - 1) ** 2) < 1 - ALPHA


@across
@pytest.mark.parametrize("n", [16, 64, 100])
def test_neighbours_and_cells_of_one_grid_column_are_independent(n, across):
    orders = heads(n, 9, 150_000, across)
    for other in (1, 8):
        assert_uniform(orders[:, 0] * (n - 1) + (orders[:, other] - orders[:, 0]) % n - 1, n * (n - 1))


@pytest.mark.parametrize("n", [64, 256, 81])
def test_odd_and_even_permutations_are_as_likely(n):
    orders = heads(n, n, 600, "epochs")
    inversions = np.triu(orders[:, :, None] > orders[:, None, :]).sum(axis=(1, 2))
    assert stats.binomtest(int((inversions % 2).sum()), 600).pvalue > ALPHA


@pytest.mark.parametrize("sampler", [jl.shuffled_indices, jl.random_indices])
@pytest.mark.parametrize("n", [2**24, 10**9 + 7, 3 * 2**60, 2**62])
def test_low_and_high_bits_show_no_pattern(sampler, n):
    count = 100_000
    indices = sampler(n, count, 1, 0)
    low, high = indices % 16, indices // -(-n // 16)
    assert_uniform(low * 16 + np.arange(count) % 16, 256)
    assert_uniform(low[::2] * 16 + low[1::2], 256)
    assert_uniform(high[::2] * 16 + high[1::2], 256)
    assert_uniform(low * 16 + high, 256)


def test_neighbouring_seeds_and_epochs_are_unrelated():
    n = 50_000
    base = jl.shuffled_indices(n, n, 0, 0)
    others = [jl.shuffled_indices(n, n, seed, epoch) for seed, epoch in [(1, 0), (0, 1), (1, 1), (2**31, 0)]]
    for first, second in [*((base, other) for other in others), others[:2]]:
        assert stats.pearsonr(first, second).pvalue > ALPHA
        assert (first == second).sum() < 9  # About 1 is due.


@pytest.mark.parametrize("n", [2, 3, 7, 64, 100])
def test_random_indices_are_uniform_and_independent(n):
    pairs = jl.random_indices(n, 2, 11, np.arange(60_000))
    assert_uniform(pairs[:, 0] * n + pairs[:, 1], n * n)

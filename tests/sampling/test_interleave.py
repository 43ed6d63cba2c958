import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxloader.sampling import interleave

rng = np.random.default_rng(0)
WEIGHTS = {
    "two": {"web": 0.7, "code": 0.3},
    "one in a million": {"a": 1, "b": 1e-6, "c": 0.5},
    "100 equal": {f"s{i}": 1 for i in range(100)},
    "100 over six decades": {f"s{i}": float(10 ** -rng.uniform(0, 6)) for i in range(100)},
}


def shares_of(weights):
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    return {name: weight / sum(exact.values()) for name, weight in exact.items()}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_shares_hold_at_every_point(weights):
    shares, length = shares_of(weights), 3_000_000
    bound, positions = math.ceil(math.log2(len(weights))) + 1, np.arange(length)
    drawn = {
        name: rest for name, *rest in interleave.assign(interleave.build_tree(shares), positions, positions)
    }
    assert sum(len(slots) for _, slots in drawn.values()) == length
    for name, share in shares.items():
        ranks, slots = drawn.get(name, (positions[:0], positions[:0]))
        assert (ranks == np.arange(len(ranks))).all()
        # The gap is widest just before and just after a source's row, and at the end.
        gaps = [
            ranks - slots * float(share),
            ranks + 1 - (slots + 1) * float(share),
            [len(ranks) - length * float(share)],
        ]
        assert np.abs(np.concatenate(gaps)).max() <= bound


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("length", [10**9 + 7, 10**15 + 1, 2**63 - 1])
def test_shares_hold_far_into_a_run(weights, length):
    shares = shares_of(weights)
    for name, count in interleave.count(interleave.build_tree(shares), length).items():
        assert abs(count - shares[name] * length) <= math.ceil(math.log2(len(weights))) + 1


@given(
    st.dictionaries(st.text(max_size=3), st.floats(1e-9, 1e3), min_size=1, max_size=12),
    st.integers(0, 2**63 - 40),
)
def test_sources_follow_the_specification(spec, weights, start):
    tree, found = interleave.build_tree(shares_of(weights)), {}
    for name, ranks, slots in interleave.assign(tree, start + np.arange(30), np.arange(30)):
        found |= {slot: (name, rank) for slot, rank in zip(slots.tolist(), ranks.tolist(), strict=True)}
    expected = [spec.source_at(weights, start + slot) for slot in range(30)]
    assert found == dict(enumerate(expected))
    gained = Counter(interleave.count(tree, start + 30)) - Counter(interleave.count(tree, start))
    assert gained == Counter(name for name, _ in expected)

"""Mixtures whose weights change often."""

import json
import warnings
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from tests.batches import firsts, numbered

SOURCES = {name: numbered(9, first=100 * number) for number, name in enumerate("abcde")}


def wavering(share, steps):
    """Weights that differ at every step, and give `b` about this share."""
    return jl.stages(
        {step: {"a": 1 - share, "b": share * (1 + step % 2 * 1e-6)} for step in range(steps + 1)}
    )


@pytest.mark.parametrize(("share", "due", "without"), [(0.001, 128, 0), (0.01, 1280, 1500)])
def test_a_small_source_gets_its_rows_with_carry_and_a_warning_without(share, due, without):
    loader = jl.DataLoader(jl.mix(SOURCES, wavering(share, 500), carry=True), 256)
    assert loader.usage(500)["b"].rows == due
    with pytest.warns(UserWarning, match=f"'b' gets {without:,} rows instead of {due:,}.*carry=True"):
        loader = jl.DataLoader(jl.mix(SOURCES, wavering(share, 500)), 256)
    assert loader.usage(500)["b"].rows == without


@pytest.mark.parametrize(("share", "steps"), [(0.001, 30), (0.3, 500)], ids=["few rows", "a small part"])
def test_a_small_drift_gives_no_warning(share, steps):
    with warnings.catch_warnings(action="error"):
        jl.DataLoader(jl.mix(SOURCES, wavering(share, steps)), 256)


@pytest.mark.parametrize(("batch_size", "absent"), [(1, 0), (3, 0.5), (256, 0), (256, 0.8)])
def test_every_source_stays_within_a_few_rows_of_its_shares(batch_size, absent):
    rng, names, steps = np.random.default_rng(0), [f"s{number}" for number in range(30)], 400
    weights = (
        rng.integers(1, 1000, (steps, 30)) * 10 ** rng.integers(0, 4, 30) * (rng.random((steps, 30)) > absent)
    )
    weights[:, 0] += 1
    schedule = {step: dict(zip(names, row, strict=True)) for step, row in enumerate(weights.tolist())}
    loader = jl.DataLoader(
        jl.mix(dict.fromkeys(names, range(5)), jl.stages(schedule), carry=True), batch_size
    )
    due = np.cumsum(weights / weights.sum(1, keepdims=True) * batch_size, axis=0)
    for step in range(0, steps, 19):
        usage = loader.usage(step + 1)
        assert np.abs([usage[name].rows for name in names] - due[step]).max() < 4


STAGE = st.dictionaries(st.sampled_from("abcde"), st.sampled_from([1, 2, 7, 0.01, 1e-25, "1/3"]), min_size=1)


@settings(max_examples=25)
@given(st.lists(STAGE, min_size=1, max_size=12), st.integers(1, 5))
def test_the_order_follows_the_specification_and_find_inverts_it(spec, weights, size):
    mixture = jl.mix(SOURCES, jl.stages(dict(enumerate(weights))), carry=True)
    loader = jl.DataLoader(mixture, size)
    stages = dict(iter(loader).get_state()["weights"])  # Without those that change nothing.
    debts, given, start = {}, Counter(), 0
    for step in range(len(weights) + 3):
        if step in stages:
            debts, start = spec.debts_after(stages[start], debts, (step - start) * size), step
        for row, origin in enumerate(loader.explain(step)):
            name, _ = spec.carried_source_at(stages[start], debts, (step - start) * size + row)
            assert (origin.source, origin.epoch, origin.index) == (name, *divmod(given[name], 9))
            assert loader.find(origin.index, origin.epoch, name) == (step, row)
            given[name] += 1


def test_a_run_restarts_from_its_state_alone_and_a_new_stage_changes_no_earlier_row():
    rng = np.random.default_rng(0)
    weights = {step: dict(zip("abc", rng.random(3), strict=True)) for step in range(20)} | {20: {"d": 1}}
    loader = jl.DataLoader(jl.mix(SOURCES, jl.stages(weights), carry=True), 4, shuffle=True)
    batches = iter(loader)
    batches.seek(22)
    state = json.loads(json.dumps(batches.get_state()))

    schedule = dict(state["weights"]) | {22: {"a": 1, "e": 1}}
    restarted = jl.DataLoader(jl.mix(SOURCES, jl.stages(schedule), carry=state["carry"]), 4, shuffle=True)
    iter(restarted).set_state(state)
    assert all(firsts(restarted.host_batch(step)) == firsts(loader.host_batch(step)) for step in range(22))


@pytest.mark.parametrize("saved", [False, True])
def test_carry_may_change_only_while_it_has_changed_no_row(saved):
    weights = jl.stages({0: {"a": 1}, 2: {"a": 1, "b": 2}, 4: {"a": 2, "b": 1}})
    old, new = (iter(jl.DataLoader(jl.mix(SOURCES, weights, carry=carry), 4)) for carry in (saved, not saved))
    assert ("carry" in old.get_state()) == saved
    old.seek(4)
    new.set_state(old.get_state())
    old.seek(5)
    with pytest.raises(jl.StateError, match=f"Pass carry={saved}"):
        new.set_state(old.get_state())

"""The advice in a `StateError` is tested by following it."""

import re

import numpy as np
import pytest

import jaxloader as jl
from tests.batches import corpus_of, numbered

OLD, NEW = numbered(10), numbered(8, first=100)


def finished_state(loader):
    batches = iter(loader)
    batches.seek(len(loader))
    return batches.get_state()


def refusal(loader, state):
    with pytest.raises(jl.StateError) as caught:
        iter(loader).set_state(state)
    return str(caught.value)


def first_ids(batches, steps):
    return [first for _ in range(steps) for first in next(batches).inputs[:, 0].tolist()]


@pytest.mark.parametrize("batch_size", [4, 5], ids=["partial last batch", "full last batch"])
def test_a_finished_run_goes_on_with_only_the_new_data(batch_size):
    state = finished_state(jl.DataLoader(OLD, batch_size, epochs=1))
    message = refusal(jl.DataLoader(NEW, batch_size, epochs=2), state)
    code, step = re.search(
        r"load (mix.*\)\)) without epochs=, and (?:call seek\((\d+)|restore this)", message
    ).groups()
    batches = iter(
        jl.DataLoader(eval(code, {"mix": jl.mix, "stages": jl.stages, "old": OLD, "new": NEW}), batch_size)
    )
    batches.seek(int(step)) if step else batches.set_state(state)
    assert batches.step == state["step"] and first_ids(batches, 2)[:8] == list(range(100, 108))


def test_a_mixture_after_a_partial_batch_is_not_told_to_repeat_the_epoch():
    state = finished_state(jl.DataLoader(OLD, 4, epochs=1))
    loader = jl.DataLoader(jl.mix({"main": OLD, "new": NEW}, jl.stages({0: {"main": 1}, 3: {"new": 1}})), 4)
    message, batches = refusal(loader, state), iter(loader)
    assert "epoch(1)" not in message
    batches.seek(int(re.search(r"so call seek\((\d+)", message)[1]))
    assert first_ids(batches, 2) == list(range(100, 108))


def test_another_context_len_is_told_that_data_repeats_and_how_to_hold_some_out():
    corpus = corpus_of(np.arange(400).reshape(20, 20))

    def loader(documents, context_len):
        return jl.DataLoader(jl.TokenDataset(documents, context_len, context_len), 2, shuffle=True, epochs=1)

    def ids(loader):
        return {token for batch in loader for token in batch.inputs[batch.row_mask].ravel().tolist()}

    message = refusal(loader(corpus, 8), finished_state(loader(corpus, 4)))
    assert "repeats data" in message and "another seed" not in message
    first, second = eval(
        re.search(r"split\(.*?\)", message)[0], {"split": jl.split, "corpus": corpus, "fraction": 0.25}
    )
    assert ids(loader(second, 8)) and not ids(loader(first, 4)) & ids(loader(second, 8))


def test_a_long_schedule_of_weights_is_continued_from_the_state():
    def loader(schedule):
        return jl.DataLoader(jl.mix({"a": OLD, "b": NEW}, schedule), 4)

    batches = iter(loader(jl.stages({step: {"a": 1, "b": step + 1} for step in range(30)})))
    batches.seek(20)
    state = batches.get_state()
    advice = re.search(r"weights=(stages.*\))", refusal(loader({"a": 3, "b": 1}), state))[1]
    assert len(advice) < 150
    iter(loader(eval(advice, {"stages": jl.stages, "state": state}))).set_state(state)

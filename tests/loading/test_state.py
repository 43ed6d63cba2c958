import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxloader as jl
from tests.batches import assert_same, layouts, numbered

FIXTURES = Path(__file__).parent.parent / "fixtures"
DATA, CODE = numbered(50), numbered(20, first=100)
RECORDS = [
    {"instruction": f"Count to {n}", "output": "1" * n, "chosen": "a" * n, "rejected": "b"} for n in range(9)
]
CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "o" * n}]}
    for n in range(1, 9)
]
BYTES = jl.load_tokenizer("bytes")


def make(data=DATA, batch_size=8, **options):
    return jl.DataLoader(data, batch_size, **{"shuffle": "sampler" not in options} | options)


def mixed(schedule, **sources):
    return jl.mix({"main": DATA, "code": CODE} | sources, jl.stages(schedule))


def state_at(loader, step):
    batches = iter(loader)
    batches.seek(step)
    return json.loads(json.dumps(batches.get_state()))


def every(gap):
    return lambda n, size, seed, step: (step + gap * np.arange(size)) % n


KINDS = {
    "tokens": lambda: make(seed=7),
    "isolated": lambda: make(jl.TokenDataset(np.arange(99) % 7, 8, 8, isolate_documents=True, eos_id=0)),
    "corpus folder": lambda: make(
        jl.TokenDataset(jl.load_tokens(FIXTURES / "corpus-v1"), 8, isolate_documents=True)
    ),
    "finite": lambda: make(epochs=2, drop_last=True, shuffle=False),
    "epoch": lambda: make().epoch(3),
    "random": lambda: make(sampler=jl.random_indices),
    "custom sampler": lambda: make(sampler=every(3)),
    "user dataset": lambda: make(list(range(30))),
    "staged mixture": lambda: make(
        mixed({0: {"main": 0.7, "code": 0.3}, 3: {"code": 1}}), jl.stages({0: 4, 2: 8})
    ),
    "alpaca": lambda: make(jl.AlpacaDataset(RECORDS, BYTES, 64), 2),
    "packed": lambda: make(jl.pack(jl.AlpacaDataset(RECORDS, BYTES, 128)), 2),
    "chat": lambda: make(jl.ChatDataset(CHATS, BYTES, 128, template="chatml"), 2),
    "preferences": lambda: make(jl.PreferenceDataset(RECORDS, BYTES, 64), 2),
    "examples": lambda: make(jl.ExampleDataset([{"input_ids": [n, 1, 2]} for n in range(9)], 4), 2),
}


def row_sums(batch):
    return [np.asarray(leaf).reshape(len(leaf), -1).sum(axis=1).tolist() for leaf in jax.tree.leaves(batch)]


@pytest.mark.filterwarnings("ignore:.*chatml")
@pytest.mark.parametrize("kind", KINDS)
def test_states_saved_in_format_1_restore(kind):
    saved = json.loads((FIXTURES / "states-v1.json").read_text())[kind]
    batches = iter(KINDS[kind]())
    batches.set_state(saved["state"])
    assert batches.step == 5 and row_sums(next(batches)) == saved["next_row_sums"]


def test_state_counts_what_was_taken_and_restores_on_any_mesh():
    batches = iter(make())
    for _ in range(3):
        next(batches)
    restored = iter(make(sharding=layouts()["sequence"], workers=2, prefetch=3))
    next(restored)
    restored.set_state(json.loads(json.dumps(batches.get_state())))
    assert_same(next(restored), next(batches))


@pytest.mark.slow
def test_state_goes_through_orbax(tmp_path):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.JsonSave(state_at(make(), 10**15)))
        manager.wait_until_finished()
        batches = iter(make())
        batches.set_state(manager.restore(0, args=ocp.args.JsonRestore()))
    assert_same(next(batches), make().host_batch(10**15))


ACCEPTED = {
    "a later batch size": (make(), make(batch_size=jl.stages({0: 8, 5: 16}))),
    "a plain run as a mixture": (make(), make(mixed({0: {"main": 1}, 5: {"main": 1, "code": 1}}))),
    "a future stage changed": (
        make(mixed({0: {"main": 1}, 9: {"code": 1}})),
        make(mixed({0: {"main": 3}}, code=DATA)),
    ),
    "more epochs": (make(epochs=1), make(epochs=3)),
    "more epochs after a full last batch": (make(batch_size=10, epochs=1), make(batch_size=10)),
    "more epochs after a dropped batch": (
        make(batch_size=9, epochs=1, drop_last=True),
        make(batch_size=9, epochs=2),
    ),
    "a seed that played no part": (make(shuffle=False), make(shuffle=False, seed=1)),
    "the sampler by name": (make(), make(sampler=jl.shuffled_indices)),
}


@pytest.mark.parametrize(("old", "new"), ACCEPTED.values(), ids=ACCEPTED)
def test_a_change_that_leaves_earlier_steps_alone_is_accepted(old, new):
    batches = iter(new)
    batches.set_state(state_at(old, 5))
    assert batches.step == 5
    for step in range(5):
        assert_same(new.host_batch(step), old.host_batch(step))


class Shifted:
    def encode(self, text):
        return [byte + 1 for byte in text.encode()]


REFUSED = {
    "seed was 0 and is now 1. Pass seed=0": (make(), make(seed=1)),
    "seed was 0 and is now 2": (
        make(shuffle=False, transform=max),
        make(shuffle=False, transform=max, seed=2),
    ),
    r"batch_size at step 0 was 8 and is now 16.*stages\(\{0: 8, 5: 16\}\)": (make(), make(batch_size=16)),
    "batch_size at step 4": (make(), make(batch_size=jl.stages({0: 8, 4: 16}))),
    "order was shuffled and is now sequential": (make(), make(shuffle=False)),
    "sampler gives other indices": (make(sampler=every(3)), make(sampler=every(4))),
    "corpus of the data has changed": (make(), make(numbered(50, first=1))),
    "corpus of source 'code'": (make(mixed({0: {"code": 1}})), make(mixed({0: {"code": 1}}, code=DATA))),
    "stride": (make(), make(jl.TokenDataset(DATA.tokens, 4, 2))),
    "isolate_documents": (make(), make(jl.TokenDataset(DATA.tokens, 4, isolate_documents=True, eos_id=3))),
    "tokenizer": (make(jl.AlpacaDataset(RECORDS, BYTES, 99)), make(jl.AlpacaDataset(RECORDS, Shifted(), 99))),
    "length of the data was 9 and is now 10": (make(range(9)), make(range(10))),
    "kind of the data": (make(), make(range(50))),
    r"weights of the stage at step 2.*stages\(\{0: \{'main': 1\}, 2: \{'code': 3, 'main': 7\}, 5:": (
        make(mixed({0: {"main": 1}, 2: {"main": 0.7, "code": 0.3}})),
        make(mixed({0: {"main": 1}, 2: {"main": 0.5, "code": 0.5}})),
    ),
    r"partial batch.*epoch\(1\)": (make(batch_size=11, epochs=1), make(batch_size=11, epochs=2)),
    "has 50 rows, but 80 were drawn": (make(batch_size=16), make(batch_size=16, epochs=1)),
    r"Use loader.epoch\(2\)": (make().epoch(2), make().epoch(3)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_change_to_earlier_steps_is_refused_by_name(message):
    old, new = REFUSED[message]
    batches = iter(new)
    batches.seek(1)
    with pytest.raises(jl.StateError, match=message):
        batches.set_state(state_at(old, 5))
    assert batches.step == 1


def test_state_from_a_newer_format_says_to_upgrade():
    with pytest.raises(jl.StateError, match=r"format 2.*Upgrade"):
        iter(make()).set_state({"format": 2})


@pytest.mark.parametrize("field", state_at(make(), 5))
def test_a_missing_or_garbled_field_is_named_and_moves_nothing(field):
    state, batches = state_at(make(), 5), iter(make())
    next(batches)
    for damaged in ({key: state[key] for key in state if key != field}, state | {field: -1.5}):
        with pytest.raises(jl.StateError, match=f"damaged: its '{field}'"):
            batches.set_state(damaged)
    assert_same(next(batches), make().host_batch(1))


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@given(st.data())
@pytest.mark.slow
def test_damage_anywhere_raises_nothing_but_state_error(data):
    loader = KINDS["staged mixture"]()
    holder = root = [state_at(loader, 5)]
    key = 0
    while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 9)):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(junk)
    batches = iter(loader)
    try:
        batches.set_state(root[0])
    except jl.StateError:
        assert batches.step == 0
    else:
        assert batches.step == root[0]["step"]


def test_state_from_the_start_of_an_epoch_belongs_to_that_epoch():
    with pytest.raises(jl.StateError, match=r"epoch\(3\)"):
        iter(make().epoch(0)).set_state(state_at(make().epoch(3), 0))


def refusal(old, new):
    with pytest.raises(jl.StateError) as caught:
        iter(new).set_state(state_at(old, 5))
    return str(caught.value)


WEIGHTS = [
    (1, 2, 3),
    (1 / 6, 2 / 6, 3 / 6),
    tuple(n / 9_876_543_211 for n in (1_234_567_891, 7, 8_641_975_313)),
]


@pytest.mark.parametrize(("was", "now"), [(0, 1), (1, 0), (2, 0)])
def test_other_weights_are_shown_as_shares_with_the_weights_to_pass(was, now):
    def weighted(weights):
        return make(jl.mix({"a": DATA, "b": CODE, "c": DATA}, weights))

    old, new = (weighted(dict(zip("abc", WEIGHTS[number], strict=True))) for number in (was, now))
    message = refusal(old, new)
    assert re.search(r"were a [\d.]+%, b", message) and not re.search(r"(?<![\d.])\d{8}", message)
    for advice in re.search(r"Pass ({.*?}) for it.*weights=(stages.*\))", message).groups():
        iter(weighted(eval(advice, {"stages": jl.stages}))).set_state(state_at(old, 5))


@pytest.mark.parametrize(
    "dataset", [lambda n: jl.TokenDataset(np.arange(999), n), lambda n: jl.AlpacaDataset(RECORDS, BYTES, n)]
)
def test_another_context_len_is_not_sent_to_a_mixture_that_would_refuse_it(dataset):
    message = refusal(make(dataset(64)), make(dataset(128)))
    assert "Pass context_len=64" in message and "mix" not in message


def test_a_state_is_refused_only_if_a_correction_changed_its_rows_and_then_says_so():
    loader = KINDS["chat"]()
    state = state_at(loader, 5)
    fingerprint = state["sources"]["main"]["fingerprint"]
    fingerprint["records"] = "as another release read them"
    iter(loader).set_state(state)
    fingerprint["ids and labels"] = "as another release made them"
    with pytest.raises(jl.StateError, match=r"earlier version of jaxloader.*0\.3\.0"):
        iter(loader).set_state(state)


def test_a_block_shuffle_resumes_only_with_its_own_sizes():
    old = make(sampler=jl.block_shuffle(4, 2))
    iter(make(sampler=jl.block_shuffle(4, 2))).set_state(state_at(old, 5))
    assert "was block_shuffle(block=4, open_blocks=2)" in refusal(old, make(sampler=jl.block_shuffle(4, 3)))

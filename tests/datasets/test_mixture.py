import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxloader as jl
from tests.batches import assert_same, firsts, layouts, numbered

SIZES = {"web": 11, "code": 5, "main": 7}
FIRST = {"web": 0, "code": 100, "main": 200}
SOURCES = {name: numbered(size, first=FIRST[name]) for name, size in SIZES.items()}
WEIGHTS = {
    0: {"web": 0.7, "code": 0.3},
    3: {"code": 1, "main": 2, "web": 0},
    90: {"web": 1, "code": 1, "main": 5},
}
BATCH_SIZES = {0: 4, 5: 7, 100: 2}


def stream(loader, steps):
    return [first for batch in itertools.islice(loader, steps) for first in firsts(batch)]


def test_a_staged_mixture_equals_a_slow_reference(spec):
    loader = jl.DataLoader(jl.mix(SOURCES, jl.stages(WEIGHTS)), jl.stages(BATCH_SIZES), shuffle=True, seed=8)
    given, weights, size, position = Counter(), None, None, 0
    for step, batch in enumerate(itertools.islice(loader, 180)):
        if step in WEIGHTS:
            weights, position = WEIGHTS[step], 0
        size = BATCH_SIZES.get(step, size)
        assert len(batch.inputs) == size
        origins = loader.explain(step) if step % 20 == 3 else None
        for row, first in enumerate(firsts(batch)):
            name, _ = spec.source_at(weights, position)
            index, epoch = (
                spec.shuffled(SIZES[name], spec.source_seed(8, name), given[name]),
                given[name] // SIZES[name],
            )
            assert first == FIRST[name] + index
            if origins:
                assert (origins[row].source, origins[row].index, origins[row].epoch) == (name, index, epoch)
                assert loader.find(index, epoch, name) == (step, row)
            given[name] += 1
            position += 1


def test_neither_the_order_of_the_dict_nor_the_scale_of_weights_matters():
    one = jl.mix(SOURCES, {"web": 0.1, "code": np.float32(0.2), "main": 0.7})
    other = jl.mix(
        dict(reversed(SOURCES.items())),
        jl.stages({0: {"main": 7, "code": 2, "web": 1}, 3: {"main": 70, "code": 20, "web": 10}}),
    )
    assert stream(jl.DataLoader(one, 3, shuffle=True), 9) == stream(jl.DataLoader(other, 3, shuffle=True), 9)


def test_a_source_added_later_changes_no_earlier_row():
    plain = stream(jl.DataLoader(SOURCES["main"], 4, shuffle=True, seed=2), 9)
    weights = jl.stages({0: {"main": 1}, 6: {"main": 1, "code": 1}})
    mixed = stream(jl.DataLoader(jl.mix(SOURCES, weights), 4, shuffle=True, seed=2), 9)
    assert mixed[:24] == plain[:24]
    assert [first for first in mixed[24:] if first >= 200] == plain[24:30]


def test_a_batch_size_schedule_cuts_the_same_stream():
    scheduled = jl.DataLoader(numbered(50), jl.stages({0: 2, 3: 8, 5: 3}), shuffle=True, epochs=2)
    rows = [first for batch in scheduled for first in np.asarray(batch.inputs)[np.asarray(batch.row_mask), 0]]
    assert len(scheduled) == 31 and rows == jl.shuffled_indices(50, 100, 0, 0).tolist()


def test_rows_of_every_form_share_a_batch():
    examples = [{"input_ids": [7, 8, 9], "labels": [-100, -100, 9]}, {"input_ids": [70_000, 5, 6, 4]}]
    sources = {
        "narrow": jl.TokenDataset(np.full(9, 65535, np.uint16), 8),
        "isolated": jl.TokenDataset(
            np.array([1, 0, 1, 1, 0, 1, 1, 1, 1], np.uint32), 8, isolate_documents=True, eos_id=0
        ),
        "packed": jl.pack(jl.ExampleDataset(examples, 8)),
        "padded": jl.ExampleDataset(examples[:1], 8),
    }
    whole = {"narrow": ([1] * 8, list(range(8))), "padded": ([1, 1] + [0] * 6, [0, 1] + [0] * 6)}
    for names in itertools.combinations(sources, 2):
        mixture = jl.mix({name: sources[name] for name in names}, dict.fromkeys(names, 1))
        loader = jl.DataLoader(mixture, 2, sharding=layouts()["sequence"])
        batch = loader.host_batch(0)
        assert_same(loader.batch(0), batch)
        for row, origin in enumerate(loader.explain(0)):
            alone = sources[origin.source][0]
            assert (batch.inputs[row] == alone.inputs).all() and (batch.labels[row] == alone.labels).all()
            if set(names) == set(whole):
                assert batch.segment_ids is None
            else:
                segments = whole.get(origin.source) or (alone.segment_ids.tolist(), alone.positions.tolist())
                assert (batch.segment_ids[row].tolist(), batch.positions[row].tolist()) == segments


def test_users_datasets_mix_too():
    loader = jl.DataLoader(jl.mix({"a": [1, 2, 3], "b": [10, 20]}, {"a": 1, "b": 1}), 8)
    assert loader.batch(0).tolist() == [1, 10, 2, 20, 3, 10, 1, 20]


def test_a_mixture_is_endless():
    mixture = jl.mix(SOURCES, {"web": 1})
    assert not hasattr(mixture, "__len__")
    with pytest.raises(ValueError, match="endless"):
        jl.DataLoader(mixture, 2, epochs=1)
    with pytest.raises(ValueError, match="no epochs"):
        jl.DataLoader(mixture, 2).epoch(0)
    with pytest.raises(ValueError, match="never draws"):
        jl.DataLoader(mixture, 2).find(0, source="code")
    with pytest.raises(ValueError, match="source must be one of"):
        jl.DataLoader(mixture, 2).find(0)


@pytest.mark.parametrize(
    ("sources", "weights", "error", "message"),
    [
        (SOURCES, {"wbe": 1}, ValueError, "weight for 'wbe'"),
        (SOURCES, {0: {"web": 1}}, ValueError, r"pass stages\("),
        (SOURCES, {"web": -1}, ValueError, "at least 0"),
        (SOURCES, {"web": float("inf")}, ValueError, "finite"),
        (SOURCES, {"web": "half"}, TypeError, "must be a number"),
        (SOURCES, {"web": "1/0"}, TypeError, "must be a number"),
        (SOURCES, {"web": "-1/5"}, TypeError, "must be a number"),
        (SOURCES, {"web": 0}, ValueError, "above 0"),
        (SOURCES, [1, 2, 3], TypeError, "must be a dict"),
        ([numbered(3)], {}, TypeError, "must be a dict"),
        ({"a": []}, {"a": 1}, jl.DataError, "Source 'a' is empty"),
        ({"a": jl.mix(SOURCES, {"web": 1})}, {"a": 1}, TypeError, "do not nest"),
        ({"a": numbered(3, 4), "b": numbered(3, 8)}, {"a": 1}, ValueError, "'a': 4, 'b': 8"),
    ],
)
def test_bad_mixtures_are_refused(sources, weights, error, message):
    with pytest.raises(error, match=message):
        jl.mix(sources, weights)


def test_pairs_mix_only_with_pairs():
    pairs = jl.PreferenceDataset(
        [{"prompt": "a", "chosen": "b", "rejected": "c"}], jl.load_tokenizer("bytes"), 64
    )
    batch = jl.DataLoader(jl.mix({"a": pairs, "b": pairs}, {"a": 1, "b": 1}), 2).batch(0)
    assert_same(batch, jl.DataLoader(pairs, 2).host_batch(0))
    with pytest.raises(ValueError, match="preference pairs"):
        jl.mix({"a": pairs, "b": numbered(3, 64)}, {"a": 1})


@pytest.mark.parametrize(
    ("values", "message"), [({}, "step 0"), ({5: 1}, "step 0"), ({0: 1, -1: 2}, "at least 0")]
)
def test_stages_begin_at_step_zero(values, message):
    with pytest.raises(ValueError, match=message):
        jl.stages(values)


@pytest.mark.parametrize("isolate", [False, True])
def test_parts_of_corpora_with_their_own_strides_and_dtypes_give_their_own_rows(tmp_path, isolate):
    np.save(tmp_path / "a.npy", np.arange(100, dtype=np.uint16) % 23)
    parts = [*jl.split(jl.load_tokens(tmp_path / "a.npy"), 0.6), np.arange(70_000, 70_030)]
    sources = {
        str(n): jl.TokenDataset(part, 4, n + 1, isolate_documents=isolate, eos_id=0 if isolate else None)
        for n, part in enumerate(parts)
    }
    loader = jl.DataLoader(jl.mix(sources, dict.fromkeys(sources, 1)), 200, shuffle=True)
    rows = [sources[origin.source][origin.index] for origin in loader.explain(0)]
    assert_same(loader.batch(0), jl.stack_collate(rows))


def test_a_bad_id_in_a_mixture_is_placed_within_its_own_source():
    mixture = jl.mix({"a": numbered(9), "b": jl.TokenDataset([1, 1, -5, 1, 1], 4)}, {"a": 1, "b": 1})
    with pytest.raises(jl.DataError, match=r"(?s)Id -5 at token 2 .*index 0 of source 'b'"):
        jl.DataLoader(mixture, 2).batch(0)


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 9)), min_size=1, max_size=5), st.integers(1, 200)
)
def test_capped_weights_hand_each_excess_to_the_others_in_proportion(sizes_and_weights, rows):
    sources = {str(k): range(size) for k, (size, _) in enumerate(sizes_and_weights)}
    weights = {str(k): weight for k, (_, weight) in enumerate(sizes_and_weights)}
    caps = {name: Fraction(2 * len(data), rows) for name, data in sources.items()}
    if sum(caps.values()) < 1:
        short = rows - 2 * sum(map(len, sources.values()))
        with pytest.raises(ValueError, match=f"{short} short") as caught:
            jl.capped_weights(sources, weights, rows=rows, max_epochs=2)
        jl.capped_weights(
            sources, weights, rows=rows, max_epochs=float(str(caught.value).split("=")[-1][:-1])
        )
        return
    wanted = {name: Fraction(weight, sum(weights.values())) for name, weight in weights.items()}
    while over := [name for name in wanted if wanted[name] > caps[name]]:
        excess, wanted[over[0]] = wanted[over[0]] - caps[over[0]], caps[over[0]]
        free = {name: weights[name] for name in wanted if wanted[name] != caps[name]}
        for name, weight in free.items():
            wanted[name] += excess * weight / sum(free.values())
    shares = jl.capped_weights(sources | {"unused": range(5)}, weights, rows=rows, max_epochs=2)
    assert shares == wanted | {"unused": 0} and {type(share) for share in shares.values()} == {Fraction}

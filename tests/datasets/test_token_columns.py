"""Columns with a value for each token.

In most tests every id is unique, and each value is a function of the id that it describes. So a batch's own labels
say what its columns must hold, however the examples were cut, selected, packed or mixed.
"""

import gc
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh

import jaxloader as jl
from tests.batches import assert_same, layouts
from tests.text_helpers import PLAIN_CHAT, assistant, user

pytestmark = pytest.mark.filterwarnings("ignore:Of ")
NAMES = ["by_token", "by_label", "by_learned"]


def values_of(ids):
    ids = np.asarray(ids, np.int64)
    return {"by_token": ids / 2, "by_label": ids[..., None] * [1, -1, 2], "by_learned": -ids}


def make_records(masks, first_id=1, as_lists=False):
    records = []
    for mask in masks:
        ids, mask = np.arange(first_id, first_id := first_id + len(mask)), np.array(mask, bool)
        values = values_of(ids)
        record = {
            "input_ids": ids,
            "loss_mask": mask,
            "by_token": values["by_token"],
            "by_label": values["by_label"][1:],
            "by_learned": values["by_learned"][1:][mask[1:]],
        }
        records.append({name: array.tolist() for name, array in record.items()} if as_lists else record)
    return records


def whole_batch(data, rows=None):
    return jl.DataLoader(data, rows or len(data), columns=NAMES).host_batch(0)


def assert_lined_up(batch):
    next_ids = np.where(batch.inputs > 0, batch.inputs + 1, 0)
    np.testing.assert_array_equal(batch.labels[batch.loss_mask], next_ids[batch.loss_mask])
    expected = values_of(next_ids) | {"by_learned": -next_ids * batch.loss_mask}
    for name in NAMES:
        np.testing.assert_array_equal(batch.columns[name], expected[name], name)


MASKS = [[0, 0, 1, 1, 0, 1], [1, 1, 1], [0], [0, 0, 0], [0, 1] * 9, [0, 0, 1, 1]]
some_masks = st.lists(st.lists(st.booleans(), min_size=1, max_size=20), max_size=6).map(
    lambda masks: [*masks, [0, 0, 1]]
)


@settings(max_examples=40)
@given(some_masks, st.integers(2, 9), st.sampled_from(["truncate", "split", "drop"]), st.booleans())
def test_values_stay_with_their_labels_when_examples_are_cut_and_packed(masks, width, overflow, as_lists):
    data = jl.ExampleDataset(make_records(masks, as_lists=as_lists), width, keep=NAMES, on_overflow=overflow)
    for form in (data, jl.pack(data)):
        assert_lined_up(batch := whole_batch(form))
        if overflow == "split":
            assert np.count_nonzero(batch.columns["by_token"]) == sum(len(mask) - 1 for mask in masks)
    rows = jl.DataLoader(data, len(data), columns=["length", "by_label"]).host_batch(0).columns
    assert data.lengths.tolist() == rows["length"].tolist()
    for row, length, values in zip(rows["by_label"], data.lengths, data.columns["by_label"], strict=True):
        np.testing.assert_array_equal(values, row[:length])


@pytest.mark.parametrize("cached", [False, True], ids=["memory", "cache_dir"])
def test_values_go_through_select_split_concat_pack_and_pickle(cached, tmp_path):
    options = {"keep": NAMES, "on_overflow": "split", "cache_dir": tmp_path if cached else None}
    for _ in range(1 + cached):  # The second time, the entries are only opened.
        first, second = (jl.ExampleDataset(make_records(MASKS, at), 8, **options) for at in (1, 70_000))
    joined = jl.concat([first.select([4, 0, 0, 2]), second, first.select([])])
    assert len(joined) == 4 + len(second)
    for data in (joined, *jl.split(joined, 0.5, seed=1), jl.pack(joined), jl.pack(joined).select([3, 1])):
        assert_lined_up(batch := whole_batch(data))
        assert_same(whole_batch(pickle.loads(pickle.dumps(data))), batch)


def test_a_large_packed_dataset_is_assembled_in_parts(monkeypatch):
    monkeypatch.setattr("jaxloader.datasets.packing.SCAN_TOKENS", 16)
    assert_lined_up(whole_batch(jl.pack(jl.ExampleDataset(make_records(MASKS * 3), 8, keep=NAMES))))


def test_values_go_through_a_mixture_of_packed_and_padded_rows_and_filler_is_zero():
    padded, other = (jl.ExampleDataset(make_records(MASKS, at), 8, keep=NAMES) for at in (1, 70_000))
    assert_lined_up(whole_batch(jl.mix({"a": padded, "b": jl.pack(other)}, {"a": 1, "b": 1}), 12))
    last = jl.DataLoader(jl.pack(padded), 16, epochs=1, columns=NAMES).host_batch(0)
    assert not last.row_mask[-1]
    assert_lined_up(last)


def test_in_a_mixture_one_value_for_an_example_or_document_fills_its_tokens():
    weighted = jl.ExampleDataset([{"input_ids": [1, 2, 3], "w": [9, 0.25, 0.5]}], 4, keep="w")
    plain = jl.ExampleDataset([{"input_ids": [4, 5], "w": 2}], 4, keep="w")
    text = jl.TokenDataset(jl.tokenize([{"text": "abcd", "w": 3}], "bytes", keep="w"), 4)
    mixture = jl.mix({"a": weighted, "b": plain, "c": text}, {"a": 1, "b": 1, "c": 1})
    weights = jl.DataLoader(mixture, 3, columns=["w"]).host_batch(0).columns["w"]
    assert sorted(weights.tolist()) == [[0.25, 0.5, 0, 0], [2, 0, 0, 0], [3, 3, 3, 3]]


def test_a_transform_gets_each_rows_values_and_the_functions_of_a_batch_move_them():
    packed = jl.pack(jl.ExampleDataset(make_records(MASKS), 8, keep=NAMES))
    batch = jl.DataLoader(packed, 4, columns=NAMES, transform=lambda row, rng: row).host_batch(0)
    for changed in (batch, jl.shorten(batch, 2), jl.zigzag(batch, 2), jl.microbatches(batch, 2)):
        assert_lined_up(changed)
    assert "by_label=[[" in jl.show(batch, "bytes")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["none", "mesh", "sequence", "sequence alone"])
def test_values_are_sharded_like_the_labels(layout):
    packed = jl.pack(jl.ExampleDataset(make_records(MASKS * 4), 8, keep=NAMES))
    loader = jl.DataLoader(packed, 8, shuffle=True, sharding=layouts()[layout], columns=NAMES)
    with iter(loader) as batches:
        drawn = [loader.batch(0), *(next(batches) for _ in range(200)), loader.stacked(2).batch(0)]
    for batch in (drawn[0], *drawn[-2:]):
        assert_lined_up(jax.device_get(batch))
        for column in batch.columns.values():
            for own, labels in zip(column.addressable_shards, batch.labels.addressable_shards, strict=True):
                assert (own.device, own.index[: batch.labels.ndim]) == (labels.device, labels.index)


def test_new_rollouts_reach_a_batch_of_a_fixed_shape_without_compiling(caplog):
    mesh = Mesh(jax.devices("cpu"), "data")
    with jax.log_compiles():
        for count in (1, 2, 3):
            packed = jl.pack(jl.ExampleDataset(make_records(MASKS * count, 30_000 * count), 8, keep=NAMES))
            loader = jl.DataLoader(packed, 8, epochs=1, sharding=mesh, columns=NAMES)
            for batch in (loader.batch(0), *loader):
                assert batch.columns["by_label"].shape == (8, 8, 3)
        assert "Compiling" not in caplog.text
        jax.jit(lambda labels: labels + 1)(batch.labels)
        assert "Compiling" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["none", "mesh"])
def test_donating_a_batch_deletes_it_and_changes_nothing_else(layout):
    overwrite = jax.jit(lambda batch: jax.tree.map(lambda leaf: leaf * 0 - 1, batch), donate_argnums=0)
    packed = jl.pack(jl.ExampleDataset(make_records(MASKS * 4), 8, keep=NAMES))
    loader = jl.DataLoader(packed, 8, sharding=layouts()[layout], columns=NAMES)
    expected = [loader.host_batch(step) for step in range(100)]
    with iter(loader) as batches:
        for step in range(100):
            for batch in (next(batches), loader.batch(step)):
                assert_same(jax.tree.map(jnp.copy, batch), expected[step])
                jax.block_until_ready(overwrite(batch))
    assert batch.labels.is_deleted()


def test_keep_counts_the_ids_of_a_padded_or_packed_record():
    padded = {"input_ids": [0, 1, 2, 3], "attention_mask": [0, 1, 1, 1], "w": [0, 10, 20, 30], "v": [2, 3]}
    packed = {"input_ids": [4, 5, 6, 7, 8], "seq_lengths": [2, 3], "w": [40, 50, 60, 70, 80], "v": [5, 7, 8]}
    data = jl.ExampleDataset([padded, packed], 4, keep=["w", "v"])
    assert [values.tolist() for values in data.columns["w"]] == [[20, 30], [50], [70, 80]]
    assert [values.tolist() for values in data.columns["v"]] == [[2, 3], [5], [7, 8]]


@pytest.mark.parametrize("name", NAMES)
def test_with_columns_counts_the_tokens_of_the_example_as_it_was_cut(name):
    chats = [{"messages": [user("Hi" * n), assistant("Hello" * n)]} for n in (1, 2, 3)]
    data = jl.ChatDataset(chats, "bytes", 32, template=PLAIN_CHAT, learn="each")
    given = []
    for row, length in zip(data, data.lengths, strict=True):
        by_label = np.where(row.loss_mask, row.labels, 0)[:length]
        given.append({"by_token": [7, *by_label], "by_label": by_label}.get(name, row.labels[row.loss_mask]))
    assert data.stats.truncated
    packed = jl.pack(data.with_columns(w=given))
    batch = jl.DataLoader(packed, len(packed), columns=["w"]).host_batch(0)
    np.testing.assert_array_equal(batch.columns["w"], np.where(batch.loss_mask, batch.labels, 0))


def test_the_documents_of_a_corpus_take_values_too():
    data = jl.ExampleDataset(jl.tokenize([{"text": "abc"}, {"text": "d"}], "bytes"), 4)
    batch = jl.DataLoader(jl.pack(data.with_columns(w=[[1, 2, 3], [4]])), 1, columns=["w"]).host_batch(0)
    assert batch.columns["w"].tolist() == [[1, 2, 3, 4]]


def test_arrays_of_other_libraries_are_taken_and_copied(needs):
    data = jl.ExampleDataset([{"input_ids": [1, 2, 3]}] * 2, 2)
    array = np.array([[0.5, 1], [2, 3]])
    forms = [array, list(array), jnp.asarray(array, jnp.bfloat16), needs("pyarrow").array(array.tolist())]
    datasets = [data.with_columns(w=form) for form in forms]
    datasets.append(jl.ExampleDataset([{"input_ids": [1, 2, 3], "w": row} for row in array], 2, keep="w"))
    datasets.append(data.with_columns(w=datasets[0].columns["w"]))
    array[:] = 0
    for dataset in datasets:
        assert [values.tolist() for values in dataset.columns["w"]] == [[0.5, 1], [2, 3]]


@pytest.mark.slow
def test_a_pytorch_models_outputs_are_taken_in_bfloat16_and_with_gradients(needs):
    torch, expected = needs("torch"), [[0.5, 1], [2, 3]]
    data = jl.ExampleDataset([{"input_ids": [1, 2, 3]}] * 2, 2)
    for tensor in (torch.tensor(expected).bfloat16(), torch.tensor(expected, requires_grad=True)):
        kept = jl.ExampleDataset([{"input_ids": [1, 2, 3], "w": row} for row in tensor], 2, keep="w")
        for dataset in (kept, data.with_columns(w=tensor), data.with_columns(w=list(tensor))):
            assert [values.tolist() for values in dataset.columns["w"]] == expected
        assert data.with_columns(reward=tensor[:, 0]).columns["reward"].tolist() == [0.5, 2]


@pytest.mark.parametrize("cached", [False, True], ids=["memory", "cache_dir"])
def test_integers_in_some_records_and_floats_in_others_become_floats(cached, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxloader.datasets.building._CHUNK_CHARACTERS", 1)
    given = [[True, False], [True, 2], [1, 0.5], [0.5, 2], np.float16([0.25, 3])]
    records = [{"input_ids": [1, 2, 3], "w": values} for values in given]
    whole = jl.ExampleDataset(records, 2, keep="w", cache_dir=tmp_path if cached else None)
    joined = jl.concat([jl.ExampleDataset([record], 2, keep="w") for record in records])
    for data in (whole, joined):
        assert [values.tolist() for values in data.columns["w"]] == list(map(list, given))


def two(first, second):
    records = [{"input_ids": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1], "w": w} for w in (first, second)]
    return {
        "keep": lambda: jl.ExampleDataset(records, 8, keep="w"),
        "with_columns": lambda: jl.ExampleDataset(records, 8).with_columns(w=[first, second]),
        "concat": lambda: jl.concat([jl.ExampleDataset([r], 8, keep="w") for r in records]).columns["w"],
    }


@pytest.mark.parametrize("way", ["keep", "with_columns"])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([1] * 5, "5 values, but there are 4 tokens, 3 labels and 2 learned labels"),
        ([], "0 values, but there are 4 tokens"),
        ([1] * 4, "a value for each token .* but it is an array with a value for each label"),
        ([[1, 2]] * 3, r"shape \[n, 2\], but it is an array of shape \[n\]"),
        ([[1, 2], [3], [4]], "rectangular array of numbers"),
        ([1, None, 2], "rectangular array of numbers"),
        ([1.0, "2", 3], "rectangular array of numbers"),
        (np.ma.masked_equal([1, 2, 3], 2), "masked array"),
        ([0.5, 2**53 + 1, 0], "too large to store exactly"),
        (1.5, "'w' (is a number|must be a rectangular array)"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_and_named(way, second, message):
    with pytest.raises(jl.DataError, match=f"(record|example) [12].*{message}"):
        two([1, 2, 3], second)[way]()


@pytest.mark.parametrize("way", ["keep", "with_columns", "concat"])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("values", [(2**53 + 1, 0.5), (0.5, -(2**53) - 1)])
def test_a_large_integer_is_not_rounded_to_join_floats(way, per_token, values):
    with pytest.raises(jl.DataError, match="round"):
        two(*([value] * 3 if per_token else value for value in values))[way]()


def test_a_conflict_is_found_across_chunks_and_never_skipped(monkeypatch):
    monkeypatch.setattr("jaxloader.datasets.building._CHUNK_CHARACTERS", 1)
    records = [{"input_ids": [1, 2], "w": w} for w in ([1], [1, 2, 3], [2], [1, 2])]
    assert jl.ExampleDataset(records[:3], 2, keep="w", on_error="skip").stats.skipped == 1
    with pytest.raises(jl.DataError, match="in the same way everywhere"):
        jl.ExampleDataset(records, 2, keep="w", on_error="skip")


def test_columns_that_cannot_be_joined_are_refused():
    data = jl.ExampleDataset([{"input_ids": [1, 2]}], 2)
    scalar, flat, wide = (data.with_columns(w=[value]) for value in (1, [1], [[1, 2]]))
    with pytest.raises(jl.DataError, match=r"\[n\] in one dataset and \[n, 2\] in another"):
        jl.concat([flat, wide])
    with pytest.raises(jl.DataError, match="a value for each token in some"):
        jl.concat([flat, scalar])
    with pytest.raises(ValueError, match="same shape for a token"):
        jl.DataLoader(jl.mix({"a": flat, "b": wide}, {"a": 1, "b": 1}), 2, columns=["w"]).host_batch(0)
    assert "w" not in jl.concat([flat, data]).columns


def test_with_columns_refuses_arrays_for_pairs_prompts_and_another_number_of_examples():
    record = {"prompt": "Hi", "chosen": "a", "rejected": "b"}
    for kind in (jl.PreferenceDataset, jl.PromptDataset):
        with pytest.raises(ValueError, match="put the sequences into an ExampleDataset"):
            kind([record], "bytes", 64).with_columns(w=[[1, 2]])
    with pytest.raises(ValueError, match="2 arrays, but it needs 1"):
        jl.ExampleDataset([{"input_ids": [1, 2]}], 2).with_columns(w=[[1], [2]])


def test_a_value_that_jax_cannot_hold_is_refused_until_its_example_is_left_out():
    data = jl.ExampleDataset([{"input_ids": [1, 2], "w": [w]} for w in (5, 2**31)], 2, keep="w")
    with pytest.raises(ValueError, match="2147483648, which does not fit"):
        jl.DataLoader(data, 1, columns=["w"])
    assert jl.DataLoader(data.select([0]), 1, columns=["w"]).host_batch(0).columns["w"].tolist() == [[5, 0]]


def test_with_columns_in_a_loop_frees_the_old_columns_at_any_depth():
    data = jl.ExampleDataset([{"input_ids": [1, 2]}], 2)
    for step in range(1100):
        data = data.with_columns(score=[step])
    assert data.columns["score"].tolist() == [1099]

    data = jl.ExampleDataset([{"input_ids": np.ones(25_000, int)}], 25_000)
    gc.disable()  # The old columns must not need the garbage collector either.
    tracemalloc.start()
    try:
        for step in range(20):
            data = data.with_columns(w=[np.full(25_000, step, np.float64)], score=[step])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 3 * 8 * 25_000 and data.columns["w"][0][0] == 19
    assert data.with_columns(w=[1.5]).columns["w"].tolist() == [1.5]


def test_the_length_of_a_pair_counts_both_sides():
    record = {"prompt": "Hi", "chosen": "a", "rejected": "bcd"}
    for kind in (jl.PreferenceDataset, jl.PromptDataset):
        data = kind([record], "bytes", 64)
        batch = jl.DataLoader(data, 1, columns=["length"]).host_batch(0)
        assert data.lengths.tolist() == batch.columns["length"].tolist() != [0]

import numpy as np
import pytest

import jaxloader as jl
from tests.text_helpers import as_lists, told


@pytest.mark.parametrize(
    ("record", "inputs", "labels"),
    [
        ({"input_ids": [5, 6, 7]}, [5, 6, 9], [6, 7, -100]),
        ({"input_ids": np.uint16([5, 65535, 7]), "labels": [-100, -100, 7]}, [5, 65535, 9], [-100, 7, -100]),
        ({"input_ids": [5, 6, 7], "labels": [1, 2**31 - 1, 65535]}, [5, 6, 9], [2**31 - 1, 65535, -100]),
        ({"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}, [5, 9, 9], [6, -100, -100]),
        ({"input_ids": "[5, 6, 7]", "completion_mask": [False, False, True]}, [5, 6, 9], [-100, 7, -100]),
    ],
)
@pytest.mark.filterwarnings("ignore:The labels of")
def test_labels_are_shifted_once(record, inputs, labels):
    assert as_lists(jl.ExampleDataset([record], 3, pad_id=9)[0]) == (inputs, labels)


def test_labels_of_another_sequence_are_told_and_the_advice_works():
    for_t5 = {"input_ids": [5, 6, 7, 8, 1, 0], "labels": [19, 20, 1, -100, -100, -100]}
    assert "encoder-decoder model such as T5" in told(jl.ExampleDataset, [for_t5] * 3, 8)[1]
    causal = {"input_ids": [5, 6, 7, 8, 1, 19, 20, 1], "labels": [-100] * 5 + [19, 20, 1]}
    assert not told(jl.ExampleDataset, [causal], 8)[1]
    arrays = {name: np.array(ids) for name, ids in for_t5.items()}
    assert jl.DataLoader([arrays], 1).host_batch(0)["labels"].tolist() == [for_t5["labels"]]
    with pytest.raises(jl.DataError, match="match one for one"):
        jl.ExampleDataset([for_t5 | {"labels": [19, 20, 1]}], 8)


@pytest.mark.parametrize(
    "ids", [[1, 2.0], [1, 2.5], [1, "2"], [1, None], [1, [2]], [1, -1], [1, 2**31], [1, 2**64]]
)
def test_a_list_that_only_starts_with_an_id_is_refused(ids):
    with pytest.raises(jl.DataError, match=r"record 0: .*input_ids"):
        jl.ExampleDataset([{"input_ids": ids}], 2)


def test_examples_too_short_to_learn_from_are_counted():
    with pytest.warns(UserWarning, match="2 left with nothing to learn"):
        data = jl.ExampleDataset([{"input_ids": ids} for ids in ([], [1], [1, 2])], 2)
    assert [row.labels.tolist() for row in data] == [[-100, -100], [-100, -100], [2, -100]]


def test_the_prompt_is_what_comes_before_the_first_label():
    record = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
    assert jl.ExampleDataset([record], 3).prompt(record) == [5, 6]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([1, 2], "mapping"),
        ({"ids": [1]}, "no field 'input_ids'"),
        ({"input_ids": [1, -1]}, r"input_ids\[1\] is -1"),
        ({"input_ids": [1, 2**31]}, r"input_ids\[1\] is 2147483648"),
        ({"input_ids": np.uint64([2**63])}, r"input_ids\[0\]"),
        ({"input_ids": [1, 2**70]}, "integers"),
        ({"input_ids": [1.5]}, "integers"),
        ({"input_ids": [[1], [2, 3]]}, "flat list"),
        ({"input_ids": [1, 2], "labels": [2]}, "'labels' has 1 item, but 'input_ids' has 2"),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, r"labels\[0\] is -1"),
    ],
)
def test_a_bad_record_is_named(record, message):
    with pytest.raises(jl.DataError, match=f"record 1: .*{message}"):
        jl.ExampleDataset([{"input_ids": [1, 2]}, record], 4)


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks"])
def test_a_mask_holds_beside_labels_too(name):
    record = {"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, -100], name: [0, 0, 1, 1]}
    assert jl.ExampleDataset([record], 3)[0].labels.tolist() == [-100, 3, -100]


@pytest.mark.parametrize("name", ["loss_mask", "Loss_Mask", "label_mask", "assistant_mask", "response_mask"])
@pytest.mark.parametrize("mask", [[0, 0, 1], [0.0, 0.0, 1.0], [False, False, True], "[0 0 1]"])
def test_a_mask_is_obeyed_under_each_of_its_names(name, mask):
    data, warning = told(jl.ExampleDataset, [{"input_ids": [5, 6, 7], name: mask}], 2)
    assert data[0].labels.tolist() == [-100, 7] and not warning


@pytest.mark.parametrize(
    "borders",
    [
        {"seq_lengths": [2, 3]},
        {"doc_lens": [2, 3, 0]},
        {"cu_seqlens": [0, 2, 5]},
        {"position_ids": [0, 1, 0, 1, 2]},
        {"position_ids": [0, 1, 0, 1, 2], "seq_lengths": [2, 3], "attention_mask": [1] * 5},
        {"attention_mask": [1, 1, 2, 2, 2]},
        {"segment_ids": [0, 0, 1, 1, 1]},
        {"input_ids": [5, 6, 7, 8, 9, 0], "segment_ids": [1, 1, 2, 2, 2, 0]},
        {"input_ids": [0, 5, 6, 7, 8, 9], "attention_mask": [0, 1, 1, 1, 1, 1], "seq_lengths": [2, 3]},
        {
            "input_ids": [0, 5, 6, 7, 8, 9],
            "attention_mask": [0, 1, 1, 1, 1, 1],
            "position_ids": [1, 0, 1, 0, 1, 2],
        },
    ],
)
def test_a_packed_record_gives_a_row_for_each_example(borders):
    data, warning = told(
        jl.ExampleDataset, [{"input_ids": [5, 6, 7, 8, 9], "id": 3, **borders}], 2, keep="id"
    )
    assert list(map(as_lists, data)) == [([5, 0], [6, -100]), ([7, 8], [8, 9])] and not warning
    assert (data.stats.records, data.columns["id"].tolist()) == (1, [3, 3])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"labels": [6, 7, -100]}, "shifted already"),
        ({"loss_weights": [0.5, 1, 2]}, "field 'loss_weights'"),
        ({"completion_ids": [8, 9]}, "field 'completion_ids'"),
        ({"mask": [0, 0, 1]}, "field 'mask'"),
        ({"mask": [0, 0, 1], "position_ids": [0, 1, 2]}, "field 'mask'"),
        ({"mask": [1, 1, 1], "attention_mask": [1, 1, 1], "special_tokens_mask": [1, 0, 0]}, ""),
        ({"position_ids": [-1, 0, 1], "attention_mask": [0, 1, 1]}, ""),
        ({"answer_mask": [0, 0, 1]}, "field 'answer_mask'"),
        ({"completion_ids": [7, 5]}, "field 'completion_ids'"),
        ({"seq_start_id": [0, 2]}, "field 'seq_start_id'"),
        ({"loss_mask": [0, 1, 2]}, "numbers above 1"),
        ({"prompt_length": 2}, "prompts are learned"),
        ({"prompt_ids": [5], "completion_ids": [6, 7]}, "prompts are learned"),
        ({"label": False}, "field 'label'"),
        (
            {"position_ids": [4, 5, 6], "token_type_ids": [0, 0, 0], "length": 3, "text": "abc", "label": 0},
            "",
        ),
    ],
)
def test_what_bears_on_the_labels_and_is_not_obeyed_is_told(more, cause):
    data, warning = told(jl.ExampleDataset, [{"input_ids": [5, 6, 7], **more}], 2)
    assert len(data) == 1 and cause in warning and bool(warning) == bool(cause)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"seq_lengths": [1, 1]}, "'seq_lengths' accounts for 2 ids"),
        ({"loss_mask": [0, 0.5, 1]}, "whole or not at all"),
        ({"loss_mask": [0, 1]}, "'loss_mask' has 2 items"),
    ],
)
def test_borders_and_masks_that_do_not_fit_are_refused(more, message):
    with pytest.raises(jl.DataError, match=f"record 0: .*{message}"):
        jl.ExampleDataset([{"input_ids": [5, 6, 7], **more}], 2)


def test_fields_name_the_ids_and_the_mask():
    records = [{"tokens": [5, 6, 7], "mask": [0, 0, 1]}]
    with pytest.raises(jl.DataError, match=r'fields={"input_ids": "tokens"}'):
        jl.ExampleDataset(records, 2)
    data, warning = told(jl.ExampleDataset, records, 2, fields={"input_ids": "tokens", "loss_mask": "mask"})
    assert as_lists(data[0]) == ([5, 6], [-100, 7]) and not warning

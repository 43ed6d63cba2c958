import numpy as np
import pytest

import jaxloader as jl
from tests.text_helpers import as_lists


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
def test_labels_are_shifted_once(record, inputs, labels):
    assert as_lists(jl.ExampleDataset([record], 3, pad_id=9)[0]) == (inputs, labels)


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
        ({"input_ids": [1, 2], "labels": [2]}, "'labels' has 1 items, but 'input_ids' has 2"),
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

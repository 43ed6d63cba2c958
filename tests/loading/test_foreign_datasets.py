"""Other libraries' datasets go through the loader as they are."""

import importlib
import itertools

import datasets
import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxloader as jl

ROWS = [{"ids": [i, i + 1, i + 2], "label": i % 3, "name": f"row {i}"} for i in range(24)]


@pytest.fixture(scope="module")
def torch(unavailable):
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError:
        unavailable("needs PyTorch")


def pytorch_dataset(torch):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            return ROWS[index] | {"ids": torch.tensor(ROWS[index]["ids"])}

    return Rows()


def hugging_face(form=None):
    return datasets.Dataset.from_list(ROWS).with_format(form)


MAKERS = {
    "list": lambda: ROWS,
    "tuple": lambda: tuple(ROWS),
    "grain": lambda: grain.MapDataset.source(ROWS),
    "grain mapped": lambda: grain.MapDataset.range(48)[::2].map(lambda i: ROWS[i // 2]),
    "hugging face": hugging_face,
    "hugging face numpy": lambda: hugging_face("numpy"),
    "hugging face jax": lambda: hugging_face("jax"),
    "hugging face reordered": lambda: datasets.Dataset.from_list(ROWS[::-1]).select(range(23, -1, -1)),
}
TORCH_MAKERS = {
    "pytorch": pytorch_dataset,
    "pytorch subset": lambda torch: torch.utils.data.Subset(pytorch_dataset(torch), range(24)),
    "pytorch joined": lambda torch: torch.utils.data.ConcatDataset([ROWS[:5], ROWS[5:]]),
    "hugging face torch": lambda torch: hugging_face("torch"),
}


@pytest.fixture(params=[*MAKERS, *TORCH_MAKERS])
def data(request):
    if request.param in MAKERS:
        return MAKERS[request.param]()
    return TORCH_MAKERS[request.param](request.getfixturevalue("torch"))


@pytest.mark.parametrize(("workers", "sharded"), [(0, False), (3, True)])
def test_every_kind_of_dataset_gives_the_same_batches(data, workers, sharded):
    mesh = Mesh(jax.devices("cpu"), ("data",)) if sharded else None
    loader = jl.DataLoader(data, 8, shuffle=True, seed=5, epochs=2, workers=workers, sharding=mesh)
    batches = list(loader)
    assert len(batches) == 6
    for step, batch in enumerate(batches):
        rows = [ROWS[i] for i in jl.shuffled_indices(24, 8, 5, step)]
        assert batch["ids"].tolist() == [row["ids"] for row in rows]
        assert batch["label"].tolist() == [row["label"] for row in rows]
        assert list(batch["name"]) == [row["name"] for row in rows]
        assert batch["ids"].dtype == np.int32
        assert len(batch["ids"].devices()) == (8 if sharded else 1)


def test_the_last_batch_comes_short_or_is_dropped(data):
    assert [len(batch["label"]) for batch in jl.DataLoader(data, 10, epochs=1)] == [10, 10, 4]
    assert [len(batch["label"]) for batch in jl.DataLoader(data, 10, epochs=1, drop_last=True)] == [10, 10]


def test_an_array_is_a_dataset_of_its_rows():
    table = np.arange(12, dtype=np.uint8).reshape(6, 2)
    for data in (table, jax.numpy.asarray(table)):
        np.testing.assert_array_equal(jl.DataLoader(data, 4).batch(1), table[[4, 5, 0, 1]], strict=True)


def test_hugging_face_is_read_a_batch_at_a_time():
    sizes = []

    def count(batch):
        sizes.append(len(batch["label"]))
        return batch

    jl.DataLoader(hugging_face().with_transform(count), 8).batch(1)
    assert sizes == [8]


def test_a_sequential_epoch_equals_pytorchs_own(torch):
    data = torch.utils.data.TensorDataset(torch.arange(70.0).reshape(10, 7), torch.arange(10))
    ours = jl.DataLoader(data, 4, epochs=1, collate=jl.default_collate)
    for mine, theirs in zip(ours, torch.utils.data.DataLoader(data, 4), strict=True):
        assert [leaf.tolist() for leaf in mine] == [leaf.tolist() for leaf in theirs]


def test_tensors_from_a_pytorch_collator_reach_the_devices(torch):
    data = [torch.arange(1, length) for length in (2, 4)]
    batch = jl.DataLoader(data, 2, collate=lambda rows: torch.nn.utils.rnn.pad_sequence(rows, True)).batch(0)
    assert isinstance(batch, jax.Array)
    assert batch.tolist() == [[1, 0, 0], [1, 2, 3]]


def test_a_mapping_from_a_transformers_collator_reaches_the_devices():
    from transformers import BatchEncoding

    def collate(rows):
        return BatchEncoding({"input_ids": np.array([row["ids"] for row in rows])})

    ids = jl.DataLoader(ROWS, 2, collate=collate).batch(0)["input_ids"]
    assert isinstance(ids, jax.Array)
    assert ids.tolist() == [[0, 1, 2], [1, 2, 3]]


def test_a_filtered_grain_dataset_is_refused_where_it_has_a_gap():
    data = grain.MapDataset.range(8).filter(lambda i: i != 5)
    loader = jl.DataLoader(data, 4)
    assert loader.batch(0).tolist() == [0, 1, 2, 3]
    with pytest.raises(jl.DataError, match="filter"):
        loader.batch(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: hugging_face().to_iterable_dataset(),
        lambda: datasets.DatasetDict(train=hugging_face()),
        lambda: grain.MapDataset.source(ROWS).to_iter_dataset(),
        lambda: itertools.count(),
    ],
    ids=["hugging face stream", "splits", "grain stream", "iterator"],
)
def test_what_has_no_random_access_is_refused_when_the_loader_is_built(make):
    with pytest.raises(TypeError):
        jl.DataLoader(make(), 2)


def test_our_datasets_are_sources_for_grain_and_hold_the_same_rows():
    data = jl.TokenDataset(range(9), context_len=2, stride=2)
    batch = grain.MapDataset.source(data).batch(4)[0]
    assert batch.labels.tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]

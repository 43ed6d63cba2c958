"""The contract of `Source`, over every source."""

import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxloader as jl
from jaxloader.datasets.base import schema_of, source_of
from jaxloader.datasets.rows import strip_prefix, widen
from jaxloader.spans import Span
from tests.batches import assert_same, corpus_of

SIZES = [5, 1, 30, 0, 12, 7, 19, 2, 9]
DOCUMENTS = [[10 * number + at % 7 + 1 for at in range(size)] for number, size in enumerate(SIZES)]
RECORDS = [
    {"prompt": "ab"[: n % 3], "response": "c" * n, "chosen": "d" * n, "rejected": "ee"} for n in range(1, 9)
]


def scored(data):
    return data.with_columns(score=np.arange(len(data)) + 0.5)


def weighted(data):
    return data.with_columns(score=[np.arange(length) + 0.5 for length in data.lengths])


def corpus(masked=False):
    mask = np.arange(sum(SIZES)) % 3 > 0 if masked else None
    return corpus_of(DOCUMENTS, mask).with_columns(score=np.arange(len(SIZES)) + 0.5)


def texts(kind, *keys):
    records = [{"prompt": "q" + record["prompt"], **{key: record[key] for key in keys}} for record in RECORDS]
    return scored(kind(records, "bytes", 16, template=operator.attrgetter("instruction"), pad_id=3))


def examples(labels=lambda ids: ids):
    return scored(
        jl.ExampleDataset([{"input_ids": d, "labels": labels(d)} for d in DOCUMENTS if 1 < len(d) < 17], 16)
    )


DATASETS = {
    "windows": lambda: jl.TokenDataset(corpus(), 16, 3),
    "windows isolated by ends": lambda: jl.TokenDataset(corpus(), 16, 16, isolate_documents=True),
    "windows isolated by id": lambda: jl.TokenDataset(corpus(True), 16, 5, isolate_documents=True, bos_id=21),
    "windows scored once": lambda: jl.TokenDataset(corpus(), 16, 10, score_once=True),
    "windows of a selection": lambda: jl.TokenDataset(corpus(True).select([6, 2, 3, 2, 0]), 16, 7),
    "examples": examples,
    "examples with other labels": lambda: examples(lambda ids: [token + 70_000 for token in ids]),
    "packed examples": lambda: jl.pack(examples()),
    "packed examples with other labels": lambda: jl.pack(examples(lambda ids: [token + 50 for token in ids])),
    "documents in pieces": lambda: jl.ExampleDataset(corpus(True), 16, on_overflow="split"),
    "packed documents": lambda: jl.pack(jl.ExampleDataset(corpus(), 16, on_overflow="split")),
    "joined examples": lambda: jl.concat([examples(), examples().select([2, 0])]),
    "examples with a value for each token": lambda: weighted(examples()),
    "packed examples with a value for each token": lambda: jl.pack(weighted(examples())),
    "alpaca": lambda: texts(jl.AlpacaDataset, "response"),
    "pairs": lambda: texts(jl.PreferenceDataset, "chosen", "rejected"),
    "packed pairs": lambda: jl.pack(texts(jl.PreferenceDataset, "chosen", "rejected")),
    "prompts": lambda: texts(jl.PromptDataset),
}
pytestmark = pytest.mark.filterwarnings("ignore:Of .* (records|documents)", "ignore:The labels of")


@pytest.fixture(scope="module", params=DATASETS)
def source(request):
    return source_of(DATASETS[request.param]())


@pytest.fixture(scope="module", params=DATASETS)
def data(request):
    return DATASETS[request.param]()


def read(source, indices):
    return source.rows(np.array(indices, np.int64), list(source.columns))


def test_a_read_of_many_rows_equals_reads_of_one(source):
    indices = np.random.default_rng(0).integers(0, len(source), 40)
    together = read(source, indices)
    for slot, index in enumerate(indices):
        assert_same(
            widen({name: c[slot : slot + 1] for name, c in together.items()}),
            widen(read(source, [index])),
        )


def test_every_read_has_the_schema_of_an_empty_one(source):
    form = {name: (c.shape[1:], c.dtype) for name, c in schema_of(source, list(source.columns)).items()}
    for indices in ([], [0], [len(source) - 1], range(len(source))):
        rows = read(source, indices)
        assert {name: (c.shape[1:], c.dtype) for name, c in rows.items()} == form
        assert all(len(c) == len(indices) and c.flags.c_contiguous for c in rows.values())
    assert not strip_prefix(schema_of(source), "columns")


def test_rows_are_fresh(source):
    every = range(len(source))
    expected = jax.tree.map(np.copy, widen(read(source, every)))
    for column in read(source, every).values():
        column[:] = 1
    assert_same(widen(read(source, every)), expected)


def test_a_pickled_source_is_the_same_on_any_thread(source):
    copy, every = pickle.loads(pickle.dumps(source)), range(len(source))
    assert len(copy) == len(source) and copy.fingerprint() == source.fingerprint() and not copy.remote
    with ThreadPoolExecutor(4) as pool:
        for rows in pool.map(lambda _: read(copy, every), range(8)):
            assert_same(widen(rows), widen(read(source, every)))


def test_a_source_describes_itself_in_plain_values(source):
    assert all(type(value) in (str, int, bool, type(None)) for value in source.fingerprint().values())
    spans = [span for index in range(len(source)) for span in source.spans(index)]
    assert len(spans) >= len(source) - 1 and all(isinstance(span, Span) for span in spans)


def test_the_mean_row_and_the_padding_agree_with_the_rows(data):
    batch = jl.DataLoader(data, len(data), columns=["length", "score"]).host_batch(0)
    real, learned = source_of(data).row_tokens()
    assert real == pytest.approx(batch.columns["length"].mean())
    if learned is not None:
        sides = [] if isinstance(batch, jl.Prompts) else batch if isinstance(batch, jl.Pair) else [batch]
        # Windows that overlap, or end early, see some tokens more often than others.
        slack = 0.1 * isinstance(data, jl.TokenDataset)
        assert learned == pytest.approx(sum(side.loss_mask.sum() for side in sides) / len(data), slack + 1e-9)
    if isinstance(batch, jl.Batch) and batch.columns["score"].ndim == 2:
        assert ((batch.columns["score"] != 0) == (np.arange(16) < batch.columns["length"][:, None])).all()


@pytest.mark.slow
def test_a_device_widens_rows_as_the_host_does(data):
    rows = read(source_of(data), range(len(data)))
    rows["columns.score"] = rows["columns.score"].astype(np.float32)
    assert_same(jax.jit(widen)(rows), widen(rows))


def test_blocks_have_the_form_that_their_program_is_compiled_for(data):
    """Otherwise the host would go on widening them, rightly but slowly."""
    for given in (data, jl.mix({"a": data, "b": data}, {"a": 1, "b": 1})):
        for columns in (None, ["length", "key", "score"]):
            reader = jl.DataLoader(given, 3, columns=columns)._reader
            read, expected = (
                {name: (c.shape[1:], c.dtype) for name, c in rows.items()}
                for rows in (reader.read(range(2)).content, reader.schema)
            )
            assert read == expected


def test_a_row_is_the_same_in_a_mixture_with_every_other_kind(data):
    kind = type(data[0])
    others = {name: other for name, make in DATASETS.items() if type((other := make())[0]) is kind}
    sources = others | {"this": data}
    weights = dict.fromkeys(others, 1) | {"this": len(others)}
    loader = jl.DataLoader(jl.mix(sources, weights), 2 * len(others), columns=["source", "index", "score"])
    batch = loader.host_batch(0)
    for slot in np.flatnonzero(batch.columns["source"] == loader.sources.index("this")):
        alone = jl.DataLoader(data, 1, columns=["score"]).host_batch(batch.columns["index"][slot])
        wanted, found = (dict(jax.tree.leaves_with_path(tree)) for tree in (alone, batch))
        for path, leaf in wanted.items():
            if leaf.ndim == found[path].ndim:
                assert found[path][slot].tolist() == leaf[0].tolist(), path
            else:
                assert set(found[path][slot]) - {0} <= {leaf[0]}

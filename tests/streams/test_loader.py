"""A stream in a loader: the form of its rows, its errors, and the loader's other features."""

import gc
import itertools
import json
import re
import threading
import warnings
import weakref

import jax
import numpy as np
import pytest

import jaxloader as jl
from tests.streams.support import (
    CONTEXT,
    Recording,
    drawn,
    numbered,
    numbers,
    one_row_each,
    said,
    tens,
    write,
    write_files,
)

PLAIN = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"


def from_list(chunks, build=one_row_each):
    return jl.stream(lambda number: chunks[number] if number < len(chunks) else None, build)


def by_chunk(*datasets):
    """A stream whose chunks are these datasets."""
    return from_list([[{"n": n}] for n in range(len(datasets))], lambda records: datasets[records[0]["n"]])


def examples(*lengths, **columns):
    records = [
        {"input_ids": list(range(10 * n + 1, 10 * n + 1 + length))} for n, length in enumerate(lengths)
    ]
    return jl.ExampleDataset(records, 8).with_columns(**columns)


def rows_of(*loaders):
    """Each real row of some finite loaders, as lists."""
    leaves = [map(np.asarray, jax.tree.leaves(batch)) for loader in loaders for batch in loader]
    return [[leaf.tolist() for leaf in row] for batch in leaves for row in zip(*batch, strict=True)]


# The rows.


def texts(n):
    return [f"{'tide ' * (i % 4)}{n}" for i in range(n, 2 * n + 3)]


KINDS = {
    "isolated windows": lambda n: jl.TokenDataset(
        jl.tokenize([{"text": text} for text in texts(n)], "bytes"), 8, 8, isolate_documents=True
    ),
    "windows scored once": lambda n: jl.TokenDataset(np.arange(20 + n), 8, 4, score_once=n > 0),
    "examples": lambda n: examples(3 + n, 9, 2),
    "labels that are not the next ids": lambda n: jl.ExampleDataset(
        [{"input_ids": [1, 2, 3, 4], "labels": [-100, 2, 3 + 5 * n, -100]}] * 2, 8
    ),
    "packed, ever more to a row": lambda n: jl.pack(examples(*[[9, 9], [5, 4, 5, 4], [2] * 11][n])),
    "prompts": lambda n: jl.PromptDataset([{"prompt": t} for t in texts(n)], "bytes", 24, template=PLAIN),
    "pairs": lambda n: jl.pack(
        jl.PreferenceDataset([{"prompt": "a", "chosen": t, "rejected": "no"} for t in texts(n)], "bytes", 400)
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_of_each_chunks_own_dataset(kind):
    datasets = list(map(KINDS[kind], range(3)))
    alone = [jl.DataLoader(data, 1, epochs=1, prefetch=0) for data in datasets]
    total = sum(map(len, datasets))
    assert rows_of(jl.DataLoader(by_chunk(*datasets), total, epochs=1)) == rows_of(*alone)


def test_a_later_chunk_may_have_wider_ids_also_in_a_mixture():
    data = from_list([[{"n": 5}], [{"n": 70_000}]])
    assert drawn(jl.DataLoader(data, 2, epochs=1)) == [5, 70_000]
    mixture = jl.mix({"a": data, "b": one_row_each([{"n": 1}])}, {"a": 1, "b": 1})
    assert sorted(numbers([next(iter(jl.DataLoader(mixture, 4)))])) == [1, 1, 5, 70_000]


def test_an_unpacked_chunk_may_follow_a_packed_one():
    batch = jl.DataLoader(by_chunk(jl.pack(examples(5, 5)), examples(4)), 2).host_batch(0)
    assert batch.segment_ids.tolist() == [[1, 1, 1, 1, 2, 2, 2, 2], [1, 1, 1, 0, 0, 0, 0, 0]]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_step_has_segment_ids_if_it_draws_from_a_packed_chunk(mixed):
    plain, packed = examples(*[4] * 7, score=range(7)), jl.pack(examples(*[5] * 4, score=[1, 2, 3, 4]))
    data = by_chunk(plain, packed, plain, plain)
    if mixed:
        data = jl.mix({"a": data, "b": plain}, {"a": 1, "b": 1})
    loader = jl.DataLoader(data, 4 if mixed else 2, columns=["score"])
    batches = list(itertools.islice(loader, 10))
    assert [step for step, batch in enumerate(batches) if batch.segment_ids is not None] == [3, 4]
    assert rows_of(batches) == rows_of(map(loader.host_batch, range(10)))
    rows = rows_of(batches[3:5])
    assert all(row in rows for row in rows_of(jl.DataLoader(packed, 2, epochs=1, columns=["score"])))
    assert [len(stack.inputs) for stack in itertools.islice(loader.stacked(4), 3)] == [3, 2, 4]


@pytest.mark.parametrize("finish", [lambda data: data, jl.pack])
def test_a_column_with_a_value_for_each_token_goes_through_a_stream(finish):
    def build(records):
        kept = [
            {"input_ids": [r["n"]] * (size := 2 + r["n"] % 5), "top": np.full((size, 3), r["n"] / 4)}
            for r in records
        ]
        return finish(jl.ExampleDataset(kept, 8, keep=["top"]))

    for batch in itertools.islice(jl.DataLoader(jl.stream(tens, build), 6, shuffle=True, columns=["top"]), 8):
        expected = np.where(batch.labels >= 0, batch.labels / 4, 0)
        assert np.array_equal(batch.columns["top"], np.stack([expected] * 3, -1))


def test_packed_chats_are_learned_once_each_and_give_each_warning_once(tmp_path):
    def chat(n):
        answer = f"<{n}>" + "!" * (200 if n % 7 == 0 else n % 20)
        return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]}

    def build(records):
        return jl.pack(jl.ChatDataset(records, "bytes", 128, template="chatml"))

    data = jl.stream(write(tmp_path / "chats.jsonl", list(map(chat, range(150)))), build, buffer=2**13)
    with pytest.warns(UserWarning) as caught:
        labels = np.concatenate([batch.labels for batch in jl.DataLoader(data, 8, shuffle=True, epochs=1)])
    learned = bytes(labels[(labels >= 0) & (labels < 256)].tolist()).decode()
    assert sorted(map(int, re.findall(r"<(\d+)>", learned))) == list(range(150))
    assert ["context_len" in str(warning.message) for warning in caught].count(True) == 1 and len(caught) <= 2


@pytest.mark.parametrize("record", [b"a/b", "a/b"])
def test_a_function_may_return_raw_records_for_build_to_parse(record):
    given = []
    jl.DataLoader(from_list([[record]], lambda records: given.extend(records) or examples(3)), 1)
    assert given == [record]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda: jl.ExampleDataset([{"input_ids": [1, 2]}], 16), "context_len"),
        (lambda: examples(3, score=[1]), "columns"),
        (lambda: jl.PromptDataset([{"prompt": "a"}], "bytes", 8, template=PLAIN), "prompts"),
    ],
)
def test_chunks_must_agree(later, message):
    with pytest.raises(jl.DataError, match=f"chunk 1.*{message}"):
        jl.DataLoader(by_chunk(examples(3), later()), 2).host_batch(0)


def test_a_column_keeps_the_dtype_of_the_first_chunk():
    def scores(*values):
        data = by_chunk(*(examples(3, score=[value]) for value in values))
        return jl.DataLoader(data, len(values), columns=["score"]).host_batch(0).columns["score"]

    assert scores(1, 2.0, True).dtype == np.int32 and scores(1, 2.0, True).tolist() == [1, 2, 1]
    assert scores(0.5, 3).dtype == np.float32 and scores(0.5, 3).tolist() == [0.5, 3]
    for first, later in (
        (1, 0.5),
        (1, 2**31),
        (True, 2),
        (1, np.nan),
        (0.5, 1e300),
        (0.5, 2**24 + 1),
        (1, "a"),
    ):
        with pytest.raises(jl.DataError, match=r"chunk 1.*'score'"):
            scores(first, later)


def test_a_chunk_without_rows_is_passed_over():
    def build(records):
        return jl.TokenDataset(jl.tokenize([r for r in records if r["text"] != "drop"], "bytes"), 2, 3)

    chunks = [[], [{"text": "drop"}], [{"text": "ab"}], [{"text": ""}], [{"text": "cd"}], []]
    assert drawn(jl.DataLoader(from_list(chunks, build), 3, epochs=2)) == list(b"acac")


def test_a_long_run_of_chunks_without_rows_is_reported_once():
    def records(chunk):
        return numbered(chunk, chunk + 1) if chunk in (99, 320) else []

    loader = jl.DataLoader(jl.stream(records, one_row_each), 1)
    with pytest.warns(UserWarning, match="100 chunks from chunk 100 of the stream gave no rows") as caught:
        assert numbers([loader.host_batch(1)]) == [320]
    assert len(caught) == 1


@pytest.mark.parametrize("chunks", [[], [[], []], [[{"text": ""}]]])
def test_an_epoch_without_rows_is_an_error(chunks):
    with pytest.raises(jl.DataError, match="has no rows"):
        jl.DataLoader(from_list(chunks, lambda records: jl.TokenDataset(jl.tokenize(records, "bytes"), 8)), 2)


# Errors and warnings.


@pytest.mark.parametrize(
    "options", [{}, {"prefetch": 0}, {"workers": 2}, {"transform": lambda row, rng: row}]
)
def test_an_error_in_build_names_its_chunk_and_skips_nothing(options):
    failures = [KeyError("second"), KeyError("first")]

    def build(records):
        if records[0]["n"] == 20 and failures:
            raise failures.pop()
        return one_row_each(records)

    batches = iter(jl.DataLoader(jl.stream(tens, build), 5, **options))
    assert numbers(next(batches) for _ in range(4)) == list(range(20))
    for attempt in ("first", "second"):
        with pytest.raises(KeyError, match=attempt) as raised:
            next(batches)
        assert said(raised.value).count("chunk 2") == 1 and batches.get_state()["step"] == 4
    assert numbers(next(batches) for _ in range(4)) == list(range(20, 40))


def test_making_a_loader_raises_the_first_chunks_errors():
    with pytest.raises(TypeError, match="one of jaxloader's datasets, not list"):
        jl.DataLoader(jl.stream(tens, list), 2)
    with pytest.raises(RuntimeError, match=r"StopIteration.*chunk 0"):
        jl.DataLoader(jl.stream(tens, lambda records: next(iter(()))), 2)


def test_a_build_that_is_not_deterministic_is_noticed_when_a_chunk_is_built_again():
    calls = iter(range(100))
    loader = jl.DataLoader(jl.stream(tens, lambda records: one_row_each([{"n": next(calls)}])), 1)
    loader.host_batch(20)
    with pytest.raises(jl.DataError, match="chunk 3 of the stream again"):
        loader.host_batch(3)


@pytest.fixture
def damaged(tmp_path):
    lines = [json.dumps(record).encode() + b"\n" for record in numbered(0, 100)]
    lines[40], lines[70] = b'{"n": 40, "text": "cut\n', b"[1, 2]\n"
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    return tmp_path / "a.jsonl", len(b"".join(lines[:40]))


def test_a_bad_record_is_named_by_its_byte_offset(damaged):
    path, offset = damaged
    with pytest.raises(jl.DataError, match=rf"chunk \d+.*a.jsonl, byte {offset}: ") as raised:
        drawn(jl.DataLoader(jl.stream(path, one_row_each, buffer=2**16), 8, epochs=1))
    assert 'on_error="skip"' in said(raised.value)


def test_bad_records_can_be_skipped_with_one_warning(damaged):
    with pytest.warns(UserWarning, match="skips records") as caught:
        data = jl.stream(damaged[0], one_row_each, buffer=2**12, on_error="skip")
        rows = drawn(jl.DataLoader(data, 8, shuffle=True, epochs=2))
    assert len(caught) == 1 and sorted(rows) == sorted([n for n in range(100) if n not in (40, 70)] * 2)


def test_a_file_that_fails_for_a_while_loses_nothing(tmp_path):
    folder = write_files(tmp_path, files=2, each=20)
    batches = iter(jl.DataLoader(jl.stream(folder, one_row_each, buffer=2**12), 4, epochs=1, prefetch=0))
    write(folder / "part1.jsonl", numbered(0, 5))
    rows = []
    with pytest.raises(jl.DataError, match=r"chunk \d+.*part1.jsonl had .* bytes"):
        for batch in batches:
            rows += numbers([batch])
    write(folder / "part1.jsonl", numbered(20, 40))
    assert rows + numbers(batches) == list(range(40))


def test_a_cut_parquet_file_is_an_error_even_when_records_may_be_skipped(tmp_path):
    path = write(tmp_path / "a.parquet", numbered(0, 100))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(jl.DataError, match=r"a.parquet.*damaged"):
        jl.DataLoader(jl.stream(path, one_row_each, buffer=2**14, on_error="skip"), 4)


def test_each_kind_of_warning_is_given_once():
    def build(records):
        too_long = [
            {"input_ids": [1] * (20 + record["n"])} for record in records[: 1 + records[0]["n"] // 10]
        ]
        if records[0]["n"] >= 30:
            jl.TokenDataset([1, 2, 3], 2, eos_id=1)
        return jl.ExampleDataset([*too_long, {"input_ids": [1, 2]}], 8)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        jl.DataLoader(jl.stream(tens, build), 30).host_batch(0)
    assert ["eos_id" in str(warning.message) for warning in caught] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"inputs": [{"text": "a"}]}, TypeError),
        ({"inputs": "no/such/folder"}, FileNotFoundError),
        ({"build": None}, TypeError),
        ({"buffer": 0}, ValueError),
        ({"buffer": 1e6}, TypeError),
        ({"on_error": "ignore"}, ValueError),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error):
    with pytest.raises(error):
        jl.stream(**{"inputs": tens, "build": one_row_each} | arguments)


@pytest.mark.parametrize(
    "use",
    [
        lambda data: jl.DataLoader(data, 2).find(0),
        lambda data: jl.DataLoader(data, 2).search([1, 1], steps=10),
        lambda data: jl.DataLoader(data, 2).epoch(1),
        lambda data: jl.DataLoader(data, 2).to_grain(),
        lambda data: jl.DataLoader(data, 2).on_device(),
        lambda data: jl.DataLoader(data, 2, sampler=jl.block_shuffle()),
        lambda data: jl.DataLoader(data, 2, columns=["index"]),
        lambda data: jl.DataLoader(jl.mix({"a": data}, {"a": 1}), 2).to_grain(),
        lambda data: jl.split(data, 0.5),
    ],
)
def test_what_needs_random_access_is_refused(use):
    with pytest.raises((TypeError, ValueError), match=r"(?s)stream.*tokenize"):
        use(jl.stream(tens, one_row_each))


# Threads and memory.


def test_the_next_chunk_is_built_while_one_is_drawn_from():
    built = [threading.Event() for _ in range(3)]

    def records(chunk):
        built[chunk].set()
        return numbered(0, 5_000)

    batches = iter(jl.DataLoader(jl.stream(records, one_row_each), 2, prefetch=2))
    assert built[0].is_set() and not built[1].is_set()
    next(batches)
    assert built[1].wait(60) and not built[2].is_set()


@pytest.mark.parametrize("ending", ["closed", "dropped", "used up", "failed"])
def test_the_thread_that_builds_chunks_ends_with_its_iterator_without_a_garbage_collection(ending):
    def chunk(number):
        if number == 3 and ending == "failed":
            raise KeyError
        return tens(number) if number < 3 else None

    before = set(threading.enumerate())
    batches = iter(
        jl.DataLoader(jl.stream(chunk, one_row_each), 8, epochs=None if ending == "dropped" else 1)
    )
    gc.disable()
    try:
        next(batches)
        [builder] = [each for each in set(threading.enumerate()) - before if each.name == "jaxloader stream"]
        if ending == "closed":
            batches.close()
        elif ending == "dropped":
            del batches
        elif ending == "used up":
            list(batches)
        else:
            with pytest.raises(KeyError):
                list(batches)
        builder.join(20)
        assert not builder.is_alive()
    finally:
        gc.enable()


def test_without_prefetch_every_chunk_is_built_by_the_caller():
    threads = set()
    data = jl.stream(tens, lambda records: threads.add(threading.current_thread()) or one_row_each(records))
    batches = iter(jl.DataLoader(data, 8, prefetch=0))
    assert numbers(next(batches) for _ in range(5)) == list(range(40))
    assert threads == {threading.current_thread()}


def test_only_a_few_chunks_stay_in_memory():
    alive = []

    def build(records):
        alive.append(weakref.ref(ids := np.zeros(50, np.uint16)))
        return jl.TokenDataset(ids, CONTEXT, CONTEXT + 1)

    loader = jl.DataLoader(jl.stream(tens, build), 4)
    loader.host_batch(500)
    gc.collect()
    assert len(alive) == 201 and 1 < sum(ids() is not None for ids in alive) <= 5


# The loader's other features.


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"transform": lambda row, rng: row}])
@pytest.mark.parametrize("count", [24, 27])
def test_a_finite_loader_ends_as_any_other(count, options, drop_last):
    records = numbered(0, count)
    streamed, plain = (
        jl.DataLoader(data, 8, epochs=2, drop_last=drop_last, columns=["source", "length"], **options)
        for data in (from_list([records[:10], records[10:]]), one_row_each(records))
    )
    batches = iter(streamed)
    assert rows_of(batches) == rows_of(plain)
    assert next(batches, None) is None and batches.step == len(plain)
    assert streamed.usage(99)["main"].rows == plain.usage(99)["main"].rows
    with pytest.raises(IndexError, match=f"has {len(plain)} steps"):
        streamed.batch(len(plain))
    with pytest.raises(TypeError, match="stream"):
        len(streamed)
    assert "Stream(" in repr(streamed)


def test_mixtures_stages_skip_transform_and_keys_work_as_with_a_dataset():
    def loader(data):
        other = one_row_each([{"n": 999}])
        weights = jl.stages({0: {"a": 1, "b": 1}, 4: {"a": 3, "b": 1}})
        return jl.DataLoader(
            jl.mix({"a": data, "b": other}, weights),
            jl.stages({0: 8, 6: 16}),
            skip={2: 3},
            columns=["source", "key"],
            transform=lambda row, rng: row.replace(inputs=row.inputs + rng.integers(9)),
            sharding=jax.sharding.Mesh(jax.devices("cpu"), "data"),
        )

    streamed, plain = loader(jl.stream(tens, one_row_each)), loader(one_row_each(numbered(0, 200)))
    batches = iter(streamed)
    assert rows_of(next(batches) for _ in range(9)) == rows_of(map(plain.host_batch, range(9)))
    assert streamed.usage(9)["a"].rows == plain.usage(9)["a"].rows
    assert streamed.usage(9)["b"] == plain.usage(9)["b"] and "-" in repr(streamed.usage(9))


def test_a_stream_must_agree_with_the_other_sources_of_a_mixture():
    data = jl.stream(tens, one_row_each)
    with pytest.raises(ValueError, match="context_len"):
        jl.DataLoader(jl.mix({"a": data, "b": examples(3)}, {"a": 1, "b": 1}), 2)


def test_a_stream_can_be_mixed_with_a_dataset_of_ones_own():
    rows = one_row_each([{"n": 999}])
    mixture = jl.mix({"a": jl.stream(tens, one_row_each), "b": [rows[0]]}, {"a": 1, "b": 1})
    batches = iter(jl.DataLoader(mixture, 8))
    assert sorted(numbers(next(batches) for _ in range(3))) == [*range(12), *[999] * 12]


def test_stacks_hold_consecutive_steps_and_end_with_the_stream():
    loader = jl.DataLoader(from_list([numbered(0, 10), numbered(10, 38)]), 4, epochs=1)
    stacks = list(loader.stacked(4))
    assert [len(stack.inputs) for stack in stacks] == [4, 4, 2]
    assert numbers(jax.tree.map(lambda leaf: leaf.reshape(-1, CONTEXT), stacks)) == list(range(38))
    assert len(loader.stacked(4).batch(8).inputs) == 2


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".jsonl.gz"])
@pytest.mark.parametrize("kind", ["text", "examples"])
def test_explain_finds_the_records_that_build_passed_on(tmp_path, suffix, kind):
    records = [{"n": n, "text": chr(40 + n) * 4, "input_ids": [40 + n] * 5} for n in range(80)]
    path = write(tmp_path / f"a{suffix}", records, row_group_size=9)

    def build(records):
        kept = [record for record in records if record["n"] % 3]
        return (
            jl.TokenDataset(jl.tokenize(kept, "bytes"), 4, 5)
            if kind == "text"
            else jl.ExampleDataset(kept, 4)
        )

    loader = jl.DataLoader(jl.stream(path, build, buffer=2**14), 60, shuffle=True)
    explanation = loader.explain(0)
    assert [row.epoch for row in explanation] == [0] * 53 + [1] * 7
    for row, first_id in zip(explanation, numbers([loader.host_batch(0)]), strict=True):
        unit, number = re.fullmatch(rf".*a{suffix}(:|, byte |, record )(\d+)", row.spans[0].origin).groups()
        if unit == ", byte ":
            assert json.loads(path.read_bytes()[int(number) :].splitlines()[0])["n"] == first_id - 40
        else:
            assert int(number) - (unit == ":") == first_id - 40


def test_iterating_builds_each_chunk_once_even_if_a_step_spans_many():
    build = Recording()
    assert numbers(jl.DataLoader(from_list([[r] for r in numbered(0, 90)], build), 16, epochs=1)) == list(
        range(90)
    )
    assert build.chunks == [[n] for n in range(90)]

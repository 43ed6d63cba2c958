"""Which records each chunk gets, and the order of its rows."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import jaxloader as jl
from tests.pages import ROOT, examples
from tests.streams.support import Recording, drawn, numbered, numbers, one_row_each, tens, write, write_files

FORMATS = [".jsonl", ".parquet", ".jsonl.gz", ".csv", ".json"]


@pytest.fixture(scope="module")
def stream_spec(spec):
    names = dict(vars(spec))
    for _, code in examples(ROOT / "docs/reference/streams.md"):
        exec(code, names)
    return SimpleNamespace(**names)


def ranges_of(folder, buffer):
    """The records of each byte range, found by reading whole files."""
    size, ranges = max(1, buffer // 512), []
    for path in sorted(folder.iterdir()):
        records, own = jl.load_records(path), [[] for _ in range(0, path.stat().st_size, size)]
        starts = [0] * len(records)
        if path.suffix == ".jsonl":
            starts = itertools.accumulate(map(len, path.read_bytes().splitlines(True)), initial=0)
        elif path.suffix == ".parquet":
            footer = pq.read_metadata(path)
            groups = map(footer.row_group, range(footer.num_row_groups))
            starts = [group.column(0).data_page_offset for group in groups for _ in range(group.num_rows)]
        for record, start in zip(records, starts, strict=False):
            own[start // size].append(record)
        ranges += own
    return ranges


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("buffer", [6_000, 200_000])
def test_chunks_and_rows_follow_the_specification(tmp_path, stream_spec, seed, buffer):
    for number, suffix in enumerate(FORMATS):
        write(tmp_path / f"part{number}{suffix}", numbered(60 * number, 60 * number + 60), row_group_size=7)
    ranges, build = ranges_of(tmp_path, buffer), Recording()
    chunks = [
        [int(record["n"]) for record in chunk]
        for epoch in range(2)
        for chunk in stream_spec.chunks(ranges, buffer, seed, epoch)
    ]
    rows = [
        chunk[i] for index, chunk in enumerate(chunks) for i in stream_spec.row_order(len(chunk), seed, index)
    ]
    data = jl.stream(tmp_path, build, buffer=buffer)
    assert drawn(jl.DataLoader(data, 50, shuffle=seed is not None, seed=seed or 0, epochs=2)) == rows
    assert build.chunks == chunks


def test_golden_vectors(tmp_path):
    """These are a released format. Never change them."""
    folder = write_files(tmp_path, files=2, each=150)
    loader = jl.DataLoader(jl.stream(folder, one_row_each, buffer=2**14), 8, shuffle=True, seed=7, prefetch=0)
    assert numbers(map(loader.host_batch, [0, 20, 40])) == [
        *(239, 39, 281, 64, 230, 61, 253, 296),
        *(62, 44, 189, 261, 241, 78, 245, 89),
        *(242, 297, 22, 99, 49, 66, 91, 193),
    ]
    batches = iter(loader)
    batches.seek(2)
    assert batches.get_state()["sources"]["main"] == {
        "rows": None,
        "fingerprint": {"list of file sizes": "34698f737f4e2d45 (files: 2, bytes: 23879)", "buffer": 16384},
        "stream": {
            "chunks": [
                [7, 0],
                [8, 0, 23, 1, 1, 4, 1, 7, 1, 17, 1, 18, 1, 20, 1, 22, 1],
                [11, 0, 33, 23, 1, 25, 1, 26, 1, 27, 1, 29, 1, 30, 1, 31, 1, 32, 1],
            ],
            "fingerprint": {
                "corpus": "55:89903c9159bc43791bf0b52801ed2c54",
                "context_len": 4,
                "stride": 5,
                "isolate_documents": None,
            },
        },
    }
    from_function = jl.DataLoader(jl.stream(tens, one_row_each), 12, shuffle=True, seed=7)
    assert numbers([from_function.host_batch(0)]) == [6, 8, 2, 3, 7, 4, 0, 9, 5, 1, 19, 17]


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_record_and_every_row_comes_once_an_epoch(tmp_path, suffix):
    build = Recording()
    data = jl.stream(write_files(tmp_path, suffix, each=100), build, buffer=2**14)
    rows = numbers(jl.DataLoader(data, 64, shuffle=True, epochs=2))
    given = list(itertools.chain(*build.chunks))
    for order in (rows, given):
        assert sorted(order[:300]) == sorted(order[300:]) == list(range(300))
        assert order[:300] != order[300:]


@pytest.mark.parametrize("suffix", FORMATS)
def test_without_shuffle_everything_is_in_order(tmp_path, suffix):
    data = jl.stream(write_files(tmp_path, suffix, each=50), one_row_each, buffer=2**13)
    assert drawn(jl.DataLoader(data, 32, epochs=1)) == list(range(150))


@pytest.mark.parametrize("buffer", [1, 2**12, 2**16])
@pytest.mark.parametrize(
    "layout",
    ["{}\r\n", "{}\n\n", "{} \n", "\ufeff", "no last line end", "long line", "indented later", "one record"],
)
def test_lines_are_neither_lost_nor_repeated_at_the_borders_of_ranges(tmp_path, layout, buffer):
    records = numbered(0, 1 if layout == "one record" else 12, padding=0)
    records[-1]["text"] = '}\n{"n": 99}' + "y" * 3000 * (layout == "long line")
    lines = [json.dumps(r, indent=1 if layout == "indented later" and r["n"] > 3 else None) for r in records]
    text = "".join(map((layout if "{}" in layout else "{}\n").format, lines))
    text = text.rstrip() if layout == "no last line end" else "\ufeff" * (layout == "\ufeff") + text
    (tmp_path / "a.jsonl").write_bytes(text.encode())
    given = []
    data = jl.stream(tmp_path, lambda chunk: given.extend(chunk) or one_row_each(chunk), buffer=buffer)
    drawn(jl.DataLoader(data, 16, shuffle=True, epochs=1))
    assert sorted(given, key=lambda record: record["n"]) == records


def test_a_line_that_looks_like_a_whole_file_of_records_stays_one_record(tmp_path):
    records = [{"n": n, "data": [{"text": "a"}, {"text": "b"}]} for n in range(20)]
    data = jl.stream(write(tmp_path / "a.jsonl", records), one_row_each, buffer=2**12)
    assert drawn(jl.DataLoader(data, 8, epochs=1)) == list(range(20))


def test_a_file_in_another_encoding_is_read_as_load_records_reads_it(tmp_path):
    records = numbered(0, 30)
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    (tmp_path / "a.jsonl").write_bytes(text.encode("utf-16"))
    (tmp_path / "b.jsonl").write_bytes(text.encode("cp1252"))
    given = []
    data = jl.stream(tmp_path, lambda chunk: given.extend(chunk) or one_row_each(chunk), buffer=2**14)
    with pytest.warns(UserWarning, match="Windows-1252"):
        drawn(jl.DataLoader(data, 64, epochs=1))
    assert given == records * 2


def test_the_order_does_not_depend_on_names_batch_size_or_threads(tmp_path):
    folder = write_files(tmp_path / "here", ".jsonl.gz", files=2, each=60)
    (other := tmp_path / "there").mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        shutil.copy(path, other / f"{number}.jsonl")

    def order(inputs, batch_size, **options):
        data = jl.stream(inputs, one_row_each, buffer=2**13)
        return numbers(jl.DataLoader(data, batch_size, shuffle=True, epochs=1, **options))

    assert (
        order(folder, 8)
        == order(other, 24, prefetch=0)
        == order(folder, 8, workers=3)
        != order(folder, 8, seed=1)
    )


def test_chunks_start_small_and_grow_by_a_quarter_in_the_first_epoch_only(tmp_path):
    write(tmp_path / "a.jsonl", [{"n": n, "text": "x" * 76} for n in range(8_000)])  # 100 bytes each.
    build = Recording()
    drawn(jl.DataLoader(jl.stream(tmp_path, build, buffer=96_000), 4_000, shuffle=True, epochs=2))
    sizes = np.array(list(map(len, build.chunks)))
    last = int(np.searchsorted(sizes.cumsum(), 8_000))
    assert sizes[0] == 30 and np.allclose(sizes[1:16] / sizes[:15], 1.25, atol=0.03)
    assert set(sizes[16:last]) == set(sizes[last + 1 : -1]) == {960}


def test_chunks_are_measured_by_their_values_and_not_by_the_files_size(tmp_path):
    path = write(tmp_path / "a.parquet", [{"n": 0, "text": "é" * 5_000}] * 400, row_group_size=400)
    assert path.stat().st_size < 2**15
    build = Recording()
    drawn(jl.DataLoader(jl.stream(path, build, buffer=200_000), 400, epochs=1))
    assert len(build.chunks[0]) == 1 and max(map(len, build.chunks)) == 20


def test_a_full_chunk_comes_from_all_over_the_data(tmp_path):
    build = Recording()
    data = jl.stream(write_files(tmp_path, files=2, each=4_000), build, buffer=2**16)
    jl.DataLoader(data, 5_000, shuffle=True).host_batch(0)
    chunk = np.sort(max(build.chunks, key=len))
    assert np.count_nonzero(np.diff(chunk) > 1) > 400
    assert np.bincount(chunk // 1_000, minlength=8).min() > len(chunk) / 16


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".csv", ".parquet"])
def test_eight_files_that_are_read_from_the_front_share_each_chunk(tmp_path, suffix):
    build = Recording()
    data = jl.stream(
        write_files(tmp_path, suffix, files=12, each=100, row_group_size=100), build, buffer=2**15
    )
    jl.DataLoader(data, 200, shuffle=True).host_batch(0)
    assert all(len({n // 100 for n in chunk}) == 8 for chunk in build.chunks)


def test_a_functions_chunks_keep_their_order_and_their_rows_are_shuffled():
    data = jl.stream(lambda chunk: iter(tens(chunk)) if chunk < 3 else None, one_row_each)
    rows = drawn(jl.DataLoader(data, 8, shuffle=True, epochs=2))
    assert [n // 10 for n in rows] == [n // 10 for n in range(30)] * 2
    assert sorted(rows[:30]) == sorted(rows[30:]) == list(range(30)) != rows[:30] != rows[30:]


def test_a_function_may_return_a_file(tmp_path):
    files = sorted(write_files(tmp_path, each=5).iterdir())
    data = jl.stream(lambda chunk: files[chunk] if chunk < 3 else None, one_row_each)
    assert drawn(jl.DataLoader(data, 4, epochs=1)) == list(range(15))

"""Every way of saving the same records reads alike, and every way of damaging them is a DataError."""

import bz2
import csv
import gzip
import importlib
import io
import json
import lzma
import os
import pickle
import random
import sys
import tarfile
import tracemalloc
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxloader as jl
from jaxloader.records import iter_records, limits, read_content, stream_text
from tests.records.streaming import stream_records

pytestmark = pytest.mark.filterwarnings("error")
zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

RECORDS = [
    {"instruction": 'Say "hi"; then, stop', "input": "", "output": "two\nlines\tand a tab"},
    {"instruction": "Translate", "input": "café — 5 €", "output": " 007 "},
    {"instruction": "Keep", "input": "a\u2028b\x85c\x0cd\x00e", "output": "日本語 😀 \\n NA"},
]


def table(records, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), **options)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def parquet(records, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records) if isinstance(records, list) else records, file, **options)
    return file.getvalue()


WRITERS = {
    "json": json.dumps,
    "pretty": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "jsonl": lambda records: "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records),
    "jq": lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
    "wrapper": lambda records: json.dumps({"data": records}, indent=1),
    "csv": table,
    "semicolons": lambda records: table(records, delimiter=";", quoting=csv.QUOTE_ALL),
    "tsv": lambda records: table(records, delimiter="\t", lineterminator="\n"),
    "pipes": lambda records: table(records, delimiter="|"),
}
COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}


def saved(kind, records=RECORDS):
    return parquet(records, row_group_size=1000) if kind == "parquet" else WRITERS[kind](records).encode()


class Trickle(io.RawIOBase):
    """A pipe: it cannot seek, and gives a few bytes at a time."""

    def __init__(self, data):
        self.file = io.BytesIO(data)

    def read(self, size=-1):
        return self.file.read(min(size, 3))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "name", ["data", "data.json", "data.jsonl", "DATA.CSV", "data.tsv.gz", "data.parquet"]
)
def test_the_content_decides_the_format(load, kind, name):
    assert load(saved(kind), name) == RECORDS


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
def test_unicode_encodings_read_alike(load, kind, encoding, mark):
    records = RECORDS * 5 + RECORDS[:2] * 20
    assert load((mark + WRITERS[kind](records)).encode(encoding)) == records


@pytest.mark.parametrize("kind", ["pretty", "jsonl", "csv", "tsv"])
def test_windows_1252_loads_with_a_warning_at_the_callers_line(load, kind):
    with pytest.warns(UserWarning, match=r"line \d+ has the byte 0xE9.* Windows-1252") as caught:
        assert load(WRITERS[kind](RECORDS[:2]).encode("cp1252")) == RECORDS[:2]
    assert [warning.filename.endswith("conftest.py") for warning in caught] == [True]


def test_windows_1252_is_noticed_far_into_a_file(load):
    with pytest.warns(UserWarning, match="line 50001 "):
        assert load(b'{"text": "plain"}\n' * 50_000 + b'{"text": "caf\xe9"}')[-1] == {"text": "café"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text\nПривет, как твои дела\n".encode("cp1251"), "line 2: .* not UTF-8, UTF-16 or Windows-1252"),
        ("text\n今日はとても良い天気ですね\n".encode("shift_jis"), "line 2: .*Save the file as UTF-8"),
        (b"text\ncaf\xc3\xa9\ncaf\xe9\n", "line 3: the field 'text' holds the byte 0xE9"),
        (b'\xef\xbb\xbf{"text": "caf\xe9"}', "line 1: the field 'text' holds the byte 0xE9"),
        ('{"text": "a"}\n{"text": "b"}'.encode("utf-16")[:-1], "line 2: the UTF-16 text is cut off"),
    ],
)
def test_other_encodings_are_refused_and_not_garbled(load, content, message):
    with pytest.raises(jl.DataError, match=message):
        load(content)


@pytest.mark.parametrize("text", ["é", "╔═╗ ∑√∞ ไทย…", "cafÃ© â€™", "\x1b[31m±\x1b[0m ©®"])
def test_utf8_stays_utf8_however_odd_it_looks(sift, text):
    line = json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n"
    good, errors = sift(line * 3 + b'{"text": "\xe9"}\n')
    assert ([record["text"] for _, record in good], len(errors)) == ([text] * 3, 1)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_utf16_is_read_wherever_its_pairs_fall(encoding, shift):
    text = "a" * shift + "we 😀😀😀 go " * 11_000
    assert "".join(stream_text(io.BytesIO(text.encode(encoding)), "book")) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(
    "text", ["Здравствуйте, уважаемые коллеги\n", "日本語の文です, 1 2\n", "一二三 and so on\n"]
)
def test_unmarked_wide_text_may_begin_in_any_script(encoding, text):
    assert "".join(stream_text(io.BytesIO((text * 50).encode(encoding)), "book")) == text * 50


@pytest.mark.parametrize("piece", [b"id\x01some text\x01more\n", b"twelve chars\0\0", b"a line\x1f"])
def test_text_full_of_control_codes_is_not_taken_for_utf16(piece):
    with pytest.raises(jl.DataError, match="not text"):
        list(stream_text(io.BytesIO(piece * 100), "book"))
    assert "".join(stream_text(io.BytesIO(b"\xef\xbb\xbf" + piece * 100), "book")) == piece.decode() * 100


def test_no_real_token_file_passes_for_text(reference_data):
    paths = [path for path in (reference_data / "tokens").iterdir() if path.suffix != ".metadata"]
    for path in paths:
        with pytest.raises(jl.DataError, match="not text"):
            list(stream_text(io.BytesIO(path.read_bytes()), "ids"))
    assert len(paths) > 10


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Привет, как дела"), ("cp1253", "Καλημέρα σας φίλοι"), ("cp1256", "مرحبا بكم جميعا")],
)
def test_another_script_is_refused_even_amid_much_english(load, encoding, text):
    record = {"instruction": "Please translate these words into English", "input": text, "output": "Hello"}
    with pytest.raises(jl.DataError, match="not UTF-8, UTF-16 or Windows-1252"):
        load(WRITERS["jsonl"]([record] * 20).encode(encoding))


@pytest.mark.parametrize(
    "text", ["été déjà à où", "“it’s” — so…", "±3° ½ × 5 € © ®", "„Größe“ süß", "¿Qué? ¡Sí!", "AÇÃO É", "• a"]
)
@pytest.mark.parametrize("count", [1, 40])
def test_western_text_is_read_as_windows_1252(load, text, count):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert load(WRITERS["jsonl"]([{"text": text}] * count).encode("cp1252")) == [{"text": text}] * count


def test_utf8_long_after_a_stray_byte_is_not_read_as_windows_1252(load):
    with pytest.warns(UserWarning), pytest.raises(jl.DataError, match="mixes encodings: line 2 "):
        load(b"text\ncaf\xe9\n" + (b"a" * 999 + b"\n") * 1000 + "café\n".encode())


@pytest.mark.parametrize("kind", ["json", "jsonl", "csv", "parquet"])
@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS.values()], ids=["plain", *COMPRESSORS])
def test_compressed_files_and_pipes_read_alike(load, kind, compress):
    data = saved(kind)
    assert load(compress(data)) == RECORDS
    assert load(gzip.compress(compress(data))) == RECORDS
    assert load(compress(data[:50]) + compress(b"") + compress(data[50:])) == RECORDS
    assert [record for record, _ in stream_records(Trickle(compress(data)), "pipe")] == RECORDS


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_decompression_is_exact_across_chunks(kind):
    data = random.Random(0).randbytes(300_000) + bytes(2_000_000)
    file = io.BytesIO(COMPRESSORS[kind](data) * 2)
    assert b"".join(read_content(file, "data").blocks) == data * 2
    assert not file.closed


@pytest.mark.parametrize("kind", ["gzip", "bzip2", "xz"])
@pytest.mark.parametrize("zeros", [4, 300_000])
def test_streams_may_be_padded_with_zeros(load, kind, zeros):
    assert load((COMPRESSORS[kind](saved("jsonl")) + bytes(zeros)) * 2) == RECORDS * 2


def test_text_may_begin_like_bzip2(load):
    assert load("BZh9,text\n1,a\n") == [{"BZh9": "1", "text": "a"}]


def test_zstd_may_begin_with_a_skippable_frame(load):
    assert load(b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd.compress(saved("jsonl"))) == RECORDS


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_cut_off_or_altered_compressed_file_is_refused_even_when_skipping(sift, kind):
    data = COMPRESSORS[kind](saved("jsonl"))
    for size in range(10, len(data)):
        with pytest.raises(jl.DataError, match=f"{kind} data is cut off"):
            sift(data[:size])
    with pytest.raises(jl.DataError, match=f"{kind} data is damaged"):
        sift(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])


@pytest.mark.parametrize("kind", ["parquet", "gzip"])
@pytest.mark.parametrize("reads", [0, 1])
def test_a_failing_disk_is_not_taken_for_bad_data(kind, reads):
    class Failing(io.BytesIO):
        left = reads

        def read(self, size=-1):
            self.left -= 1
            if self.left < 0:
                raise ConnectionResetError("gone")
            return super().read(size)

    text = random.Random(0).randbytes(400_000).hex()
    data = (
        saved("parquet", [{"text": text}])
        if kind == "parquet"
        else gzip.compress(saved("jsonl", [{"text": text}]), 1)
    )
    with pytest.raises(ConnectionResetError):
        list(stream_records(Failing(data), "data"))


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_damaged_later_stream_is_not_taken_for_the_end(sift, kind):
    data = COMPRESSORS[kind](saved("jsonl"))
    with pytest.raises(jl.DataError, match=f"{kind} data is damaged"):
        sift(data + b"\xff" + data[1:])


@pytest.mark.parametrize("piece", [b"{}\n", b"\n", b"a"])
def test_a_compression_bomb_is_refused_before_it_is_parsed(load, piece):
    bomb = gzip.compress(piece * 1_000_000) * 100
    tracemalloc.start()
    try:
        with pytest.raises(jl.DataError, match="limit of 200 times"):
            load(bomb)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("start", "piece", "message"),
    [
        (b'{"a": 1}\n{"text": "', b"a", "line 2: the record is longer than the limit of 64,000,000"),
        (b'[{"a": 1},\n{"text": "', b"a", "line 2: the record is longer"),
        (b"prompt,completion\na,", b"a", "line 2: the record is longer"),
        (b'prompt,completion\na,"', b"a" * 999 + b"\n", "line 2: the record is longer.* open quote"),
        (b"", b" ", "without a record"),
        (b'{"a": 1}', b"\n", "without a record"),
        (b"prompt,completion\n", b"\n", "consecutive rows are blank"),
    ],
    ids=["jsonl", "array", "csv", "quote", "spaces", "lines", "rows"],
)
@pytest.mark.slow
def test_an_endless_record_or_gap_is_refused_at_the_limit(monkeypatch, start, piece, message):
    monkeypatch.setattr(limits, "MAX_BLANK_ROWS", 20_000)
    file = io.BytesIO(gzip.compress(start) + gzip.compress(piece * (1_000_000 // len(piece))) * 2000)
    with pytest.raises(jl.DataError, match=message):
        list(stream_records(file, "data"))
    assert file.tell() < len(file.getvalue()) / 4


@pytest.mark.parametrize("kind", [*WRITERS, "parquet"])
def test_a_long_record_is_read_whole(load, kind):
    records = [{"id": "1", "text": 'é, "x"\n' * 400_000}, {"id": "2", "text": "short"}]
    limit = csv.field_size_limit()
    assert load(saved(kind, records)) == records
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("kind", ["json", "pretty", "jsonl", "wrapper", "csv", "parquet"])
@pytest.mark.slow
def test_streaming_holds_little_of_a_large_file(kind):
    file = io.BytesIO(saved(kind, [{"id": str(i), "text": "word " * 2000} for i in range(4000)]))
    tracemalloc.start()
    try:
        assert [record["id"] for record, _ in stream_records(file, "data")] == list(map(str, range(4000)))
        assert tracemalloc.get_traced_memory()[1] < 15e6
    finally:
        tracemalloc.stop()


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as opened:
            opened.writestr("data.jsonl", saved("jsonl"))
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as opened:
            opened.addfile(tarfile.TarInfo("data.jsonl"))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (archive("zip"), "ZIP archive or an Excel workbook"),
        (archive("tar"), "tar archive"),
        (pickle.dumps(RECORDS), "a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "git lfs pull"),
        (b"<!DOCTYPE html>\n<html>a,b</html>", "web page"),
        (random.Random(0).randbytes(5000), "not text"),
        (np.random.default_rng(0).zipf(1.1, 3000).astype(np.uint16).tobytes(), "not text"),
        (bytes(1000), "not text"),
        (np.r_[1, 300:32000:7].astype(np.uint16).tobytes(), "not text"),
        (b"It was a dark night, and the rain fell.\nNobody came, so we all went home.\n", "not JSON"),
        (saved("parquet")[:-9], "Parquet file is cut off or damaged"),
        (parquet(pa.table([[1], [2]], names=["a", "a"])), "2 columns are named 'a'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_holds_no_records_is_named_for_what_it_is(load, content, message):
    with pytest.raises(jl.DataError, match=f"data.*{message}"):
        load(content)


def test_an_empty_shard_only_warns(sift):
    with pytest.warns(UserWarning, match="data is empty"):
        assert sift(gzip.compress(b"")) == ([], [])


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        jl.load_records(tmp_path / "absent.json")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        jl.load_records(tmp_path)
    with pytest.raises(TypeError, match="path of one file"):
        jl.load_records(0)


def test_parquet_keeps_types_and_names_a_bad_row(load, sift, monkeypatch):
    records = [{"messages": [{"role": "user", "content": None}], "ids": [1, 2], "score": 0.5}]
    loaded = load(parquet(records))
    assert loaded == records
    assert str(next(iter_records(loaded))[1]).endswith("data, record 0")

    monkeypatch.setattr(limits, "MAX_CHARACTERS", 100)
    texts = pa.array([b"good", b"\xff", b"a" * 200, b"fine"]).view(pa.string())
    good, errors = sift(parquet(pa.table({"text": texts})))
    assert [record["text"] for _, record in good] == ["good", "fine"]
    assert errors[0].startswith("data, record 1: the field 'text' cannot be read")
    assert errors[1].startswith("data, record 2: the record is longer")


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split"])
@pytest.mark.parametrize("indent", [0, 2])
def test_the_json_that_pandas_writes_is_read(load, needs, orient, indent):
    records = RECORDS[:2] * 6
    assert load(needs("pandas").DataFrame(records).to_json(orient=orient, indent=indent)) == records


def test_the_real_instruction_file_equals_pythons_reading(reference_data):
    path = reference_data / "instructions" / "instruction-data-with-preference.json"
    assert jl.load_records(path) == json.loads(path.read_bytes())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_streamed_exactly(encoding):
    text = "a😀é\r\n\u2028" * 100_000
    chunks = list(stream_text(io.BytesIO(gzip.compress(text.encode(encoding))), "book"))
    assert "".join(chunks) == text
    assert max(map(len, chunks)) < len(text) / 2


def test_a_bad_byte_in_text_is_named_by_line():
    with pytest.raises(jl.DataError, match=r"book, line 100001: .* 0xFF"):
        list(stream_text(io.BytesIO("café\n".encode() * 100_000 + b"\xff"), "book"))


@pytest.mark.parametrize("kind", [*WRITERS, "parquet"])
def test_fuzzed_files_give_sound_records_or_a_data_error(sift, kind):
    rng = random.Random(kind)
    clean, refused = saved(kind), 0
    for _ in range(400):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data) + 1)
            noise = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'{}[]",:;\t\r\n\\#\0')])])
            data[at : at + rng.choice([0, 1, 1, 9, 999])] = noise
        with warnings.catch_warnings(action="ignore"):
            try:
                good, errors = sift(bytes(data), rng.choice(["data", "data.csv", "data.json"]))
            except jl.DataError as error:
                good, errors = [], [str(error)]
        assert all(type(record) is dict for _, record in good)
        json.dumps(good, ensure_ascii=False, default=repr).encode()
        assert all(error.startswith("data") and error.isprintable() for error in errors), errors
        refused += bool(errors)
    assert refused > 40


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux's list of open files")
@pytest.mark.parametrize(
    ("bad", "read"),
    [
        ("{oops", jl.load_records),
        ("{oops", lambda path: jl.AlpacaDataset(path, "bytes", 256)),
        ('{"instruction": "a"}', lambda path: jl.AlpacaDataset(path, "bytes", 256)),
        ("{oops", lambda path: jl.tokenize(path, "bytes", field="output")),
    ],
)
def test_a_bad_record_leaves_its_file_closed(tmp_path, bad, read):
    good = '{"instruction": "a", "output": "b"}\n'
    (path := tmp_path / "a.jsonl").write_text(f"{good * 2}{bad}\n{good * 100_000}")
    with pytest.raises(jl.DataError) as caught:  # This keeps the traceback alive, as a notebook does.
        read(path)
    assert "line 3" in str(caught.value)
    assert str(path) not in {os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")}

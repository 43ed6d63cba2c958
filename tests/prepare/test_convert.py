"""`convert`, against the files that each format's own tool writes."""

import io
import json
import os
import shutil
import struct
import subprocess
import tracemalloc
import warnings

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.corpus.formats import megatron
from tests.prepare.support import (
    as_jsonl,
    byte_ids,
    command,
    contents,
    documents_in,
    sentences,
    wait_for,
    write,
)

FORMATS = ["jaxloader", "raw", "npy", "llmc", "megatron", "datatrove", "gob"]
TEXTS = sentences(60)


def quietly(*args, **settings):
    with warnings.catch_warnings(action="ignore"):
        return jl.convert(*args, **settings)


@pytest.fixture
def corpus(tmp_path):
    jl.tokenize(write(tmp_path / "a.jsonl", as_jsonl(TEXTS)), "bytes", tmp_path / "corpus", shard_size=1000)
    return tmp_path / "corpus"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("jaxloader.prepare.convert.CHUNK_TOKENS", 7)
    monkeypatch.setattr("jaxloader.corpus.output._STEP", 5)
    monkeypatch.setattr("jaxloader.corpus.writer.SHARD_TOKENS", 1000)


@pytest.mark.parametrize(
    ("source", "to", "expected"),
    [
        ("go-int.gob.bin", "raw", "nanogpt-uint16.bin"),
        ("megatron-uint16.idx", "npy", "numpy-uint16.npy"),
        ("go-int.gob.bin", "llmc", "llmc-gpt2.bin"),
        ("numpy-uint16.npy", "gob", "go-int.gob.bin"),
        ("datatrove-uint16.ds", "megatron", "megatron-uint16.bin"),
        ("llmc-llama3-wide.bin", "raw", "raw-uint32-wide.bin"),
        ("megatron-int32-sentences-wide.bin", "llmc", "llmc-llama3-wide.bin"),
    ],
)
def test_the_bytes_are_those_that_the_formats_own_tool_writes(
    reference_data, tmp_path, small_blocks, source, to, expected
):
    quietly(reference_data / "tokens" / source, tmp_path / expected, to)
    assert len(contents(tmp_path)) == (2 if to == "megatron" else 1)
    for name, data in contents(tmp_path).items():
        assert data == (reference_data / "tokens" / name).read_bytes()


def test_wide_megatron_ids_are_int32(reference_data, tmp_path):
    assert (
        jl.convert(reference_data / "tokens/datatrove-uint32-wide.ds", tmp_path / "x", "megatron").dtype
        == "int32"
    )
    real = reference_data / "tokens/megatron-int32-sentences-wide"
    assert (tmp_path / "x.bin").read_bytes() == real.with_suffix(".bin").read_bytes()
    assert (tmp_path / "x.idx").read_bytes()[:18] == real.with_suffix(".idx").read_bytes()[:18]


def test_another_tools_documents_become_a_corpus_folder(reference_data, tmp_path, small_blocks):
    expected = json.loads((reference_data / "expected/verdict-tokens.json").read_text())
    assert jl.convert(reference_data / "tokens/megatron-uint16", tmp_path / "out", "jaxloader").shards == 5
    documents = np.split(expected["tokens"], expected["document_ends"][:-1])
    assert documents_in(tmp_path / "out") == [document.tolist() for document in documents]


GO_PROGRAM = """package main
import ("encoding/gob"; "fmt"; "os")
func main() {
    var ids []int
    if err := gob.NewDecoder(os.Stdin).Decode(&ids); err != nil { panic(err) }
    fmt.Print(ids)
}
"""


@pytest.mark.slow
def test_go_reads_ids_of_every_width(tmp_path, unavailable):
    if not shutil.which("go"):
        unavailable("needs `go` on PATH")
    ids = [edge for power in range(32) for edge in (2**power - 1, 2**power)][:-1] * 400
    jl.convert(ids, tmp_path / "ids.gob", "gob")
    write(tmp_path / "main.go", GO_PROGRAM)
    printed = subprocess.run(
        ["go", "run", "main.go"],
        cwd=tmp_path,
        env={**os.environ, "GOTOOLCHAIN": "local", "GOPROXY": "off", "CGO_ENABLED": "0"},
        input=(tmp_path / "ids.gob").read_bytes(),
        capture_output=True,
        check=True,
    )
    assert list(map(int, printed.stdout[1:-1].split())) == ids


@pytest.mark.parametrize("to", FORMATS)
def test_every_format_reads_back_and_warns_if_it_drops_the_ends(corpus, tmp_path, small_blocks, to):
    keeps_ends = to in ("jaxloader", "megatron", "datatrove")
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        summary = jl.convert([corpus], tmp_path / "new/out", to)
    said = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert ["cannot hold document ends, so those of 60" in text for text in said] == (
        [] if keeps_ends else [True]
    )
    result = jl.load_tokens(summary, "uint16" if to == "raw" else None)
    assert result[:].tolist() == np.concatenate(byte_ids(TEXTS)).tolist()
    if keeps_ends:
        assert list(result.document_ends) == np.cumsum(list(map(len, byte_ids(TEXTS)))).tolist()
    assert summary.documents == (60 if keeps_ends else None)


def test_a_corpus_folder_is_copied_with_its_origins_but_not_with_damage(corpus, tmp_path):
    jl.convert(corpus, tmp_path / "copy", "jaxloader")
    assert contents(tmp_path / "copy") == contents(corpus)
    shard = next(corpus.glob("*.tokens.npy"))
    write(shard, shard.read_bytes()[:-1] + b"\x02")
    with pytest.raises(jl.DataError, match=f"{shard.name} is damaged"):
        jl.convert(corpus, tmp_path / "other", "jaxloader")


def test_a_split_and_an_array_convert_too(corpus, tmp_path, small_blocks):
    _, rest = jl.split(jl.load_tokens(corpus), 0.5)
    jl.convert(rest, tmp_path / "rest", "jaxloader")
    assert documents_in(tmp_path / "rest") == byte_ids(TEXTS)[-len(rest.document_ends) :]
    result = jl.load_tokens(jl.convert(np.arange(2500), tmp_path / "array", "jaxloader"))
    assert result[:].tolist() == list(range(2500)) and result.document_ends is None
    with pytest.warns(UserWarning, match="holds it as one document"):
        assert list(jl.load_tokens(jl.convert([1, 2, 3], tmp_path / "m", "megatron")).document_ends) == [3]


def test_a_document_too_long_for_one_megatron_sequence_becomes_several():
    file = io.BytesIO()
    megatron.write_index(file, [np.array([3, 3]), np.array([13, 21])], np.dtype("uint16"), longest=4)
    lengths, offsets, bounds = (3, 0, 4, 4, 2, 4, 4), (0, 6, 6, 14, 22, 26, 34), (0, 1, 2, 5, 7)
    assert file.getvalue()[9:] == struct.pack("<QBQQ7i7q5q", 1, 8, 7, 5, *lengths, *offsets, *bounds)


def test_a_corpus_too_large_for_the_format_is_refused_at_once(tmp_path):
    np.lib.format.open_memmap(source := tmp_path / "huge.npy", "w+", np.uint16, (2**33,))
    for to, limit in (("llmc", "at most 2,147,483,647 tokens"), ("gob", "under 8,589,934,592 bytes")):
        with pytest.raises(jl.DataError, match=limit):
            jl.convert(source, tmp_path / "out", to)
    assert os.listdir(tmp_path) == ["huge.npy"]


@pytest.mark.parametrize("bad", [-100, 2**31])
def test_a_number_that_is_no_id_never_wraps(tmp_path, small_blocks, bad):
    np.save(tmp_path / "a.npy", np.array([*range(20), bad, 1]))
    with pytest.raises(jl.DataError, match=rf"a\.npy\[20:21\] holds {bad}"):
        jl.convert(tmp_path / "a.npy", tmp_path / "out", "raw")


@pytest.mark.parametrize("to", FORMATS)
def test_nothing_is_overwritten_unasked(tmp_path, to):
    quietly([1, 2, 3], tmp_path / "out", to)
    with pytest.raises(FileExistsError, match="--overwrite"):
        quietly([4, 5], tmp_path / "out", to)
    dtype = "uint16" if to == "raw" else None
    assert jl.load_tokens(tmp_path / "out", dtype)[:].tolist() == [1, 2, 3]
    quietly([4, 5], tmp_path / "out", to, overwrite=True)
    assert jl.load_tokens(tmp_path / "out", dtype)[:].tolist() == [4, 5]


def test_the_source_and_files_with_an_old_index_are_never_replaced(tmp_path):
    quietly([1, 2, 3], tmp_path / "m", "megatron")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="a part of the source"):
        quietly(tmp_path / "m", tmp_path / "m", "megatron", overwrite=True)
    with pytest.raises(FileExistsError, match=r"m\.idx would be taken for the index"):
        quietly([4, 5, 6], tmp_path / "m.bin", "raw", overwrite=True)
    with pytest.raises(IsADirectoryError):
        quietly([4, 5, 6], tmp_path, "raw", overwrite=True)
    assert contents(tmp_path) == before
    assert jl.load_tokens(quietly([4, 5], tmp_path / "m.npy", "npy"))[:].tolist() == [4, 5]


STALLS = {
    "writing": "GrowingArray.append = then_hang(GrowingArray.append)",
    "copying": "os.O_TMPFILE = 0; shutil.copyfileobj = then_hang(shutil.copyfileobj)",
    "between two files": "atomic_write.publish = then_hang(atomic_write.publish)",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "moment"),
    [
        ("raw", "writing"),
        ("raw", "copying"),
        ("megatron", "between two files"),
        ("jaxloader", "between two files"),
    ],
)
def test_a_killed_convert_leaves_no_file_that_opens(tmp_path, to, moment):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).integers(50_000, size=100_000, dtype=np.uint16))
    stall = f"""
import os, shutil, time
from jaxloader.storage import atomic_write
from jaxloader.corpus.output import GrowingArray
def then_hang(function):
    def hanging(*args, **settings):
        function(*args, **settings)
        open({str(tmp_path / "stalled")!r}, "w").close()
        time.sleep(600)
    return hanging
{STALLS[moment]}"""
    with command("convert", tmp_path / "a.npy", tmp_path / "new/out", "--to", to, before=stall) as process:
        try:
            wait_for((tmp_path / "stalled").exists)
        finally:
            process.kill()
    for path in {tmp_path / "new/out", *(tmp_path / "new").iterdir()}:
        with pytest.raises((jl.DataError, FileNotFoundError)):
            jl.load_tokens(path)
    quietly(tmp_path / "a.npy", tmp_path / "new/out", to, overwrite=to == "megatron")


@pytest.mark.parametrize("to", FORMATS)
def test_it_streams(tmp_path, to, monkeypatch):
    np.save(tmp_path / "a.npy", np.ones(4_000_000, np.uint32))
    source = jl.load_tokens(tmp_path / "a.npy")
    monkeypatch.setattr("jaxloader.prepare.convert.CHUNK_TOKENS", 20_000)
    tracemalloc.start()
    try:
        quietly(source, tmp_path / "out", to)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_a_dtype_that_would_have_no_effect_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not how ids are stored"):
        jl.convert([1, 2, 3], tmp_path / "a.bin", "raw", dtype="uint32")
    assert not list(tmp_path.iterdir())

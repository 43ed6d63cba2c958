"""Finished corpus folders: the released format, its manifest, `verify` and `inspect`."""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.cli.main import main
from jaxloader.corpus.manifest import parse_manifest
from jaxloader.corpus.output import Origins, TokenChunk
from jaxloader.corpus.writer import write_folder
from jaxloader.storage.discovery import locate
from tests.prepare.support import as_jsonl, byte_ids, contents, documents_in, manifest_of, write

FIXTURE = Path(__file__).parents[1] / "fixtures/corpus-v1"
MASKED = FIXTURE.with_name("corpus-v2")
COLUMNS = {
    "score": [0.5, -1.0, 3.25, 4.0],
    "year": [1907, 2**40, 0, -3],
    "kept": [True, False, False, True],
    "title": ["Tide", 'a "line"\nand\u2028more', "", "雨"],
}
NOTES = ["The tide came in early.", "", "Nobody had moved the boats.", "Caffè at six, 雨 by seven."]
LOG = "Wind from the west.\nAll is well.\n"


def write_fixture_inputs(folder):
    write(folder / "notes.jsonl", as_jsonl(NOTES))
    write(folder / "ship/log.txt", LOG)
    return folder


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "corpus"))


def test_a_folder_of_format_1_opens_in_every_release():
    """Never make this fixture again: users hold folders like it."""
    corpus, documents = jl.load_tokens(FIXTURE), byte_ids([*NOTES, LOG])
    assert corpus[:].tolist() == np.concatenate(documents).tolist()
    assert list(corpus.document_ends) == np.cumsum(list(map(len, documents))).tolist()
    (row,) = jl.DataLoader(jl.TokenDataset(corpus, len(corpus) - 1), 1).explain(0)
    assert [span.origin for span in row.spans] == [
        *(f"notes.jsonl:{n}" for n in (1, 2, 3, 4)),
        "ship/log.txt",
    ]
    assert jl.verify(FIXTURE).shards == 3


def test_the_same_text_still_gives_that_folder(folder, tmp_path):
    source = write_fixture_inputs(tmp_path / "in")
    assert jl.tokenize(source, "bytes", folder, shard_size=40).reused == 3
    jl.tokenize(source, "bytes", tmp_path / "again", shard_size=40)
    assert contents(tmp_path / "again") == contents(FIXTURE)


def test_a_folder_of_format_2_opens_in_every_release():
    """Never make this fixture again either."""
    corpus = jl.load_tokens(MASKED)
    assert (list(corpus), list(corpus.document_ends)) == (list(range(70_000, 70_012)), [3, 7, 7, 12])
    assert {name: values.tolist() for name, values in corpus.columns.items()} == COLUMNS
    rows = jl.TokenDataset(corpus, 11)
    assert rows[0].labels.tolist() == [*range(70_001, 70_007), -100, -100, 70_009, -100, 70_011]
    (row,) = jl.DataLoader(rows, 1).explain(0)
    assert [span.origin for span in row.spans] == ["a.jsonl:1", "a.jsonl:2", "a.jsonl:4"]
    assert jl.verify(MASKED).shards == 2


def write_masked(folder):
    mask = np.array([1] * 7 + [0, 0, 1, 0, 1], bool)
    columns = {name: np.array(values) for name, values in COLUMNS.items()}
    chunk = TokenChunk(
        np.arange(70_000, 70_012), np.array([3, 7, 7, 12]), mask, columns, [Origins("a.jsonl", "line", 1, 4)]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxloader.corpus.writer.SHARD_TOKENS", 5)
        write_folder(locate(folder), [chunk])


def test_the_same_documents_still_give_that_folder_of_format_2(tmp_path):
    write_masked(tmp_path)
    assert contents(tmp_path) == contents(MASKED)


def test_format_2_reads_as_its_page_says_without_jaxloader():
    manifest = manifest_of(MASKED)
    first, second = manifest["shards"]
    assert manifest["format"] == 2 and "mask_file" not in first
    assert np.load(MASKED / second["mask_file"]).tolist() == [False, False, True, False, True]
    for name, expected in COLUMNS.items():
        paths = [MASKED / shard["column_files"][name] for shard in (first, second)]
        if name == "title":
            assert [
                json.loads(line) for path in paths for line in path.read_bytes().split(b"\n")[:-1]
            ] == expected
        else:
            assert np.concatenate([np.load(path) for path in paths]).tolist() == expected


def test_only_a_mask_that_hides_something_makes_a_folder_format_2(tmp_path):
    ids, ends, columns = np.arange(4), np.array([4]), {"score": np.array([1.5])}
    for name, mask, expected in (("none", None, 1), ("all", ids >= 0, 1), ("some", ids > 0, 2)):
        write_folder(locate(tmp_path / name), [TokenChunk(ids, ends, mask, columns)])
        assert manifest_of(tmp_path / name)["format"] == expected
    write(tmp_path / "some/manifest.json", json.dumps({**manifest_of(tmp_path / "some"), "format": 1}))
    with pytest.raises(jl.DataError, match='"format" is 1, but its shards make it 2'):
        jl.load_tokens(tmp_path / "some")


@pytest.mark.parametrize("shard_tokens", [1, 100])
def test_a_column_widens_from_integers_to_floats_but_never_mixes_numbers_and_text(
    tmp_path, monkeypatch, shard_tokens
):
    def chunks(*values):
        return [TokenChunk(np.array([7]), np.array([1]), None, {"x": np.array([value])}) for value in values]

    monkeypatch.setattr("jaxloader.corpus.writer.SHARD_TOKENS", shard_tokens)
    write_folder(locate(tmp_path / "a"), chunks(True, 3, 3.5, 4))
    assert jl.load_tokens(tmp_path / "a").columns["x"].tolist() == [1, 3, 3.5, 4]
    for bad in (chunks(3, "three"), [*chunks(3), TokenChunk(np.array([7]), np.array([1]))]):
        with pytest.raises(jl.DataError, match="'x'"):
            write_folder(locate(tmp_path / "b"), bad)
        assert contents(tmp_path / "b") == {}


def test_a_wide_id_after_finished_shards_widens_those_too(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxloader.corpus.writer.SHARD_TOKENS", 3)
    documents = [[1, 2, 65_535], [4], [5, 6], [7], [65_536, 9], [10]]
    assert jl.convert(documents, tmp_path, "jaxloader").dtype == "uint32"
    assert documents_in(tmp_path) == documents and len(contents(tmp_path)) == 1 + 2 * 4
    assert {np.load(path).dtype.name for path in tmp_path.glob("*.tokens.npy")} == {"uint32"}
    assert jl.verify(tmp_path).shards == 4


def test_a_damaged_or_missing_column_is_found_when_it_is_used(tmp_path):
    folder = Path(shutil.copytree(MASKED, tmp_path / "corpus"))
    files = manifest_of(folder)["shards"][1]["column_files"]
    write(folder / files["score"], (folder / files["score"]).read_bytes()[:-1] + b"\x01")
    (folder / files["title"]).unlink()
    corpus = jl.load_tokens(folder)
    assert corpus.columns["kept"].tolist() == COLUMNS["kept"]
    for name, fault in (("score", "damaged"), ("title", "missing")):
        with pytest.raises(jl.DataError, match=f"{files[name]} is {fault}"):
            corpus.columns[name]


def test_inspect_describes_a_mask_and_columns(capsys):
    facts = jl.inspect(MASKED)
    assert (facts["learned"], facts["columns"]) == (9 / 12, list(COLUMNS))
    assert jl.inspect(jl.load_tokens(MASKED).select([3]))["learned"] == 2 / 5
    assert main(["inspect", str(MASKED)]) == 0
    assert "learned    75.0% of the tokens\ncolumns    score, year, kept, title\n" in capsys.readouterr().out


@pytest.mark.parametrize(("fixture", "count"), [(FIXTURE, 9), (MASKED, 15)])
def test_verify_names_the_file_with_one_flipped_bit(tmp_path, fixture, count):
    folder = Path(shutil.copytree(fixture, tmp_path / "corpus"))
    rng, files = random.Random(0), sorted(folder.glob("shard-*"))
    assert len(files) == count
    for path in files:
        good = path.read_bytes()
        bad = bytearray(good)
        bad[rng.randrange(len(bad))] ^= 1 << rng.randrange(8)
        write(path, bytes(bad))
        with pytest.raises(jl.DataError, match="has 1 bad file") as caught:
            jl.verify(folder)
        assert [other for other in files if other.name in str(caught.value)] == [path]
        write(path, good)


def test_verify_names_every_bad_file(folder):
    first, second, _ = sorted(folder.glob("*.tokens.npy"))
    first.unlink()
    write(second, second.read_bytes()[:-2])
    with pytest.raises(jl.DataError, match=f"(?s)2 bad files.*{first.name} is missing.*{second.name} has"):
        jl.verify(folder)


def test_verify_refuses_what_has_no_checksums(tmp_path):
    with pytest.raises(FileNotFoundError):
        jl.verify(tmp_path / "nothing")
    np.save(tmp_path / "a.npy", np.arange(5))
    with pytest.raises(jl.DataError, match="is not a corpus folder"):
        jl.verify(tmp_path)


def test_verify_notices_counts_that_are_not_the_files(folder):
    manifest = manifest_of(folder)
    manifest["shards"][0]["tokens"] += 1
    manifest["tokens"] += 1
    write(folder / "manifest.json", json.dumps(manifest))
    with pytest.raises(jl.DataError, match="shard-00000-00000"):
        jl.verify(folder)


@pytest.mark.parametrize("key", ["tokens_file", "ends_file", "origins_file", "mask_file", "score"])
@pytest.mark.parametrize(
    "name", ["../{}", "{folder}/../{}", "sub/../../{}", "..\\{}", "file://{folder}/../{}", ".."]
)
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, key, name):
    folder = Path(shutil.copytree(MASKED, tmp_path / "corpus"))
    manifest = manifest_of(folder)
    shard = manifest["shards"][1]
    names = shard if key in shard else shard["column_files"]
    shutil.move(folder / names[key], folder.parent)
    outside = name.format(names[key], folder=folder)
    shard["sha256"][outside] = shard["sha256"].pop(names[key])
    names[key] = outside
    write(folder / "manifest.json", json.dumps(manifest))
    for reader in (jl.load_tokens, jl.verify):
        with pytest.raises(jl.DataError, match="could point outside the folder"):
            reader(folder)


def test_a_checksum_of_a_file_that_no_shard_lists_is_ignored(folder):
    manifest = manifest_of(folder)
    manifest["shards"][0]["sha256"]["../secret"] = "0" * 64
    write(folder / "manifest.json", json.dumps(manifest))
    assert jl.verify(folder).tokens == jl.convert(folder, folder.parent / "copy", "jaxloader").tokens == 116


def test_a_newer_format_asks_for_an_upgrade_and_new_keys_are_ignored():
    manifest = manifest_of(FIXTURE)
    assert parse_manifest(json.dumps({**manifest, "later": 1}).encode(), "m").tokens == manifest["tokens"]
    with pytest.raises(jl.DataError, match=r"m has format 3.*Upgrade jaxloader"):
        parse_manifest(json.dumps({**manifest, "format": 3}).encode(), "m")


def test_a_damaged_manifest_is_always_a_data_error():
    good = (FIXTURE / "manifest.json").read_bytes()
    cases = [good[:size] for size in range(0, len(good) - 1, 37)] + [
        b"[" * 10**6,
        b"9" * 5000,
        b"\xff",
        b"[]",
    ]
    for where in ((), ("shards", 0)):
        for value in (-1, 1.0, True, [[]], 2**70):
            for key in manifest_of(FIXTURE)["shards"][0] if where else manifest_of(FIXTURE):
                manifest = manifest_of(FIXTURE)
                (manifest["shards"][0] if where else manifest)[key] = value
                cases.append(json.dumps(manifest).encode())
    for data in cases:
        with pytest.raises(jl.DataError, match=r"^here "):
            parse_manifest(data, "here")


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]\n", b'{"document": 5, "file": "a"}\n', b'{"document": 0}\n']
)
def test_damaged_origins_are_a_data_error(folder, data):
    write(min(folder.glob("*.origins.jsonl")), data)
    loader = jl.DataLoader(jl.TokenDataset(jl.load_tokens(folder), 8), 1)
    with pytest.raises(jl.DataError, match=r"origins\.jsonl is damaged"):
        loader.explain(0)


def test_inspect_describes_a_corpus_folder():
    facts = json.loads(json.dumps(jl.inspect(FIXTURE)))
    assert facts.pop("tokenizer").items() >= {"name": "bytes", "vocab_size": 257, "eos_id": 256}.items()
    counts = {(1, 1): 1, (2, 3): 0, (4, 7): 0, (8, 15): 0, (16, 31): 3, (32, 63): 1}
    histogram = [{"min": low, "max": high, "documents": count} for (low, high), count in counts.items()]
    assert facts == {
        "format": "jaxloader",
        "dtype": "uint16",
        "files": 3,
        "tokens": 116,
        "documents": 5,
        "min_id": ord("\n"),
        "max_id": 256,
        "lengths": {"min": 1, "max": 34, "mean": 23.2, "histogram": histogram},
        "skipped": 0,
        "sampled": False,
    }


def test_inspect_describes_other_tools_files(reference_data):
    expected = json.loads((reference_data / "expected/verdict-tokens.json").read_text())
    lengths = np.diff(expected["document_ends"], prepend=0)
    for name, kind in (
        ("megatron-uint16.idx", "megatron"),
        ("llmc-gpt2.bin", "llmc"),
        ("go-int.gob.bin", "gob"),
    ):
        facts = jl.inspect(reference_data / "tokens" / name)
        assert (facts["format"], facts["tokens"]) == (kind, 5064)
        assert (facts["min_id"], facts["max_id"]) == (min(expected["tokens"]), 50256)
        if kind == "megatron":
            assert (facts["documents"], facts["lengths"]["max"]) == (83, lengths.max())
        else:
            assert facts["documents"] is facts["lengths"] is None


def test_inspect_says_when_it_only_sampled(tmp_path, monkeypatch):
    module = sys.modules[jl.inspect.__module__]
    monkeypatch.setattr(module, "_BLOCK", 10)
    monkeypatch.setattr(module, "_LOCAL_BLOCKS", 4)
    np.save(tmp_path / "a.npy", np.arange(1000))
    quick, full = jl.inspect(tmp_path / "a.npy"), jl.inspect(tmp_path / "a.npy", full=True)
    assert (quick["max_id"], quick["sampled"], full["max_id"], full["sampled"]) == (759, True, 999, False)
    assert jl.inspect(FIXTURE, full=True)["lengths"]["max"] == 34

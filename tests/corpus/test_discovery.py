import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from jaxloader import DataError, inspect, load_tokens
from jaxloader.corpus.corpus import store_of
from jaxloader.spans import Span
from tests.corpus.writers import WITH_ENDS, text_like, write, write_folder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

A, B, C = (text_like(500, seed) for seed in range(3))


def joined(*parts):
    return np.concatenate(parts).tolist()


def test_folders_and_globs_are_in_natural_order_and_lists_in_their_own(tmp_path):
    paths = [write("raw", tmp_path / f"part{number}", ids) for number, ids in ((10, C), (2, B), (1, A))]
    for path in (
        tmp_path,
        f"{tmp_path}/",
        tmp_path / "part*.bin",
        set(paths),
        tmp_path.glob("*"),
        tmp_path.as_uri(),
    ):
        assert list(load_tokens(path)) == joined(A, B, C)
    assert list(load_tokens(paths)) == joined(C, B, A)
    assert list(load_tokens([paths[0], tmp_path / "part?.bin", paths[0]])) == joined(C, A, B, C)


@pytest.mark.parametrize("kind", WITH_ENDS[:2])
def test_side_files_are_neither_read_as_tokens_nor_cause_a_second_reading(tmp_path, kind):
    write(kind, tmp_path / "1", A, [200, 500])
    write(kind, tmp_path / "2", B, [500])
    for path in (tmp_path, tmp_path / "*", tmp_path / "*.i*x", sorted(tmp_path.iterdir()), tmp_path / "**"):
        corpus = load_tokens(path)
        assert (list(corpus), list(corpus.document_ends)) == (joined(A, B), [200, 500, 1000])


@pytest.mark.parametrize("kind", WITH_ENDS[:2])
def test_an_empty_shard_with_an_index_is_fine_among_others(tmp_path, kind):
    write(kind, tmp_path / "1", A, [200, 500])
    empty = write(kind, tmp_path / "2", A[:0], [])
    write(kind, tmp_path / "3", B, [500])
    assert list(load_tokens(tmp_path).document_ends) == [200, 500, 1000]
    with pytest.raises(DataError, match="empty"):
        load_tokens(empty)


def test_paperwork_is_passed_over_in_silence_and_possible_data_with_a_warning(tmp_path):
    write("raw", tmp_path / "a", A)
    for name in (
        "README.md",
        "README",
        ".DS_Store",
        "._a.bin",
        "meta.pkl",
        "manifest.json",
        "_SUCCESS",
        "make.py",
    ):
        (tmp_path / name).write_text("{}")
    (tmp_path / ".cache").mkdir()
    assert list(load_tokens(tmp_path)) == list(load_tokens(tmp_path / "*")) == A.tolist()
    (tmp_path / "input.txt").write_text("text")
    np.save(tmp_path / "a_train_indexmap_10ns_doc_idx.npy", np.arange(9))
    (tmp_path / "old").mkdir()
    write("raw", tmp_path / "old/b", B)
    with pytest.warns(UserWarning, match=r"indexmap.*input\.txt.*old/"):
        assert list(load_tokens(tmp_path)) == A.tolist()


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"<html>Not found</html>"]
)
def test_a_bad_shard_is_never_passed_over(tmp_path, content):
    write("raw", tmp_path / "1", A)
    (tmp_path / "2.bin").write_bytes(content)
    with pytest.raises(DataError, match=r"2\.bin"):
        load_tokens(tmp_path)


def test_a_broken_link_or_a_pipe_among_shards_is_reported(tmp_path):
    write("raw", tmp_path / "1", A)
    (tmp_path / "2.bin").symlink_to("gone")
    for path in (tmp_path, tmp_path / "*.bin"):
        with pytest.raises(FileNotFoundError, match=r"2\.bin"):
            load_tokens(path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="not a regular file"):
        load_tokens(tmp_path / "pipe")


def test_folders_of_folders_are_read_once_each(tmp_path):
    for name, ids in (("w10", B), ("w9", A)):
        (tmp_path / name).mkdir()
        write("npy", tmp_path / name / "a", ids)
    for path in (tmp_path, tmp_path / "*", tmp_path / "**", tmp_path / "**/*", tmp_path / "**/*.npy"):
        assert list(load_tokens(path)) == joined(A, B)


def test_a_glob_that_asks_for_odd_names_gets_them(tmp_path):
    A.tofile(tmp_path / "ids.txt")
    assert list(load_tokens(tmp_path / "*.txt")) == A.tolist()
    with pytest.raises(DataError, match=r"no token files, only ids\.txt"):
        load_tokens(tmp_path)


def test_brackets_in_a_real_name_are_not_a_glob(tmp_path, monkeypatch):
    (folder := tmp_path / "run[1]").mkdir()
    path = write("raw", folder / "a[2]", A)
    monkeypatch.chdir(folder)
    for name in (path, folder, "a[2].bin", "*.bin", "../run[1]/a[2].bin"):
        assert list(load_tokens(name)) == A.tolist()


def test_a_short_last_shard_takes_the_width_of_the_others(tmp_path):
    write("raw", tmp_path / "1", A)
    write("raw", tmp_path / "2", np.array([1, 2], "<u2"))
    assert list(load_tokens(tmp_path)) == [*A.tolist(), 1, 2]
    write("raw", tmp_path / "2", np.array([1, 2], "<u4"))
    with pytest.raises(DataError, match=r"2\.bin.*dtype="):
        load_tokens(tmp_path)


def test_mixing_splits_or_losing_document_ends_gives_a_warning(tmp_path):
    train = write("raw", tmp_path / "train", A)
    write("raw", tmp_path / "val", B)
    with pytest.warns(UserWarning, match=r"train\.bin and .*val\.bin"):
        load_tokens(tmp_path)
    with pytest.warns(UserWarning, match=r"no document_ends.*train\.bin"):
        corpus = load_tokens([write("megatron", tmp_path / "m", C), train])
    assert (corpus.document_ends, inspect(corpus)["format"]) == (None, "megatron+raw")


@pytest.mark.parametrize("name", ["absent.bin", "*.bin", "no/such/*.bin", ""])
def test_nothing_there_is_file_not_found(tmp_path, name):
    with pytest.raises(FileNotFoundError) as caught:
        load_tokens(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"path": []}, FileNotFoundError, "empty list"),
        ({"path": ""}, FileNotFoundError, "empty string"),
        ({"path": None}, TypeError, "path"),
        ({"path": [1, 2]}, TypeError, "TokenDataset"),
        ({"path": "a", "dtype": "float32"}, TypeError, "dtype"),
        ({"path": "a", "dtype": "nonsense"}, TypeError, "dtype"),
        ({"path": "a", "storage_options": "key"}, TypeError, "storage_options"),
        ({"path": "a", "cache_dir": True}, TypeError, "cache_dir"),
        ({"path": "a", "cache_dir": "s3://b/c"}, ValueError, "cache_dir"),
    ],
)
def test_bad_arguments_are_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        load_tokens(**arguments)


@pytest.fixture
def ours(tmp_path):
    return write_folder(tmp_path / "ours", [(A, [200, 500]), (B, [100, 500])])


def test_our_folder_opens_whole_however_it_is_named(ours):
    for path in (
        ours,
        ours / "manifest.json",
        ours / "*",
        ours / "*.npy",
        ours.parent,
        ours.parent / "*/manifest.json",
    ):
        corpus = load_tokens(path)
        assert (list(corpus), list(corpus.document_ends)) == (joined(A, B), [200, 500, 600, 1000])
    second = sorted(ours.glob("*.tokens.npy"))[1]
    assert list(load_tokens(second).document_ends) == [100, 500]
    assert store_of(corpus).spans(650, 660) == (
        Span(file=str(second), start=150, stop=160, document=3, origin="web1.jsonl:2"),
    )


def test_no_part_of_an_unfinished_folder_opens(ours):
    (ours / "manifest.json").rename(ours / "UNFINISHED")
    for path in (
        ours,
        ours / "*",
        ours / "*.npy",
        next(ours.glob("*.tokens.npy")),
        ours.parent,
        ours.parent / "*",
    ):
        with pytest.raises(DataError, match="unfinished"):
            load_tokens(path)
    (ours / "UNFINISHED").unlink()
    for path in (ours, ours / "*.npy", next(ours.glob("*.ends.npy"))):
        with pytest.raises(DataError, match=r"manifest\.json"):
            load_tokens(path)


def test_a_shard_that_is_stale_missing_or_not_the_listed_one_is_noticed(ours):
    shard = next(ours.glob("*.tokens.npy"))
    stale = shutil.copy(shard, ours / f"shard-00009-00000-{'1' * 16}.tokens.npy")
    assert len(load_tokens(ours)) == len(load_tokens(ours / "*.npy")) == 1000
    with pytest.raises(DataError, match="lists"):
        load_tokens(stale)
    np.save(shard, A[:499])
    with pytest.raises(DataError, match=r"499.*500"):
        load_tokens(ours)
    shard.unlink()
    with pytest.raises(DataError, match="missing"):
        load_tokens(ours)


@pytest.mark.slow
def test_many_shards_read_with_few_descriptors_and_no_heavy_import(tmp_path):
    for number in range(300):
        write("megatron", tmp_path / str(number), A + np.uint16(number))
    program = f"""
import resource, sys, numpy as np
resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
from jaxloader import load_tokens
from jaxloader.corpus.corpus import store_of
corpus = load_tokens({str(tmp_path)!r})
assert store_of(corpus).windows(np.arange(300) * 500, 1)[:, 0].tolist() == [{A[0]} + n for n in range(300)]
assert len(corpus.document_ends[:]) == 300
assert not {{"jax", "grain", "fsspec"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_token_files_that_are_named_like_paperwork_are_read(tmp_path):
    for name in ("code", "license", "readme"):
        np.save(tmp_path / f"{name}.npy", np.arange(100))
    assert len(load_tokens(tmp_path)) == len(load_tokens(tmp_path / "*.npy")) == 300


def test_a_warning_shows_a_files_name_as_text_and_points_at_the_caller(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    (tmp_path / "\x1b[2J.txt").write_text("stray")
    with pytest.warns(UserWarning, match=r"2J\.txt") as caught:
        load_tokens(tmp_path)
    assert "\x1b" not in str(caught[0].message) and caught[0].filename == __file__


OFFSETS = np.cumsum([0, *np.random.default_rng(0).integers(1, 40, 30)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("offsets.npy", np.array([0, 200, 1000])),
        ("doc_lengths.npy", np.array([200, 800])),
        ("shard0_mask.npy", np.ones(500, np.uint8)),
        ("shard0_mask.npy", A > 100),
        ("shard0.labels.npy", A),
        ("labels_mask_part_0000.npy", (A > 100).tobytes()),
        ("train_position_ids.bin", np.arange(500, dtype="<u2").tobytes()),
        # Only their content gives these away.
        ("shard2.npy", OFFSETS),
        ("shard2.npy", (A > 100).astype(np.int8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_masks_and_offsets_among_token_files_are_left_out_and_told(tmp_path, name, content):
    write("npy", tmp_path / "shard0", A)
    write("raw", tmp_path / "shard1", B)
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        np.save(tmp_path / name, content)
    for path in (tmp_path, tmp_path / "*"):
        with pytest.warns(UserWarning, match=f"Skipped files that seem to hold masks, offsets.*{name}"):
            assert list(load_tokens(path)) == joined(A, B)


def test_masks_in_a_folder_of_their_own_are_left_out_unless_it_is_named(tmp_path):
    parts = {"attention_mask": np.ones(len(A), np.int64), "input_ids": A, "labels": B}
    for name, content in parts.items():
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", content)
    for path in (tmp_path, tmp_path / "*" / "*.npy"):
        with pytest.warns(
            UserWarning, match=r"Skipped files that seem to hold masks.*attention_mask/0\.npy.*labels/0\.npy"
        ):
            assert list(load_tokens(path)) == joined(A)
    assert list(load_tokens([tmp_path / "input_ids", tmp_path / "labels"])) == joined(A, B)


def test_a_file_that_looks_like_offsets_is_read_if_it_is_asked_for(tmp_path):
    ids, offsets = write("npy", tmp_path / "ids", A), write("npy", tmp_path / "offsets", OFFSETS)
    assert list(load_tokens(offsets)) == list(load_tokens(tmp_path / "off*")) == OFFSETS.tolist()
    with pytest.warns(UserWarning, match=r"read as ids, but.*offsets\.npy"):
        assert list(load_tokens([ids, offsets])) == joined(A, OFFSETS)


def test_token_files_with_such_words_in_their_names_or_with_even_content_stay_quiet(tmp_path):
    parts = {
        "mask_filling": A,
        "n_seqlen_1024": B,
        "o": np.arange(500),
        "p": np.zeros(500, int),
        "q": np.ones(500, int),
    }
    for name, ids in parts.items():
        write("npy", tmp_path / name, ids)
    assert list(load_tokens(tmp_path)) == joined(*parts.values())


@pytest.mark.parametrize("first", [0, 1])
def test_a_missing_part_of_a_numbered_set_is_told(tmp_path, first):
    paths = [write("raw", tmp_path / f"part-{first + n:05}-of-00004", A) for n in range(4)]
    assert len(load_tokens(tmp_path)) == 2000
    assert len(load_tokens(tmp_path / "part-0000[12]-*")) == len(load_tokens(paths[:2])) == 1000
    paths.pop(2).unlink()
    for path in (tmp_path, tmp_path / "*.bin", paths):
        with pytest.warns(UserWarning, match=f"3 of the 4 files part-.*number {first + 2} is missing"):
            assert len(load_tokens(path)) == 1500
    assert len(load_tokens(paths[0])) == 500


def test_the_folder_of_datatroves_merger_opens(tmp_path):
    write("datatrove", tmp_path / "000_web", A, [200, 500])
    write("datatrove", tmp_path / "001_web", B, [500])
    (tmp_path / "web.ds.metadata").write_text("gpt2|2\n1000\n1.00 kT")
    for path in (tmp_path, tmp_path / "*", sorted(tmp_path.iterdir())):
        corpus = load_tokens(path)
        assert (list(corpus), list(corpus.document_ends)) == (joined(A, B), [200, 500, 1000])


@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("shard_ledger.json", "Levanter"),
        ("input_ids/data/zarr.json", "Zarr"),
        ("shard.00000.mds.br", "Mosaic"),
    ],
)
def test_another_tools_compressed_chunks_are_not_read_as_ids(tmp_path, marker, kind):
    (tmp_path / "input_ids/data/c").mkdir(parents=True)
    for name in (marker, "input_ids/data/c/0"):
        (tmp_path / name).write_bytes(np.random.default_rng(0).bytes(5000))
    with pytest.raises(DataError, match=rf"{kind}.*jl\.convert"):
        load_tokens(tmp_path)


def test_folders_of_two_tokenizers_are_told(tmp_path):
    for name, digest in (("a", "1"), ("b", "1"), ("c", "2")):
        manifest = write_folder(tmp_path / name, [(A, [500])]) / "manifest.json"
        facts = {"name": f"tokenizer{digest}", "digest": digest, "vocab_size": 50257, "eos_id": 0}
        manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "tokenizer": facts}))
    write_folder(tmp_path / "unknown", [(A, [500])])
    assert len(load_tokens([tmp_path / name for name in ("a", "b", "unknown")])) == 1500
    for path in ([tmp_path / "a", tmp_path / "c"], tmp_path):
        with pytest.warns(UserWarning, match="different tokenizers.* by tokenizer1.*/c by tokenizer2"):
            load_tokens(path)

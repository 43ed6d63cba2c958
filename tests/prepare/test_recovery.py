"""Runs that are killed, repeated, changed or in each other's way."""

import errno
import os
import signal
import threading

import pytest

import jaxloader as jl
from jaxloader.corpus.writer import ShardWriter
from jaxloader.prepare import writing
from jaxloader.storage import atomic_write, locks
from jaxloader.storage.discovery import locate
from tests.prepare.support import (
    Counting,
    as_jsonl,
    byte_ids,
    command,
    contents,
    documents_in,
    sentences,
    stall_at_shard,
    wait_for,
    write,
)

SIZE = 2000


@pytest.fixture
def texts():
    return [f"{number:03} {text}" for number, text in enumerate(sentences(300))]


@pytest.fixture
def source(tmp_path, texts):
    """Two small files, and one of several shards."""
    for name, part in (("a", texts[:20]), ("b", texts[20:40]), ("c", texts[40:])):
        write(tmp_path / f"in/{name}.jsonl", as_jsonl(part))
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(source, out, tokenizer="bytes", **settings):
    return jl.tokenize(source, tokenizer, out, **{"shard_size": SIZE, **settings})


def interrupt(source, out, at, **settings):
    with pytest.raises(KeyboardInterrupt):
        run(source, out, Counting(fail_at=at), **settings)


def fresh(source, tokenizer="bytes", **settings):
    folder = source.with_name("fresh")
    run(source, folder, tokenizer, overwrite=True, **settings)
    return contents(folder)


@pytest.fixture
def stalled(source, out, tmp_path):
    """The command, hanging in its sixth shard."""
    arguments = ("tokenize", source, "--tokenizer", "bytes", "--out", out, "--shard-size", SIZE)
    with command(*arguments, before=stall_at_shard(6, tmp_path / "stalled")) as process:
        try:
            wait_for((tmp_path / "stalled").exists)
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_after_sigkill_nothing_opens_and_the_same_call_goes_on(stalled, source, out):
    stalled.kill()
    stalled.wait()
    for reader in (jl.load_tokens, jl.inspect, jl.verify):
        with pytest.raises(jl.DataError, match="finished"):
            reader(out)
    finished = {path: path.stat().st_ino for path in out.glob("*.npy")}
    assert run(source, out).reused == 5
    assert finished == {path: path.stat().st_ino for path in finished}
    assert contents(out) == fresh(source)


@pytest.mark.slow
def test_ctrl_c_ends_the_command_without_a_traceback_and_keeps_its_shards(stalled, source, out):
    stalled.send_signal(signal.SIGINT)
    _, errors = stalled.communicate(timeout=60)
    assert stalled.returncode == 130
    assert "Finished shards are kept" in errors and "Traceback" not in errors
    assert run(source, out).reused == 5


@pytest.mark.slow
def test_a_second_run_into_the_folder_is_refused(stalled, source, out):
    before = contents(out)
    for overwrite in (False, True):
        with pytest.raises(OSError, match="Another run is writing"):
            run(source, out, overwrite=overwrite)
    with pytest.raises(OSError, match="Another run is writing"):
        jl.convert([1, 2], out, "jaxloader")
    assert contents(out) == before


def test_a_filesystem_without_locks_still_refuses_a_second_run(source, out, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(locks.fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.3)
    with locks.locked(locate(out)), pytest.raises(OSError, match="Another run is writing"):
        run(source, out)
    run(source, out)
    assert contents(out) == fresh(source)


@pytest.mark.slow
def test_after_a_full_disk_the_same_command_goes_on(source, out):
    write(source / "d.txt", "a long last document " * 5000)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    process = command(
        "tokenize", source, "--tokenizer", "bytes", "--out", out, "--shard-size", SIZE, before=limit
    )
    _, errors = process.communicate()
    assert process.returncode == 1
    assert f"in {out}. Make room there" in errors and "Traceback" not in errors
    with pytest.raises(jl.DataError, match="finished"):
        jl.load_tokens(out)
    summary = run(source, out)
    assert summary.reused == summary.shards - 1
    assert contents(out) == fresh(source)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(writing, "PUBLISH_THREADS", threads)
    source = write(tmp_path / "a.jsonl", as_jsonl(["one", "two"]))
    expected, publish = fresh(source, shard_size=1), atomic_write.publish
    for room in range(
        10
    ):  # Three files and a checkpoint for each shard, the part's checkpoint, the manifest.
        left = iter(range(room))

        def filling(*args, left=left, **settings):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            publish(*args, **settings)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device in"):
            patch.setattr(atomic_write, "publish", filling)
            run(source, tmp_path / str(room), shard_size=1)
        assert not (tmp_path / f"{room}/manifest.json").exists()
        reused = run(source, tmp_path / str(room), shard_size=1).reused
        # With several threads, the second shard's files may have taken the room that the first one needed.
        assert reused == min(2, room // 4) or (threads > 1 and room < 7 and reused == 0)
        assert contents(tmp_path / str(room)) == expected


def test_shards_keep_their_order_when_a_later_one_is_published_first(tmp_path, monkeypatch):
    source = write(tmp_path / "a.jsonl", as_jsonl(["one", "two", "three"]))
    expected, publish, last_is_done = fresh(source, shard_size=1), ShardWriter.publish, threading.Event()

    def last_first(writer, part, index, text_sha256):
        assert index == 2 or last_is_done.wait(60)
        shard = publish(writer, part, index, text_sha256)
        last_is_done.set()
        return shard

    monkeypatch.setattr(ShardWriter, "publish", last_first)
    run(source, tmp_path / "out", shard_size=1)
    assert contents(tmp_path / "out") == expected


def test_convert_does_not_discard_an_unfinished_run_unasked(source, out, texts):
    interrupt(source, out, texts[250])
    with pytest.raises(FileExistsError, match="holds an unfinished run"):
        jl.convert([1, 2], out, "jaxloader")
    assert run(source, out, Counting()).reused > 5


def test_finished_text_is_not_encoded_again(source, out, texts):
    interrupt(source, out, texts[250])
    os.utime(source / "a.jsonl", (0, 0))  # A new date is no change.
    run(source, out, counting := Counting())
    assert texts[250] in counting.seen and not set(texts[:200]) & set(counting.seen)
    assert documents_in(out) == byte_ids(texts)


def test_mending_a_bad_line_keeps_the_shards_before_it(source, out, texts):
    good = (source / "c.jsonl").read_bytes()
    write(source / "c.jsonl", good + b"{broken\n")
    with pytest.raises(jl.DataError, match="line 261"):
        run(source, out, workers=1)
    write(source / "c.jsonl", good)
    assert run(source, out).reused > 5
    assert documents_in(out) == byte_ids(texts)


def _edit_keeping_size_and_date(path, old, new):
    status = path.stat()
    write(path, path.read_bytes().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "an edit in a finished file": lambda source: _edit_keeping_size_and_date(
        source / "a.jsonl", b"005", b"XXX"
    ),
    "an edit half way": lambda source: _edit_keeping_size_and_date(source / "c.jsonl", b"120", b"XXX"),
    "a shorter file": lambda source: write(source / "c.jsonl", as_jsonl(["little"] * 300)),
    "a file less": lambda source: (source / "b.jsonl").unlink(),
    "a file more": lambda source: write(source / "0.txt", "first"),
    "another name": lambda source: (source / "a.jsonl").rename(source / "a1.jsonl"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_inputs_that_changed_since_an_unfinished_run_leave_no_stale_shard(source, out, texts, change):
    interrupt(source, out, texts[250])
    CHANGES[change](source)
    with pytest.warns(UserWarning, match="had changed since the unfinished run"):
        run(source, out, Counting())
    assert contents(out) == fresh(source, Counting())


def test_another_tokenizer_makes_every_shard_again(source, out, texts, own_model):
    interrupt(source, out, texts[250])
    with pytest.warns(UserWarning, match="had changed since the unfinished run"):
        assert run(source, out, own_model).reused == 0
    assert contents(out) == fresh(source, own_model)


def test_skipping_in_an_unfinished_run_does_not_carry_over(source, out, texts):
    write(source / "a.jsonl", as_jsonl(texts[:20]) + b"{broken\n")
    interrupt(source, out, texts[250], skip_bad=True)
    with pytest.raises(jl.DataError, match="line 21"):
        run(source, out, Counting())
    with pytest.warns(UserWarning, match="Skipped 1 bad record:"):
        assert run(source, out, Counting(), skip_bad=True).skipped == 1


@pytest.mark.parametrize(
    "pattern", ["shard-00000-*.tokens.npy", "shard-00002-00001-*", "*.receipt-00002-00000.json"]
)
@pytest.mark.parametrize("damage", [os.unlink, lambda path: write(path, path.read_bytes()[:-1] + b"\xff")])
def test_unfinished_work_that_was_damaged_is_done_again(source, out, texts, pattern, damage):
    interrupt(source, out, texts[250])
    damage(next(out.glob(pattern)))
    run(source, out, Counting())
    assert contents(out) == fresh(source, Counting())


def test_a_file_that_changes_during_the_run_is_noticed(source, out, texts):
    class Meddling(Counting):
        def encode(self, text):
            if text == texts[250]:
                write(source / "a.jsonl", as_jsonl(["other"]))
            return super().encode(text)

    with pytest.raises(jl.DataError, match=r"a\.jsonl changed while it was being tokenized"):
        run(source, out, Meddling())
    assert not (out / "manifest.json").exists()


def test_the_same_call_leaves_a_finished_corpus_as_it_is(source, out):
    first = run(source, out)
    dates = {path: path.stat().st_mtime_ns for path in out.iterdir()}
    write(out / "UNFINISHED", locks.UNFINISHED_NOTICE)  # As if it had been killed just after the manifest.
    write(out / "UNFINISHED.receipt-00000.json", "{}")
    again = run(source, out)
    assert (again.tokens, again.reused) == (first.tokens, first.shards)
    assert dates == {path: path.stat().st_mtime_ns for path in out.iterdir()}


@pytest.mark.parametrize("change", CHANGES)
def test_a_finished_corpus_of_other_inputs_is_replaced_only_when_asked(source, out, change):
    run(source, out)
    write(out / "notes.txt", "mine")
    write(out / "shard-1.npy", "mine too")
    before = contents(out)
    CHANGES[change](source)
    with pytest.raises(FileExistsError, match=r"made from other inputs.*--overwrite"):
        run(source, out)
    assert contents(out) == before
    run(source, out, overwrite=True)
    assert contents(out) == {**fresh(source), "notes.txt": b"mine", "shard-1.npy": b"mine too"}


def test_a_finished_corpus_of_another_tokenizer_or_with_damage_is_not_called_done(source, out, own_model):
    run(source, out)
    with pytest.raises(FileExistsError, match=r"another tokenizer: bytes \(end id 256\), not own.model"):
        run(source, out, own_model)
    with pytest.raises(FileExistsError, match=r"not bytes \(0\)"):
        run(source, out, jl.load_tokenizer("bytes", eos=0))
    next(out.glob("*.ends.npy")).unlink()
    with pytest.raises(FileExistsError, match=r"damaged: .*ends.npy is missing"):
        run(source, out)
    write(out / "manifest.json", "{")
    with pytest.raises(FileExistsError, match=r"manifest.json is damaged.*--overwrite"):
        run(source, out)
    run(source, out, overwrite=True)
    assert contents(out) == fresh(source)


def test_an_overwrite_that_fails_leaves_the_old_corpus_whole(source, out, texts):
    run(write(source.with_name("old.txt"), "old"), out)
    before = contents(out)
    with pytest.raises(jl.DataError):
        run(source, out, field="misspelt", overwrite=True)
    assert contents(out) == before
    interrupt(source, out, texts[250], overwrite=True)
    assert documents_in(out) == byte_ids(["old"])
    assert run(source, out, Counting(), overwrite=True).reused > 5
    assert contents(out) == fresh(source, Counting())


def test_a_folder_that_is_not_ours_is_written_to_only_when_asked(source, out):
    write(out / "thesis.tex", "mine")
    with pytest.raises(FileExistsError, match=r"is not a jaxloader corpus: it holds thesis\.tex"):
        run(source, out)
    assert os.listdir(out) == ["thesis.tex"]
    run(source, out, overwrite=True)
    assert contents(out) == {**fresh(source), "thesis.tex": b"mine"}


@pytest.mark.parametrize("name", ["manifest.json", "UNFINISHED"])
def test_someone_elses_file_with_one_of_our_names_is_never_replaced(source, out, name):
    write(out / name, '{"name": "my app"}')
    with pytest.raises(FileExistsError, match=f"{name} was not written by jaxloader"):
        run(source, out, overwrite=True)
    assert contents(out) == {name: b'{"name": "my app"}'}


def test_a_system_without_unnamed_files_gives_the_same_folder(source, out, monkeypatch):
    expected = fresh(source)
    monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)
    run(source, out)
    assert contents(out) == expected
    assert all(path.stat().st_mode == (source / "a.jsonl").stat().st_mode for path in out.iterdir())

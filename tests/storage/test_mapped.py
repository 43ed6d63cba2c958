"""Memory-mapped files: noticing changes, and paging."""

import mmap
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxloader import DataError, load_tokens
from jaxloader.corpus.corpus import store_of
from jaxloader.storage import address_space, mapped
from jaxloader.storage.files import LocalFile
from tests.storage.samples import IDS, ROWS, rows


def test_files_that_cannot_be_mapped_are_still_read(tmp_path, monkeypatch):
    def refuse(descriptor, size):
        raise address_space.MapError

    monkeypatch.setattr(address_space, "map_file", refuse)
    np.save(tmp_path / "a.npy", IDS)
    assert np.array_equal(rows(load_tokens(tmp_path / "a.npy")), ROWS)


def test_frequent_reads_check_many_files_at_a_limited_rate_and_still_find_a_change(tmp_path, monkeypatch):
    for number, part in enumerate(np.split(IDS, 100)):
        np.save(tmp_path / f"{number}.npy", part)
    store, starts = store_of(load_tokens(tmp_path)), np.arange(100) * 1000
    clock, checked, check = [5.0], [], LocalFile.check
    monkeypatch.setattr(mapped, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(LocalFile, "check", lambda file: checked.append(file) or check(file))
    for _ in range(100):
        store.windows(starts, 9)
    assert mapped.CHECKS_PER_SECOND <= len(checked) <= 2 * mapped.CHECKS_PER_SECOND
    os.truncate(tmp_path / "7.npy", 0)
    clock[0] += 100 / mapped.CHECKS_PER_SECOND + 1e-6
    with pytest.raises(DataError, match=r"7\.npy changed"):
        store.windows(starts, 9)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")
@pytest.mark.parametrize("most_maps", [mapped.MOST_MAPS, 0], ids=["mapped", "positional"])
def test_cold_shuffled_reads_take_little_more_than_their_rows_from_the_disk(tmp_path, most_maps, monkeypatch):
    def from_disk():
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    monkeypatch.setattr(mapped, "MOST_MAPS", most_maps)
    monkeypatch.setattr(mapped, "SMALL_CORPUS_BYTES", 0)
    with (tmp_path / "a").open("wb") as file:
        np.tile(IDS, 160).tofile(file)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    corpus, width = load_tokens(tmp_path / "a"), mmap.PAGESIZE // 4 + 1
    starts = np.random.default_rng(0).integers(0, len(corpus) - width, (5, 64))
    store_of(corpus).windows(starts[0], width)
    before = from_disk()
    used = sum(store_of(corpus).windows(row, width).nbytes for row in starts[1:])
    if from_disk() == before:
        pytest.skip("the temporary folder is not on a disk")
    assert from_disk() - before <= 4 * used


@pytest.mark.parametrize(("size", "read_ahead"), [(1 << 30, True), (1 << 39, False)])
def test_paging_follows_the_share_of_rows_that_fault(monkeypatch, size, read_ahead):
    faults = [0]
    monkeypatch.setattr(mapped, "major_faults", lambda: faults[0])
    monkeypatch.setattr(mapped, "memory_size", lambda: 1 << 40)
    policy = mapped.PagingPolicy(size)

    def read(share):
        policy.sample(1024, lambda few: faults.__setitem__(0, faults[0] + int(len(range(1024)[few]) * share)))
        policy.record_faults(int(1024 * share))
        return policy.cold, policy.read_ahead

    assert read(1.0) == read(0.5) == (True, False)
    assert read(0.1) == (not read_ahead, read_ahead)
    assert read(1.0) == (True, False)
    assert read(0.0) == (False, read_ahead)

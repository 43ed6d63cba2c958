"""What every location promises: a disk, fsspec's memory, S3, GCS and, as far as it can, a web server."""

import errno
import io
import os
import pickle
import uuid
from typing import NamedTuple

import fsspec
import pytest

from jaxloader.storage import locks
from jaxloader.storage.discovery import list_files, locate, locate_all, walk
from jaxloader.storage.files import ReadRequest, fill
from jaxloader.storage.locations import Location

CONTENT = bytes(range(256)) * 40
NAMES = [
    "10.bin",
    "2.bin",
    "a b+c&é.bin",
    "empty",
    "inner/deep/x.bin",
    "inner/y.txt",
    ".hidden",
    ".git/z.bin",
]
BUCKETS = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "gcs")]
LISTING = ["disk", "memory", *BUCKETS]

lists = pytest.mark.parametrize("place", LISTING, indirect=True)


class Site(NamedTuple):
    url: str
    options: dict
    filesystem: fsspec.AbstractFileSystem
    """Another way to the same files, at `root`."""
    root: str

    def at(self, name=""):
        return locate(f"{self.url}/{name}".rstrip("/"), self.options)


@pytest.fixture(params=[*LISTING, "web"])
def place(request, tmp_path, botocore_session):
    local = fsspec.filesystem("file", auto_mkdir=True)
    if request.param == "disk":
        site = Site(str(tmp_path), {}, local, str(tmp_path))
    elif request.param == "web":
        server = request.getfixturevalue("server")
        site = Site(f"{server.url}/files", {}, local, f"{server.folder}/files")
    elif request.param == "memory":
        site = Site(url := f"memory://{uuid.uuid4().hex}", {}, fsspec.filesystem("memory"), url)
    else:
        bucket = request.getfixturevalue(request.param)
        site = Site(url := f"{bucket.url}/{uuid.uuid4().hex}", bucket.storage_options, bucket.filesystem, url)
    site.filesystem.pipe({f"{site.root}/{name}": b"" if name == "empty" else CONTENT for name in NAMES})
    return site


def relative(site, locations):
    return [location.path.removeprefix(f"{site.url}/") for location in locations]


def test_a_file_is_read_whole_by_range_and_as_a_stream(place):
    folder = place.at()
    for location in (folder / "a b+c&é.bin", pickle.loads(pickle.dumps(folder / "2.bin"))):
        assert location.read() == CONTENT and location.info().size == len(CONTENT)
        file, targets = location.file(), [bytearray(7), bytearray(3000)]
        fill([ReadRequest(file, 9000, memoryview(targets[0])), ReadRequest(file, 1, memoryview(targets[1]))])
        assert targets == [CONTENT[9000:9007], CONTENT[1:3001]]
        assert (file.read(len(CONTENT) - 2, 9), file.read(len(CONTENT), 9)) == (CONTENT[-2:], b"")
        with location.open() as stream:
            assert stream.read(3) == CONTENT[:3]
            assert stream.seek(-5, io.SEEK_END) == len(CONTENT) - 5 and stream.read() == CONTENT[-5:]
    with (folder / "empty").open() as stream:
        assert stream.read() == (folder / "empty").read() == b""


def test_what_is_absent_is_told_from_what_is_there(place):
    folder = place.at()
    assert [folder.has(name) for name in ("2.bin", "empty", "2", "inner", "absent")] == [1, 1, 0, 0, 0]
    assert (folder / "2.bin").is_file() and not (folder / "inner").is_file() and not folder.is_file()
    absent = folder / "absent"
    assert absent.read() is None and not absent.exists() and absent.names() == []
    for use in (Location.info, Location.file, Location.open):
        with pytest.raises(FileNotFoundError, match="absent"):
            use(absent)


def test_a_new_version_is_seen_and_an_open_file_never_reads_it(place):
    location = place.at("2.bin")
    file, before = location.file(), location.info()
    place.filesystem.pipe(f"{place.root}/2.bin", CONTENT[1:])
    assert location.info().version != before.version and location.read() == CONTENT[1:]
    with pytest.raises(ValueError, match=r"2\.bin changed"):
        file.read(0, 5)


def test_locations_are_equal_if_they_name_one_thing(place):
    folder = place.at()
    assert {folder / "2.bin", place.at("2.bin"), (folder / "2.bin/x").parent} == {folder / "2.bin"}
    assert folder / "2.bin" != folder / "10.bin" and str(folder / "2.bin") == f"{place.url}/2.bin"


@lists
def test_a_folder_is_listed_and_walked_in_one_order_everywhere(place):
    folder = place.at()
    assert [(str(each).removeprefix(place.url), *names) for each, *names in walk(folder)] == [
        ("", [".git", "inner"], [".hidden", "10.bin", "2.bin", "a b+c&é.bin", "empty"]),
        ("/.git", [], ["z.bin"]),
        ("/inner", ["deep"], ["y.txt"]),
        ("/inner/deep", [], ["x.bin"]),
    ]
    with pytest.raises(NotADirectoryError):
        (folder / "2.bin").names()


@lists
def test_files_folders_and_globs_stand_for_the_same_files_everywhere(place):
    visible = ["2.bin", "10.bin", "a b+c&é.bin", "empty", "inner/deep/x.bin", "inner/y.txt"]
    expected = {
        "": visible,
        "**": visible,
        "*": visible,
        ".hidden": [".hidden"],
        "?.bin": ["2.bin"],
        "[12]*": ["2.bin", "10.bin"],
        "**/*.bin": [*visible[:3], "inner/deep/x.bin"],
        "in*/*.txt": ["inner/y.txt"],
    }
    given = [f"{place.url}/{pattern}" for pattern in [*expected, "*.npy", "absent"]]
    *found, unmatched, absent = locate_all(given, place.options)
    assert [relative(place, list_files(each)) for each in found] == list(expected.values())
    for each in (unmatched, absent):
        with pytest.raises(FileNotFoundError, match="There is no file at"):
            list_files(each)


@lists
def test_a_file_appears_whole_or_not_at_all(place):
    folder = place.at("new")
    with folder.temporary_file() as draft:
        draft.write(b"never published")
    with folder.temporary_file() as draft:
        draft.write(b"first")
        assert folder.names() == []
        (folder / "a").publish(draft, replace=False)
    with folder.temporary_file() as draft, pytest.raises(FileExistsError, match="That file was kept"):
        (folder / "a").publish(draft, replace=False)
    assert place.filesystem.cat_file(f"{place.root}/new/a") == b"first"
    (folder / "a").write(b"second")
    assert (folder / "b").create(b"mine") and [(folder / name).read() for name in "ab"] == [
        b"second",
        b"mine",
    ]
    folder.delete(["a", "absent"])
    assert folder.names() == ["b"]


@lists
def test_one_run_holds_a_folder_at_a_time(place, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.2)
    folder = place.at("new")
    with locks.locked(folder) as first:
        with pytest.raises(BlockingIOError, match="Another run"), locks.locked(folder):
            pass
        first.check()
    with locks.locked(folder), pytest.raises(OSError, match="no longer held"):
        first.check()


def test_a_walk_follows_links_but_not_back_up(tmp_path):
    (tmp_path / "data/inner").mkdir(parents=True)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/x").touch()
    (tmp_path / "data/inner/up").symlink_to(tmp_path / "data")
    (tmp_path / "data/link").symlink_to(tmp_path / "other")
    assert [str(file) for file in list_files(locate(tmp_path / "data"))] == [f"{tmp_path}/data/link/x"]


def test_a_file_whose_bytes_did_not_reach_the_disk_is_not_published(tmp_path, monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fsync(descriptor):
        if failures:  # Linux reports a failed write once, and then takes the pages for clean.
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="Input/output"):
        locate(tmp_path / "a").write(CONTENT)
    assert not list(tmp_path.iterdir())

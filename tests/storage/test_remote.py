"""What is asked of a server that behaves: which bytes, of which version, and in how many requests."""

import pickle
import re
import sys
import uuid

import fsspec
import numpy as np
import pytest

from jaxloader import DataError, load_tokens
from jaxloader.corpus import index
from jaxloader.corpus.corpus import store_of
from jaxloader.storage.discovery import locate
from jaxloader.storage.files import LocalFile
from jaxloader.storage.remote import files
from tests.corpus.writers import FORMATS, write, write_folder
from tests.storage.samples import ENDS, IDS, ROWS, SECRET, STARTS, Remote, assert_same, google_token, rows
from tests.storage.web_server import serving, version_of


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_reads_over_http_with_its_side_files(server, site, kind):
    path = write(kind, site / "b c", IDS, ENDS)
    corpus = load_tokens(f"{server.url}/bucket/{path.name}")
    assert_same(pickle.loads(pickle.dumps(corpus)), load_tokens(path))


@pytest.mark.parametrize("absent", [403, 200])
def test_side_files_may_be_absent_in_the_other_ways_that_servers_have(server, absent):
    server.absent = absent
    assert np.array_equal(rows(load_tokens(f"{server.url}/bucket/a.bin")), ROWS)


def test_only_the_rows_asked_for_are_fetched_and_side_by_side(server, remote):
    corpus = remote.open()
    assert server.sent < 10_000
    server.sent, server.delay = 0, 0.1
    assert np.array_equal(rows(corpus), ROWS)
    assert server.sent == ROWS.nbytes
    assert server.busiest >= 10


def test_rows_in_order_take_one_request(server, remote):
    corpus = remote.open()
    server.requests.clear()
    store_of(corpus).windows(np.arange(100) * 64, 65)
    assert len(server.requests) == 1


def test_a_large_remote_index_is_not_downloaded(server, site, monkeypatch):
    monkeypatch.setattr(index, "MAX_REMOTE_ENDS_IN_MEMORY", 0)
    path = write("megatron", site / "m", IDS, list(range(1, 100_001)))
    corpus = load_tokens(f"{server.url}/bucket/m")
    assert store_of(corpus).boundaries(np.array([70_000]), 4)[1].tolist() == [1, 2, 3]
    assert server.sent < path.with_suffix(".idx").stat().st_size / 8


def test_a_server_that_ignores_ranges_serves_small_files_and_large_ones_need_a_cache(
    server, tmp_path, monkeypatch
):
    server.always("whole")
    url = f"{server.url}/bucket/a.bin"
    corpus = load_tokens(url)
    server.requests.clear()
    assert np.array_equal(rows(corpus), ROWS)
    assert len(server.requests) == 1
    monkeypatch.setattr(files, "MAX_BYTES_WITHOUT_RANGES", 1000)
    with pytest.raises(DataError, match="without cache_limit"):
        load_tokens(url, cache_dir=tmp_path / "cache", cache_limit=10**6)
    with pytest.raises(DataError, match="cache_dir="):
        load_tokens(url)
    assert np.array_equal(load_tokens(url, cache_dir=tmp_path / "cache")[:], IDS)


def test_missing_empty_and_unfinished_things_on_a_web_server_are_told_apart(server, site):
    (site / "empty.bin").touch()
    folder = write("jaxloader", site / "half", IDS)
    (folder / "manifest.json").rename(folder / "UNFINISHED")
    shard = next(folder.glob("*.tokens.npy")).name
    with pytest.raises(FileNotFoundError, match="absent"):
        load_tokens(f"{server.url}/bucket/absent")
    for name, cause in (
        ("empty.bin", "empty"),
        ("half/", "unfinished"),
        (f"half/{shard}", "unfinished"),
        ("*", "list"),
    ):
        with pytest.raises(DataError, match=cause):
            load_tokens(f"{server.url}/bucket/{name}")


def test_any_fsspec_filesystem_works_beside_local_files_and_notices_a_change(tmp_path):
    filesystem, folder = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    filesystem.pipe({f"{folder}/10.bin": IDS[500:900].tobytes(), f"{folder}/9.bin": IDS[:500].tobytes()})
    rest = write("npy", tmp_path / "rest", IDS[900:])
    for url in (folder, f"{folder}/*.bin"):
        corpus = load_tokens([url, rest])
        assert np.array_equal(store_of(corpus).windows(np.array([450]), 500)[0], IDS[450:950])
    filesystem.pipe(f"{folder}/9.bin", IDS[1:501].tobytes())
    with pytest.raises(DataError, match=f"{folder}/9.bin changed"):
        corpus[:5]
    filesystem.rm(folder, recursive=True)


def test_each_run_of_neighbouring_rows_takes_one_request(server, remote):
    corpus, rng = remote.open(), np.random.default_rng(0)
    starts = rng.permutation((np.arange(10)[:, None] * 9000 + np.arange(20) * 64).ravel())
    server.requests.clear()
    assert np.array_equal(store_of(corpus).windows(starts, 65), IDS[starts[:, None] + np.arange(65)])
    assert len(server.requests) == 10


def test_a_row_from_gcs_is_one_request_for_the_generation_that_was_opened(server, site):
    options = {"token": google_token(), "endpoint_url": server.url, "requester_pays": "payer"}
    corpus, generation = Remote("gs://bucket", options).open(), version_of(IDS.tobytes())
    server.old[generation] = IDS.tobytes()  # As a bucket with versions keeps it.
    IDS[::-1].tofile(site / "a.bin")
    server.requests.clear()
    assert np.array_equal(corpus[7:99], IDS[7:99])
    assert server.requests == [
        f"/download/storage/v1/b/bucket/o/a.bin?alt=media&generation={generation}&userProject=payer"
    ]
    assert server.authorizations == {f"Bearer {SECRET}"}


@pytest.mark.parametrize(
    "remote", ["gs", "s3", pytest.param("s3 without links", marks=pytest.mark.slow)], indirect=True
)
def test_a_url_may_choose_a_version_of_its_own_file_only(server, site, remote, tmp_path):
    path = write("datatrove", site / "d", IDS, ENDS)
    version = version_of(old := path.read_bytes())
    server.old[version] = old
    write("datatrove", site / "d", IDS[::-1], ENDS)
    for spelling in ("?generation=", "#") if remote.url.startswith("gs") else ("?versionId=",):
        for cache_dir in (None, tmp_path / "cache"):
            corpus = remote.open(f"{path.name}{spelling}{version}", cache_dir=cache_dir)
            assert np.array_equal(pickle.loads(pickle.dumps(corpus))[:], IDS)
            assert list(corpus.document_ends) == list(ENDS)
            assert np.array_equal(remote.open(path.name, cache_dir=cache_dir)[:], IDS[::-1])
        with pytest.raises(FileNotFoundError):
            remote.open(f"{path.name}{spelling}1")
    assert all(f"{path.name}?" in request for request in server.requests if version in request)


def test_what_is_named_opens_without_leave_to_list(server, site, remote):
    server.absent = 403  # As S3 and GCS answer then.
    write("megatron", site / "m", IDS, ENDS)
    write("jaxloader", site / "ours", IDS, ENDS)
    for name in ("a.bin", "m.bin", "m", "ours/manifest.json", "ours"):
        assert np.array_equal(rows(remote.open(name)), ROWS)
    with pytest.raises(PermissionError):
        remote.open("absent")


def test_a_corpus_folder_opens_in_a_few_requests_however_many_shards_it_has(server, site, remote):
    write_folder(site / "ours", [(part, [len(part)]) for part in np.split(IDS, 20)])
    corpus = remote.open("ours")
    assert len(server.requests) <= 5
    assert np.array_equal(rows(corpus), ROWS)


def test_a_file_of_known_size_opens_without_a_request_and_is_checked_by_each_read(server, site, remote):
    location = locate(f"{remote.url}/a.bin", remote.storage_options)
    file, wrong = location.file(IDS.nbytes), location.file(IDS.nbytes - 2)
    assert not server.requests
    assert file.read(0, 8) == IDS[:4].tobytes() and len(server.requests) == 1
    with pytest.raises(DataError, match="bytes and now has 200,000"):
        wrong.read(0, 8)
    IDS[::-1].tofile(site / "a.bin")
    with pytest.raises(DataError, match="changed"):
        file.read(0, 8)


def test_local_rows_beside_remote_ones_are_still_gathered_from_their_maps(
    server, site, tmp_path, monkeypatch
):
    IDS[30_000:60_000].tofile(site / "middle.bin")
    first, last = (
        write("npy", tmp_path / "first", IDS[:30_000]),
        write("npy", tmp_path / "last", IDS[60_000:]),
    )
    store = store_of(load_tokens([first, f"{server.url}/bucket/middle.bin", last]))
    for starts in ([29_935, 29_936, 29_999, 30_000, 59_935, 59_936, 59_999, 60_000], [40_000], [5, 70_000]):
        assert np.array_equal(
            store.windows(np.array(starts), 65), IDS[np.array(starts)[:, None] + np.arange(65)]
        )
    monkeypatch.setattr(LocalFile, "fill", lambda requests: pytest.fail("a local row was read by request"))
    server.requests.clear()
    assert np.array_equal(store.windows(STARTS, 65), ROWS)
    assert len(server.requests) == ((STARTS >= 30_000) & (STARTS < 60_000)).sum()


def test_http_proxy_is_followed(site, server, remote, monkeypatch):
    with serving(site.parent) as proxy:  # It answers for any host, from the same folder.
        monkeypatch.setenv("http_proxy", proxy.url)
        assert np.array_equal(remote.open()[:], IDS)
        assert not server.requests and all(request.startswith(server.url) for request in proxy.requests)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        proxy.requests.clear()
        assert np.array_equal(remote.open()[:], IDS) and not proxy.requests


def test_s3_express_is_signed_as_s3fs_signs_it(server, site):
    name = "tokens--usw2-az1--x-s3"
    site.rename(site.with_name(name))
    options = {"key": "DUMMYKEY12345", "secret": SECRET, "endpoint_url": server.url}
    options["client_kwargs"] = {"region_name": "us-west-2"}
    fsspec.filesystem("s3", skip_instance_cache=True, **options).cat_file(f"{name}/a.bin", start=0, end=8)
    expected = {re.search("Credential=[^,]*", each)[0] for each in server.authorizations}
    server.authorizations.clear()
    assert np.array_equal(Remote(f"s3://{name}", options).open()[:], IDS)
    assert {re.search("Credential=[^,]*", each)[0] for each in server.authorizations} == expected
    assert any(each.startswith("Credential=SESSIONKEY") and "/s3express/" in each for each in expected)


def test_a_container_before_the_account_is_kept(monkeypatch):
    class Azure(fsspec.get_filesystem_class("memory")):
        """Reads its URLs as adlfs does."""

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(re.sub("abfss://([^@/]*)@[^/]*", r"/\1", path))

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "abfss", Azure)
    container = uuid.uuid4().hex
    Azure().pipe(f"/{container}/data/a.bin", IDS.tobytes())
    for name in ("data/a.bin", "data", "data/*.bin"):
        assert np.array_equal(load_tokens(f"abfss://{container}@account.dfs.core.windows.net/{name}")[:], IDS)
    Azure().rm(f"/{container}", recursive=True)


@pytest.mark.parametrize("absent", [200, 404])
def test_a_web_folder_without_a_manifest_is_said_to_be_unlistable(server, absent):
    server.absent = absent
    with pytest.raises((DataError, FileNotFoundError), match="cannot be listed"):
        load_tokens(f"{server.url}/bucket/")


def test_no_index_is_looked_for_beside_a_whole_bucket(server):
    with pytest.raises(FileNotFoundError, match="gs://bucket"):
        load_tokens("gs://bucket", storage_options={"token": "anon", "endpoint_url": server.url})
    assert not [request for request in server.requests if ".idx" in request]

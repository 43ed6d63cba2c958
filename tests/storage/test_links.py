"""Redirects to signed links, and the Hugging Face Hub, which is imitated by two servers on loopback."""

import pickle

import fsspec
import numpy as np
import pytest

from jaxloader import DataError, load_records, load_tokens
from jaxloader.storage.discovery import list_files, locate_all
from tests.storage.samples import IDS, ROWS, SECRET, Remote, everything_said, rows
from tests.storage.web_server import serving


@pytest.fixture
def downloads(server, site):
    """The server that `/resolve/` redirects to."""
    with serving(site.parent) as server.downloads:
        yield server.downloads


@pytest.fixture
def hub(server):
    return Remote("hf://datasets/org/bucket", {"endpoint": server.url, "token": "hf_dummytoken"})


@pytest.fixture(params=["hf", "http"])
def redirecting(request, server, downloads, hub):
    options = {"headers": {"Authorization": "Bearer hf_dummytoken"}}
    return hub if request.param == "hf" else Remote(f"{server.url}/datasets/org/bucket/resolve/main", options)


def resolves(server):
    return sum(request.endswith("/resolve/main/a.bin") for request in server.requests)


def test_a_row_from_the_hub_takes_only_its_own_bytes(server, hub):
    corpus = hub.open()
    server.sent = 0
    server.requests.clear()
    assert np.array_equal(corpus[100:165], IDS[100:165])
    assert (server.sent, len(server.requests)) == (130, 1)


def test_a_link_is_requested_once_until_it_expires(server, downloads, redirecting):
    corpus = redirecting.open()
    assert np.array_equal(rows(corpus), ROWS) and resolves(server) == 1
    downloads.faults = iter([503, "drop", "cut"])
    assert np.array_equal(rows(corpus), ROWS) and resolves(server) == 1
    downloads.link_number += 1
    assert np.array_equal(rows(corpus), ROWS) and resolves(server) == 2
    assert np.array_equal(rows(pickle.loads(pickle.dumps(corpus))), ROWS) and resolves(server) == 3


def test_a_server_that_refuses_head_is_still_read(server):
    server.faults = iter([405])
    assert np.array_equal(rows(Remote(f"{server.url}/datasets/org/bucket/resolve/main", {}).open()), ROWS)


def test_a_link_is_sent_as_it_was_given_and_without_the_users_token(server, downloads, redirecting):
    assert np.array_equal(rows(redirecting.open()), ROWS)
    assert set(downloads.requests) == {f"/bucket/a.bin?{downloads.signature}"}
    assert (server.authorizations, downloads.authorizations) == ({"Bearer hf_dummytoken"}, {None})


@pytest.mark.parametrize("way", ["login", "session"])
def test_no_kind_of_credential_follows_a_redirect_to_another_host(server, downloads, way):
    url = server.url.replace("://", "://me:hushword@") if way == "login" else server.url
    options = {"client_kwargs": {"headers": {"Authorization": SECRET}}} if way == "session" else {}
    assert np.array_equal(rows(Remote(f"{url}/datasets/org/bucket/resolve/main", options).open()), ROWS)
    assert None not in server.authorizations and downloads.authorizations == {None}


def test_a_link_that_is_refused_at_once_is_a_permission_error_without_its_signature(downloads, redirecting):
    downloads.always(403)
    with pytest.raises(PermissionError, match=r"a\.bin") as caught:
        redirecting.open()
    assert "hush" not in everything_said(caught.value) and "dummytoken" not in everything_said(caught.value)


def test_a_new_link_to_other_content_is_refused(site, downloads, redirecting):
    corpus = redirecting.open()
    IDS[::-1].tofile(site / "a.bin")
    downloads.link_number += 1
    with pytest.raises(DataError, match=r"a\.bin changed"):
        rows(corpus)


def test_opening_the_files_of_a_repository_costs_only_its_listing(server, site, downloads, hub):
    for number in range(50):
        (site / f"{number}.jsonl").write_text('{"text": "a"}\n')
    locations = list_files(*locate_all([f"{hub.url}/*.jsonl"], hub.storage_options))
    files = [location.file() for location in locations]
    assert [file.size for file in files] == [14] * 50 and len(server.requests) <= 4
    assert files[7].read(2, 4) == b"text" and len(downloads.requests) == 1


@pytest.mark.parametrize("gated", ["/datasets/", "/api/"], ids=["downloads", "listing"])
def test_a_gated_repository_is_a_permission_error_at_once(server, site, hub, gated, monkeypatch):
    server.gated = gated
    with pytest.raises(PermissionError, match="gated, accept its terms"):
        hub.open()
    assert resolves(server) <= 2  # One HEAD and one GET.
    (site / "a.jsonl").write_text('{"text": "a"}\n')
    monkeypatch.setitem(fsspec.config.conf, "hf", hub.storage_options)
    with pytest.raises(PermissionError, match="gated"):
        load_records(f"{hub.url}/a.jsonl")


@pytest.mark.parametrize("header", [("Retry-After", "120"), ("RateLimit", '"resolvers";r=0;t=120')], ids=str)
@pytest.mark.parametrize("moment", ["listing", "reading"])
def test_the_hubs_rate_limit_is_waited_out(server, downloads, hub, pauses, header, moment):
    server.retry_header, server.retry_after = header
    corpus = hub.open()
    downloads.link_number += 1
    server.faults = iter([429])
    with pytest.warns(UserWarning, match="throttling"):
        assert np.array_equal((hub.open() if moment == "listing" else corpus)[:5], IDS[:5])
    assert pauses == [120]


def test_a_missing_file_on_the_hub_is_not_found(hub):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_tokens(f"{hub.url}/absent.bin", storage_options=hub.storage_options)

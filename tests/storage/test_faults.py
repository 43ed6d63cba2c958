"""A server that misbehaves gives the right ids or an error, however it is spoken to."""

import datetime
import email.utils
import gzip
import itertools
import os
import pickle
import time

import numpy as np
import pytest

from jaxloader import DataError, load_tokens
from jaxloader.storage.discovery import list_files, locate, locate_all
from jaxloader.storage.remote import concurrency, connection, http
from tests.corpus.writers import write
from tests.storage.samples import ENDS, IDS, ROWS, STARTS, everything_said, rows
from tests.storage.web_server import PAGE

NOTICES = ["chunked page", "chunked notice", "short page", "short notice", "ranged page"]


@pytest.mark.parametrize(
    "fault", ["drop", "cut", "short", "shifted", "whole", "chunked", *NOTICES, 408, 500, 503, 429, 401]
)
def test_a_fault_is_retried_and_never_becomes_wrong_ids(server, remote, fault):
    corpus = remote.open()
    server.faults = iter([fault, None] * (4 if fault == 401 else 20))
    assert np.array_equal(rows(corpus), ROWS)
    server.faults = iter([fault] * 3)
    assert np.array_equal(corpus[500:900], IDS[500:900])


def test_opening_is_retried_too(server, remote):
    server.faults = iter(["drop", 503, None, 500, None, "drop"] * 3)
    assert len(remote.open()) == len(IDS)


def test_s3_reads_go_on_where_signed_links_are_refused(server, remote):
    corpus = remote.open()
    server.always("no links")
    for _ in range(5):
        server.requests.clear()
        assert np.array_equal(rows(corpus), ROWS)
    assert len(server.requests) == len(STARTS)


@pytest.mark.slow
@pytest.mark.parametrize("remote", ["http", "gs", "s3"], indirect=True)
@pytest.mark.parametrize("notice", NOTICES)
def test_one_notice_at_any_point_of_opening_is_taken_for_no_file(server, site, remote, notice):
    write("megatron", site / "m", IDS, ENDS)
    remote.open("m.bin")
    for place in range(len(server.requests)):
        server.faults = iter([None] * place + [notice])
        corpus = remote.open("m.bin")
        assert (len(corpus), len(corpus.document_ends)) == (len(IDS), len(ENDS))


@pytest.mark.parametrize("notice", NOTICES)
@pytest.mark.parametrize("usually", [None, "whole", "chunked"])
def test_a_notice_that_stays_is_an_error_wherever_the_bytes_would_go(server, site, tmp_path, usually, notice):
    (site / "a.bin").write_bytes(IDS.tobytes()[: len(PAGE)])  # So that its size does not give the page away.
    url = f"{server.url}/bucket/a.bin"
    for read in (
        lambda: load_tokens(url, "uint16")[:],
        lambda: load_tokens(url, "uint16", cache_dir=tmp_path / "whole")[:],
        lambda: load_tokens(url, "uint16", cache_dir=tmp_path / "pages", cache_limit=10**6)[:],
        lambda: list_files(*locate_all([url]))[0].read(),
        lambda: locate(url).open().read(),
    ):
        server.faults = itertools.chain([usually] * (2 if usually else 1), itertools.repeat(notice))
        with pytest.raises(
            (ConnectionError, DataError), match=r"web page|something else|changed|not a Megatron index"
        ):
            read()


def test_the_rest_of_a_capped_answer_is_asked_for(server, remote):
    corpus = remote.open()
    server.always("capped")
    server.requests.clear()
    assert np.array_equal(corpus[:], IDS)
    assert len(server.requests) == -(-IDS.nbytes // 30_000)


@pytest.mark.parametrize("fault", ["unframed and cut", "chunked and cut"])
def test_half_a_file_without_a_length_is_never_a_corpus(server, tmp_path, fault):
    server.always(fault)
    for cache_dir in (None, tmp_path / "cache"):
        with pytest.raises(OSError, match=r"a\.bin"):
            load_tokens(f"{server.url}/bucket/a.bin", cache_dir=cache_dir)
    server.faults = itertools.chain([fault], itertools.repeat("chunked"))
    assert np.array_equal(load_tokens(f"{server.url}/bucket/a.bin")[:], IDS)


def test_an_object_that_is_stored_with_an_encoding_is_refused(server, remote, tmp_path):
    corpus, location = remote.open(), locate(f"{remote.url}/a.bin", remote.storage_options)
    server.always("gzip")
    for read in (
        remote.open,
        lambda: remote.open(cache_dir=tmp_path),
        location.read,
        location.open,
        lambda: corpus[:5],
    ):
        with pytest.raises(DataError, match=r"a\.bin.*Content-Encoding 'gzip'.*Upload it again"):
            read()


def test_a_gz_file_that_is_served_with_that_encoding_comes_as_it_is_stored(server, site, remote):
    (site / "a.jsonl.gz").write_bytes(stored := gzip.compress(IDS.tobytes()))
    server.always("gzip")
    assert locate(f"{remote.url}/a.jsonl.gz", remote.storage_options).read() == stored


def test_pauses_between_attempts_double_and_only_one_layer_retries(server, remote, pauses):
    remote.open()
    server.always(500)
    server.requests.clear()
    with pytest.raises(ConnectionError, match=r"a\.bin.*500.*10 attempts"):
        remote.open()
    assert pauses == pytest.approx([0, *(0.1 * 2**n for n in range(7)), 10])
    assert len(server.requests) == 10


@pytest.mark.parametrize("fault", [429, "slow down"])
def test_throttling_is_waited_out_for_minutes_with_a_warning(server, remote, pauses, fault):
    corpus = remote.open()
    server.faults = iter([fault] * 25)
    server.requests.clear()
    with pytest.warns(UserWarning, match=r"a\.bin.*throttling.*10 minutes") as said:
        assert np.array_equal(corpus[:5], IDS[:5])
    assert sum(pauses) > 180 and len(server.requests) == 26
    assert len(said) <= 4 and not [each for each in said if "0123456789" in str(each.message)]


def test_throttling_without_end_is_an_error_after_ten_minutes(server, pauses):
    server.always(429)
    with pytest.warns(UserWarning, match="throttling"), pytest.raises(ConnectionError, match=r"429.*Gave up"):
        load_tokens(f"{server.url}/bucket/a.bin")
    assert 590 <= sum(pauses) <= 600


@pytest.mark.parametrize("as_a_date", [False, True])
def test_retry_after_is_obeyed(server, remote, pauses, as_a_date):
    corpus = remote.open()
    server.faults = iter([503])
    server.retry_after = email.utils.formatdate(time.time() + 90, usegmt=True) if as_a_date else "90"
    with pytest.warns(UserWarning, match="throttling"):
        assert np.array_equal(corpus[:5], IDS[:5])
    assert pauses == [pytest.approx(90, abs=20 * as_a_date)]


def test_a_listing_of_gcs_is_retried_by_us_alone(server, pauses):
    server.always(500)
    with pytest.raises(ConnectionError, match="10 attempts"):
        locate("gs://bucket/folder", {"token": "anon", "endpoint_url": server.url}).names()
    assert len(server.requests) == 10


def test_a_stalled_connection_times_out(server, remote, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(connection, "MAX_ATTEMPTS", 2)
    server.always("stall")
    with pytest.raises(OSError, match=r"(?i)a\.bin.*timeout"):
        remote.open()


def test_a_slow_answer_among_quick_ones_is_asked_for_again(server, remote, monkeypatch):
    corpus = remote.open()
    monkeypatch.setattr(concurrency, "MIN_SLOW_TICKS", 3)
    monkeypatch.setattr(connection, "MAX_ATTEMPTS", 1)  # So that a timeout cannot be what saves it.
    server.faults = iter([None] * 20 + ["stall"])
    server.requests.clear()
    assert np.array_equal(rows(corpus), ROWS)
    assert len(STARTS) < len(server.requests) < 2 * len(STARTS)


def test_a_server_that_turns_slow_for_all_gets_little_more_to_do(server, monkeypatch):
    corpus = load_tokens(f"{server.url}/bucket/a.bin")
    monkeypatch.setattr(concurrency, "MIN_SLOW_TICKS", 3)
    server.faults = itertools.chain([None] * 4, itertools.repeat("late"))
    server.requests.clear()
    assert np.array_equal(rows(corpus), ROWS)
    assert len(server.requests) < 1.75 * len(STARTS)


@pytest.mark.parametrize("status", [401, 403])
def test_denied_access_is_a_permission_error(server, remote, status):
    server.always(status)
    with pytest.raises(PermissionError, match=rf"a\.bin.*{status}.*credentials"):
        remote.open()
    if not remote.url.startswith("http"):
        with pytest.raises(PermissionError, match="credentials"):
            locate(remote.url, remote.storage_options).names()
        with pytest.raises(PermissionError, match="credentials"):  # And not a folder left out in silence.
            list_files(*locate_all([remote.url], remote.storage_options))


@pytest.mark.parametrize("fault", ["drop", "cut", "short", 500, 403, 400])
def test_a_lasting_fault_is_an_os_error_that_holds_no_key(server, remote, fault):
    corpus = remote.open()
    server.always(fault)
    for attempt in (lambda: corpus[5:99], remote.open):
        with pytest.raises(OSError, match=r"bucket/a\.bin") as caught:
            attempt()
        said = everything_said(caught.value)
        assert "0123456789" not in said and "DUMMYKEY" not in said and "Signature" not in said
    server.always(None)
    assert np.array_equal(corpus[5:99], IDS[5:99])


@pytest.mark.parametrize(
    "change", [IDS[::-1].tofile, IDS[:10].tofile, os.unlink], ids=["same size", "cut", "gone"]
)
def test_an_object_that_changes_raises_at_once(site, remote, change):
    corpus = remote.open()
    change(site / "a.bin")
    for each in (corpus, pickle.loads(pickle.dumps(corpus))):
        with pytest.raises(DataError, match="changed"):
            rows(each)


@pytest.mark.parametrize("moment", ["opening", "reading", "listing"])
def test_a_failed_refresh_of_a_google_token_is_retried(server, pauses, moment):
    from google.oauth2.credentials import Credentials

    valid, expired = datetime.datetime(2999, 1, 1), datetime.datetime(2000, 1, 1)
    client = {"token_uri": f"{server.url}/token", "client_id": "dummy", "client_secret": "dummy"}
    token = Credentials("old", refresh_token="dummy", expiry=valid, **client)
    file = locate("gs://bucket/a.bin", {"token": token, "endpoint_url": server.url})
    opened = file.file()
    use = {"opening": file.info, "reading": lambda: opened.read(0, 2), "listing": file.parent.listing}[moment]
    token.expiry, server.faults = expired, iter([400] * 8)
    use()
    assert server.requests.count("/token") == 9 and "Bearer renewed" in server.authorizations
    token.expiry = expired
    server.always(400)
    with pytest.raises(PermissionError, match="token could not be refreshed"):
        file.info()

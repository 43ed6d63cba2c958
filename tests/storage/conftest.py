"""Servers on loopback: the faulty one, and an emulator of GCS."""

import os
import socket
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxloader.storage.remote import concurrency, connection
from tests.s3_server import Bucket
from tests.storage.samples import IDS, SECRET, Remote, google_token
from tests.storage.web_server import serving

# gcsfs reads these as it is imported. Without them it looks for Google's servers.
os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")

S3_WAYS = ("s3", "s3 without links")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site/bucket").mkdir(parents=True)
    IDS.tofile(folder / "a.bin")
    return folder


@pytest.fixture
def server(site, monkeypatch):
    """Pauses before it are short, and no request is made twice for being slow, so that they can be counted."""
    monkeypatch.setattr(connection, "FIRST_PAUSE", 0.0001)
    monkeypatch.setattr(concurrency, "MIN_SLOW_TICKS", 10**9)
    with serving(site.parent) as running:
        yield running


@pytest.fixture(params=["http", "gs", *(pytest.param(way, marks=pytest.mark.slow) for way in S3_WAYS)])
def remote(request, server, botocore_session):
    """The faulty server's bucket, by each way of talking to it."""
    if request.param == "http":
        return Remote(f"{server.url}/bucket", {"headers": {"Authorization": f"Bearer {SECRET}"}})
    if request.param == "gs":
        return Remote("gs://bucket", {"token": google_token(), "endpoint_url": server.url})
    options = {"key": "DUMMYKEY12345", "secret": SECRET, "endpoint_url": server.url}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    return Remote("s3://bucket", options | ({} if request.param == "s3" else {"config_kwargs": {}}))


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, at their longest, on a clock that only they move."""
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(connection, "FIRST_PAUSE", 0.1)
    monkeypatch.setattr(connection, "_jitter", SimpleNamespace(uniform=max))
    monkeypatch.setattr(connection, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: sum(taken)))
    return taken


@pytest.fixture(scope="session")
def botocore_session(tmp_path_factory):
    """Spares each S3 client 0.1 s for botocore's description of S3, and as much for all the certificates."""
    import botocore.httpsession
    import botocore.loaders
    import botocore.session

    loader, bundle = botocore.loaders.create_loader(), tmp_path_factory.mktemp("trust") / "one.pem"
    first, end, _ = (
        Path(botocore.httpsession.get_cert_path(True)).read_bytes().partition(b"END CERTIFICATE-----")
    )
    bundle.write_bytes(first + end)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(botocore.session, "create_loader", lambda _: loader)
        patch.setenv("AWS_CA_BUNDLE", str(bundle))
        yield


@pytest.fixture(scope="session")
def gcs(needs):
    """A `Bucket` in gcp-storage-emulator."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    emulator = needs("gcp_storage_emulator.server").create_server("127.0.0.1", port, True, "bucket")
    with emulator:
        emulator._api._httpd.socket.listen(512)  # It would turn all but 5 waiting connections away.
        yield Bucket("gs://bucket", {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"})


@pytest.fixture(params=["s3", "gcs"])
def bucket(request, botocore_session):
    """A folder of its own in SeaweedFS, or in the emulator."""
    whole = request.getfixturevalue(request.param)
    return whole._replace(url=f"{whole.url}/{uuid.uuid4().hex}")

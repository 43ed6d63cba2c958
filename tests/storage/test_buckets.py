"""Token files in SeaweedFS and in an emulator of GCS, read with the real clients."""

import uuid

import numpy as np
import pytest

import jaxloader as jl
from jaxloader import DataError, load_tokens
from jaxloader.storage.discovery import locate
from tests.corpus.writers import FORMATS, random_ends, write, write_folder
from tests.storage.samples import ENDS, IDS, SECRET, assert_same, everything_said

pytestmark = pytest.mark.slow


def uploaded(bucket, folder):
    bucket.filesystem.pipe(
        {f"{bucket.url}/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    )
    return bucket.url


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_reads_from_a_bucket(bucket, tmp_path, kind):
    path = write(kind, tmp_path / "a b+c", IDS, ENDS)
    url = uploaded(bucket, tmp_path)
    for name in (f"{url}/{path.name}", url, f"{url}/a*"):
        assert_same(load_tokens(name, storage_options=bucket.storage_options), load_tokens(path))


def test_batches_from_a_bucket_equal_the_local_ones(bucket, tmp_path):
    folder = write_folder(tmp_path / "ours", [(part, random_ends(10_000, 50)) for part in np.split(IDS, 10)])
    url = uploaded(bucket, folder)
    corpora = [
        load_tokens(url, storage_options=bucket.storage_options, cache_dir=c)
        for c in (None, tmp_path / "cache")
    ]
    local, *others = (
        jl.DataLoader(jl.TokenDataset(corpus, 128, isolate_documents=True), 8, shuffle=True, prefetch=4)
        for corpus in (load_tokens(folder), *corpora)
    )
    for loader in others:
        batches = iter(loader)
        batches.set_state(iter(local).get_state())
        for step, batch in zip(range(6), batches, strict=False):
            assert np.array_equal(batch.labels, local.batch(step).labels)
            assert np.array_equal(batch.positions, local.batch(step).positions)
        batches.close()


def test_s3_takes_the_signed_links(s3, site):
    url = uploaded(s3._replace(url=f"{s3.url}/{uuid.uuid4().hex}"), site)
    file = locate(f"{url}/a.bin", s3.storage_options).file()
    assert file.read(10, 20) == IDS[5:15].tobytes()
    assert file.connection.driver._links and not file.connection.driver._refusals


def test_s3_reports_changes_absence_and_wrong_keys(s3, site):
    url = uploaded(s3._replace(url=f"{s3.url}/{uuid.uuid4().hex}"), site)
    corpus = load_tokens(f"{url}/a.bin", storage_options=s3.storage_options)
    s3.filesystem.pipe(f"{url}/a.bin", IDS[::-1].tobytes())
    with pytest.raises(DataError, match="changed"):
        corpus[:5]
    for name in (f"{url}/absent", f"{url}/*.npy", "s3://no-such-bucket/a.bin"):
        with pytest.raises(FileNotFoundError):
            load_tokens(name, storage_options=s3.storage_options)
    for name in (f"{url}/a.bin", f"{url}/*.bin"):
        with pytest.raises(PermissionError, match="storage_options") as caught:
            load_tokens(name, storage_options={**s3.storage_options, "secret": SECRET})
        assert s3.storage_options["key"] not in everything_said(caught.value)

"""`block_shuffle` beside the full shuffle, at 64 x 1024, from `gs://` on loopback with 30 ms added to a request.

Requests and bytes are counted by the server over eight groups of blocks, with what is read ahead of the last,
and summed over the hosts, which are real processes. The full shuffle makes one request for each row.
"""

import itertools
import multiprocessing
import resource
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.bucket import Bucket, serving
from bench.harness import Report

ROWS, CONTEXT_LEN = 64, 1024
EPOCH_ROWS = 2 * 64 * 1024
FILES = ("blocks-a.bin", "blocks-b.bin")


class Drawn(NamedTuple):
    seconds: float
    peak_growth: int


def draw(
    url: tuple[str, dict[str, Any]], rows: int, blocks: bool, mixed: bool, host: tuple[str, int, int]
) -> Drawn:
    """Takes `rows` rows in a fresh process, as one of the hosts. `url` is the folder's."""
    import jax

    import jaxloader as jl

    address, hosts, number = host
    if hosts > 1:
        jax.distributed.initialize(
            address, hosts, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    corpora = {
        name: jl.load_tokens(url[0] + name, "uint16", storage_options=url[1]) for name in FILES[: 1 + mixed]
    }
    sources = {name: jl.TokenDataset(corpus, CONTEXT_LEN, CONTEXT_LEN) for name, corpus in corpora.items()}
    loader = jl.DataLoader(
        jl.mix(sources, dict(zip(FILES, (7, 3), strict=True))) if mixed else sources[FILES[0]],
        ROWS,
        sampler=jl.block_shuffle() if blocks else jl.shuffled_indices,
        sharding=jax.sharding.Mesh(jax.devices(), ("data",)),
    )
    jax.block_until_ready(loader.batch(0))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with iter(loader) as batches:
        for batch in itertools.islice(batches, rows // ROWS):
            jax.block_until_ready(batch)
        seconds = time.perf_counter() - start
    return Drawn(seconds, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))


def measure(
    bucket: Bucket, rows: int, *, blocks: bool, mixed: bool, hosts: int
) -> tuple[float, float, Drawn]:
    """The requests for each row, the bytes fetched over those used, and the first host's own figures."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    bucket.meter.requests = bucket.meter.sent = 0
    with ProcessPoolExecutor(hosts, multiprocessing.get_context("spawn")) as pool:
        url = bucket.url("gs", "")
        runs = [pool.submit(draw, url, rows, blocks, mixed, (address, hosts, k)) for k in range(hosts)]
        drawn = [run.result() for run in runs]
    return bucket.meter.requests / rows, bucket.meter.sent / (rows * CONTEXT_LEN * 2), drawn[0]


def run(report: Report, scratch: Path) -> None:
    for name in FILES:
        np.random.default_rng(0).integers(0, 50_000, EPOCH_ROWS * CONTEXT_LEN + 1, np.uint16).tofile(
            scratch / name
        )
    with serving(scratch) as bucket:
        *_, full = measure(bucket, 20_480, blocks=False, mixed=False, hosts=1)
        report.figure("full shuffle", full_rate := 20_480 / full.seconds, "rows/s")
        for mixed, hosts in itertools.product((False, True), (1, 4)):
            name = f"{'a mixture of 2' if mixed else 'one dataset'}, {hosts} host{'s' * (hosts > 1)}"
            rows = 4 * EPOCH_ROWS
            requests, fetched, drawn = measure(bucket, rows, blocks=True, mixed=mixed, hosts=hosts)
            shared = mixed and hosts > 1
            report.figure(
                f"{name}: rows for each request", 1 / requests, "rows", at_least=None if shared else 30
            )
            report.figure(
                f"{name}: bytes fetched over bytes used", fetched, "x", at_most=None if shared else 1.2
            )
            report.figure(f"{name}: growth of a host's peak memory", drawn.peak_growth / 1e6, "MB")
            if hosts == 1:
                report.figure(f"{name}: rate", rows / drawn.seconds, "rows/s", at_least=20 * 1437)
                report.figure(f"{name}: rate over the full shuffle's", rows / drawn.seconds / full_rate, "x")

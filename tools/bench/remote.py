"""Shuffled batches from a server that waits 30 ms before each answer.

The server runs on loopback in a process of its own, and answers range requests for one object, which is all
that reading over HTTP or S3 asks of it. It checks no signatures, though the S3 client makes them. Beside
`DataLoader` with its default settings stands the same fsspec filesystem reading the rows one after another.
Our time runs from a new iterator, so that nothing was fetched before the clock started.
"""

import asyncio
import multiprocessing
import socket
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxloader as jl
from bench.harness import Report, medians, seconds

DELAY = 0.03
TOKENS = 50_000_000
BATCH_SIZE, CONTEXT_LEN = 64, 1024
STEPS = 64


def serve(listener: socket.socket, path: Path) -> None:
    from aiohttp import web

    content = path.read_bytes()

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(DELAY)
        if request.path != "/bucket/tokens.bin":
            return web.Response(status=404)
        if "Range" not in request.headers:
            return web.Response(body=content, headers={"ETag": '"1"'})
        start, stop, _ = request.http_range.indices(len(content))
        headers = {"ETag": '"1"', "Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}
        return web.Response(status=206, body=content[start:stop], headers=headers)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


def run(report: Report, scratch: Path) -> None:
    path = scratch / "remote.bin"
    np.random.default_rng(0).integers(0, 50257, TOKENS, dtype=np.uint16).tofile(path)
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, path))
        server.start()
        try:
            endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            keys = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
            compare(report, path, f"{endpoint}/bucket/tokens.bin", {})
            compare(
                report,
                path,
                "s3://bucket/tokens.bin",
                {**keys, "client_kwargs": {"region_name": "us-east-1"}},
            )
        finally:
            server.kill()
            server.join()
    path.unlink()


def compare(report: Report, path: Path, url: str, options: dict[str, Any]) -> None:
    import fsspec

    remote, local = (
        jl.DataLoader(jl.TokenDataset(corpus, CONTEXT_LEN), BATCH_SIZE, shuffle=True)
        for corpus in (jl.load_tokens(url, storage_options=options), jl.load_tokens(path))
    )
    if not np.array_equal(remote.batch(0).inputs, local.batch(0).inputs):
        raise AssertionError("the remote batch differs from the local one")
    filesystem, name = fsspec.core.url_to_fs(url, **options)

    def ours() -> None:
        batches = iter(remote)
        jax.block_until_ready(list(islice(batches, STEPS)))
        batches.close()

    def one_by_one() -> None:
        starts = np.random.default_rng().integers(0, TOKENS - CONTEXT_LEN, BATCH_SIZE).tolist()
        rows = [filesystem.cat_file(name, start=2 * s, end=2 * (s + CONTEXT_LEN + 1)) for s in starts]
        windows = np.frombuffer(b"".join(rows), np.uint16).reshape(BATCH_SIZE, -1).astype(np.int32)
        jax.block_until_ready(jax.device_put((windows[:, :-1], windows[:, 1:])))

    times = medians({"ours": partial(seconds, ours), "serial": partial(seconds, one_by_one)}, rounds=3)
    label = f"{url.partition(':')[0]} with 30 ms added"
    report.figure(f"{label}: jaxloader", STEPS * BATCH_SIZE / times["ours"], "rows/s")
    report.figure(f"{label}: rows one after another", BATCH_SIZE / times["serial"], "rows/s")
    report.figure(f"{label}: ours over that", STEPS * times["serial"] / times["ours"], "x", at_least=20)

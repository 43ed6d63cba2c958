"""The host's share of the work at 64x1024: CPU time and bytes sent for each token, beside `memcpy`.

With an accelerator this is all that the loader costs the host, but for the call that starts the transfer. The
time is one thread's, to draw and read blocks of shuffled rows as an iterator does. The bytes are those of the
block, which is sent as it is. `memcpy` copies the same `uint16` ids, in order, from a buffer that outgrows the caches.
"""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxloader as jl
from bench.harness import Report, medians
from bench.paths import BATCH_SIZE, CONTEXT_LEN, packed_examples
from bench.tokens import EOS_ID, token_file, warm

STEPS = 32
TOKENS = STEPS * BATCH_SIZE * CONTEXT_LEN
BLOCKS = 48


def _reader(data: Any) -> Callable[[], Any]:
    """Each call reads the next block."""
    reader, firsts = jl.DataLoader(data, BATCH_SIZE, shuffle=True)._reader, itertools.count(0, STEPS)
    return lambda: reader.read_blocks(range(first := next(firsts), first + STEPS))


def _with_ends(path: Path) -> jl.Corpus:
    """The same tokens as a datatrove file, which records where its documents end."""
    linked = path.with_name("with-ends.ds")
    if not linked.exists():
        ends = np.flatnonzero(np.memmap(path, np.uint16, "r")[:-1] == EOS_ID) + 1
        np.append(ends, path.stat().st_size // 2).astype("<u8").tofile(f"{linked}.index")
        Path(f"{linked}.metadata").write_text("gpt2|2\n")
        linked.hardlink_to(path)
    return jl.load_tokens(linked)


def _copier() -> Callable[[], Any]:
    sources, target = itertools.cycle(np.ones((BLOCKS, TOKENS), np.uint16)), np.ones(TOKENS, np.uint16)
    return lambda: np.copyto(target, next(sources))


def _nanoseconds(work: Callable[[], Any]) -> Callable[[], float]:
    def measure() -> float:
        start = time.thread_time()
        for _ in range(BLOCKS):
            work()
        return 1e9 * (time.thread_time() - start) / (BLOCKS * TOKENS)

    return measure


def run(report: Report, scratch: Path) -> None:
    path = token_file(scratch)
    tokens = jl.load_tokens(path)
    readers = {
        "plain rows": _reader(jl.TokenDataset(tokens, CONTEXT_LEN)),
        "isolated by eos_id": _reader(
            jl.TokenDataset(tokens, CONTEXT_LEN, isolate_documents=True, eos_id=EOS_ID)
        ),
        "isolated by recorded ends": _reader(
            jl.TokenDataset(_with_ends(path), CONTEXT_LEN, isolate_documents=True)
        ),
        "packed rows": _reader(packed_examples()),
    }
    warm(path)
    times = medians({name: _nanoseconds(work) for name, work in {**readers, "memcpy": _copier()}.items()})
    for name, value in times.items():
        report.figure(f"{name}: CPU time", value, "ns/token")
    report.figure("plain rows / memcpy", times["plain rows"] / times["memcpy"], "x")
    for name in list(readers)[1:]:
        report.figure(f"{name} / plain rows", times[name] / times["plain rows"], "x", at_most=1.5)
    for name, read in readers.items():
        [block] = read()
        sent = sum(column.nbytes for column in block.content.values())
        report.figure(f"{name}: sent", sent / TOKENS, "bytes/token", at_most=2.5)

"""Levanter's loader beside ours, on the same 50M tokens at 64x1024, shuffled, with and without isolation.

Levanter pins its own JAX and much else, so this section needs an environment of its own. It reads its own
cache format, which is written beforehand and is small enough to stay decompressed in its memory. It is timed
as its trainer sets it up, and with the layers left out that one source does not need; the ratio is to the fastest.
"""

import gc
import importlib.util
import logging
import sys
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxloader as jl
from bench.harness import Report, medians
from bench.tokens import EOS_ID, race, shuffled, token_file

TOKENS, BATCH_SIZE, CONTEXT_LEN = 50_000_000, 64, 1024
FETCH, BUFFERED = 32, 128  # Batches in one read, and in its queue: its trainer's values.


def _refuse_the_network(event: str, arguments: tuple[Any, ...]) -> None:
    """Parts of Levanter ask for cloud metadata or report usage. Those used here do neither, and must not."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise RuntimeError(f"The benchmark uses no network, but something called {event}{arguments}")


def _windows(ids: np.ndarray, folder: Path) -> Any:
    """Levanter's dataset of the windows of `ids`, each read once already."""
    from levanter.data.text.datasets import TokenSeqDataset
    from levanter.store.cache import SerialCacheWriter, TreeCache

    exemplar = {"input_ids": np.zeros(0, np.int32)}
    if not folder.exists():
        with SerialCacheWriter(str(draft := folder.with_suffix(".draft")), exemplar) as writer:
            documents = np.split(ids.astype(np.int32), np.flatnonzero(ids[:-1] == EOS_ID) + 1)
            writer.write_batch([{"input_ids": document} for document in documents])
        draft.rename(folder)
    windows = TokenSeqDataset(TreeCache.load(str(folder), exemplar), CONTEXT_LEN)
    windows.as_sync_dataset().get_batch(range(0, len(ids) // CONTEXT_LEN, 16))
    return windows


def _examples(windows: Any, isolate: bool) -> Any:
    from haliax import Axis
    from levanter.data.text.datasets import CausalLmDataset

    position = Axis("position", CONTEXT_LEN)
    return CausalLmDataset(windows, position, eos_id=EOS_ID, block_cross_document_attention=isolate)


def _setups(windows: Any, isolate: bool) -> dict[str, Any]:
    """Shuffled datasets, by name. The first is what `LmDataConfig.train_set` builds by default."""
    from levanter.data.mixture import MixtureDataset
    from levanter.data.text.datasets import DEFAULT_LM_DATA_SHUFFLE, NamedLmDataset

    key, examples = jax.random.PRNGKey(0), _examples(windows, isolate)
    in_blocks = examples.block_shuffle(key=key, **vars(DEFAULT_LM_DATA_SHUFFLE))
    mixture = MixtureDataset({"text": in_blocks}, {"text": 1.0}, block_size=2048, key=key)
    setups = {"as its trainer has it": NamedLmDataset(mixture, examples.Pos), "one plain source": in_blocks}
    if not isolate:
        setups["ids alone"] = windows.block_shuffle(key=key, **vars(DEFAULT_LM_DATA_SHUFFLE))
    return setups


def _loader(data: Any) -> Any:
    from levanter.data.loader import DataLoader

    mesh = jax.sharding.Mesh(jax.local_devices()[:1], ("data",))
    return DataLoader(
        data,
        BATCH_SIZE,
        mesh=mesh,
        axis_resources={"batch": "data"},
        max_buffered_batches=BUFFERED,
        fetch_batch_size=FETCH,
    )


def _check_equivalent(data: jl.TokenDataset, windows: Any, isolate: bool) -> None:
    """Unshuffled, both give the same ids, targets and segments.

    Levanter shifts in its loss, so it has no target for a row's last token; and where documents are isolated,
    it still learns the first token of one from the end of the one before.
    """
    ours = jax.device_get(jl.DataLoader(data, BATCH_SIZE).batch(0))
    theirs = jax.device_get(next(iter(_loader(_examples(windows, isolate).take(BATCH_SIZE)))))
    np.testing.assert_array_equal(ours.inputs, theirs.tokens)
    learned = (theirs.loss_weight > 0) & ~(isolate & (theirs.tokens == EOS_ID))
    targets = np.where(learned, np.roll(theirs.tokens, -1, axis=1), jl.IGNORE_INDEX)
    np.testing.assert_array_equal(ours.labels[:, :-1], targets[:, :-1])
    if isolate:
        np.testing.assert_array_equal(ours.segment_ids, theirs.attn_mask.segment_ids[0] + 1)


def _their_rate(data: Any) -> Callable[[], float]:
    """Times one read from start to end: its queue is too long to measure a steady rate in a short turn."""
    loader = _loader(data.take(FETCH * BATCH_SIZE))
    jax.block_until_ready(list(loader.iter_from_step(FETCH - 1)))  # Compiles.

    def rate() -> float:
        start = time.perf_counter()
        for batch in loader:
            jax.block_until_ready(batch)
        seconds = time.perf_counter() - start
        # Its reading thread outlives the last batch, and aborts the process if the interpreter exits first.
        for thread in threading.enumerate():
            if "_fill_queue_with_batches" in thread.name:
                thread.join(10)
        return FETCH * BATCH_SIZE * CONTEXT_LEN / seconds / 1e6

    return rate


def _our_rate(data: jl.TokenDataset, path: Path) -> Callable[[], float]:
    batches = shuffled(data, BATCH_SIZE)
    return lambda: race({"": batches}, BATCH_SIZE * CONTEXT_LEN, [path], rounds=1)[""]


def run(report: Report, scratch: Path) -> None:
    if not importlib.util.find_spec("levanter"):
        return report.skip(
            "Levanter", "it needs an environment of its own, which `make bench-levanter` makes"
        )
    sys.addaudithook(_refuse_the_network)
    logging.getLogger("levanter.data.loader").setLevel(logging.ERROR)  # It warns of each wait.
    print(f"  marin-levanter {version('marin-levanter')}")
    ids, path = np.fromfile(token_file(scratch), np.uint16, TOKENS), scratch / "levanter.bin"
    ids.tofile(path)
    windows = _windows(ids, scratch / "levanter-cache")
    for name, isolate in (("plain", False), ("isolated", True)):
        options: dict[str, Any] = {"isolate_documents": True, "eos_id": EOS_ID} if isolate else {}
        data = jl.TokenDataset(jl.load_tokens(path), CONTEXT_LEN, CONTEXT_LEN, **options)
        _check_equivalent(data, windows, isolate)
        theirs = {f"Levanter, {how}": _their_rate(rows) for how, rows in _setups(windows, isolate).items()}
        gc.freeze()  # Levanter makes many objects, and each full collection would walk all its imports.
        rates = medians({"jaxloader": _our_rate(data, path), **theirs}, rounds=3)
        for contender, rate in rates.items():
            report.figure(f"{name}: {contender}", rate, "M tokens/s")
        best = max(rates[contender] for contender in theirs)
        report.figure(f"{name}: jaxloader / Levanter's best", rates["jaxloader"] / best, "x")

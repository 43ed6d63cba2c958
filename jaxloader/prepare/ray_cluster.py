"""Runs `tokenize` on a Ray cluster.

One Ray task reads and writes each part, and hands the encoding to further Ray tasks. Ray runs a task again if its
worker dies. A part's task then resumes from its finished shards.
"""

import contextlib
import functools
import logging
import pickle
import re
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jaxloader.extras import require
from jaxloader.prepare.inputs import Part
from jaxloader.prepare.pipeline import Pipeline, Workers
from jaxloader.prepare.tasks import Settings, Task, TaskResult, run_task
from jaxloader.prepare.writing import PartResult, write_part
from jaxloader.processes import THREADS_VARIABLE
from jaxloader.storage.locks import Lock

_CORES_PER_READER = 8
_PROGRESS_SECONDS = 0.5
# Ray gives a task one core, but a tokenizer would start a thread for every core of the node.
_TASK_OPTIONS = {"runtime_env": {"env_vars": {THREADS_VARIABLE: "1"}}, "max_retries": 10}


@contextlib.contextmanager
def cluster_workers(address: str, settings: Settings, count: int | None) -> Iterator[Workers]:
    """Connects to a cluster, and gives `count` of its cores as workers, or all of them."""
    ray = require("ray", "ray", "Tokenizing on a cluster")
    with _connected(ray, address):
        cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
        try:
            yield Workers(_Submitter(settings), count or 2 * cores)
        except ray.exceptions.RayError as error:
            cause: BaseException = error
            while isinstance(cause, ray.exceptions.RayTaskError):  # It puts tracebacks into the message.
                cause = cause.cause
            if isinstance(cause, ray.exceptions.RayError):
                raise OSError(f"The Ray cluster could not finish a task: {cause}") from None
            raise cause from None


@contextlib.contextmanager
def _connected(ray: Any, address: str) -> Iterator[None]:
    """If the user has already connected, that connection is used and left open."""
    if ray.is_initialized():
        yield
        return
    if match := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:([0-9]{1,5})", address):
        try:  # Ray itself would keep trying for many minutes.
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise ConnectionError(
                f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`."
            ) from None
    elif address not in ("auto", "local") and not address.startswith("ray://"):
        raise ValueError(
            f'The address of a Ray cluster must be HOST:PORT, "auto" or "local", not {address!r:.60}.'
        )
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


class _Submitter:
    """Submits tasks to the cluster, from the driver or from another task. The settings are sent only once."""

    def __init__(self, settings: Settings) -> None:
        import ray

        self._settings = ray.put(pickle.dumps(settings))
        self._remote = ray.remote(_run_task).options(**_TASK_OPTIONS)

    @property
    def settings(self) -> Settings:
        import ray

        return _unpickle_settings(ray.get(self._settings))

    def __call__(self, task: Task, encode: bool) -> Callable[[], TaskResult]:
        return self._remote.remote(self._settings, task, encode).future().result


def write_parts_on_cluster(
    lock: Lock, pipeline: Pipeline, parts: list[Part], count: int | None
) -> list[PartResult]:
    """Reads and writes several parts at once, on the cluster's nodes. The workers come from `cluster_workers`."""
    import ray

    cores = count or max(1, int(ray.cluster_resources().get("CPU", 1)))
    readers = min(len(parts), -(-cores // _CORES_PER_READER))
    workers = pipeline.workers._replace(in_flight=-(-pipeline.workers.in_flight // readers))
    # A reader mostly waits for the encoding, so it reserves no core.
    reader = ray.remote(_write_part).options(scheduling_strategy="SPREAD", num_cpus=0, **_TASK_OPTIONS)
    progress: Any = ray.remote(_Progress).options(num_cpus=0, max_restarts=-1).remote()
    waiting, results = parts[::-1], {}
    running: dict[Any, Part] = {}
    try:
        while waiting or running:
            while waiting and len(running) < readers:
                part = waiting.pop()
                running[reader.remote(lock, workers, part, progress)] = part
            done, _ = ray.wait(list(running), timeout=_PROGRESS_SECONDS)
            with contextlib.suppress(ray.exceptions.RayError):
                for number, position in ray.get(progress.take.remote(), timeout=_PROGRESS_SECONDS).items():
                    pipeline.on_progress(number, position)
            for task in done:
                part = running.pop(task)
                results[part.number], messages = ray.get(task)
                pipeline.on_progress(part.number, part.size)
                for kind, message in messages.items():
                    pipeline.on_warning(kind, message)
    finally:
        for task in running:
            ray.cancel(task, force=True)
        ray.kill(progress)
    return [results[part.number] for part in parts]


# What runs on the cluster


class _Progress:
    """An actor that passes the readers' positions on to the progress bar. Nothing else depends on it."""

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}

    def put(self, number: int, position: int) -> None:
        self._positions[number] = position

    def take(self) -> dict[int, int]:
        positions, self._positions = self._positions, {}
        return positions


def _write_part(lock: Lock, workers: Workers, part: Part, progress: Any) -> tuple[PartResult, dict[str, str]]:
    """Writes one part. Also returns its warnings by kind, for the driver to give."""
    lock.check()
    messages: dict[str, str] = {}
    reported = 0.0

    def on_progress(number: int, position: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            progress.put.remote(number, position)

    def on_warning(kind: str, message: str) -> None:
        messages.setdefault(kind, message)

    assert isinstance(workers.submit, _Submitter)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = write_part(lock, Pipeline(workers.submit.settings, workers, on_progress, on_warning), part)
    from_readers = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return result, messages | {message: message for message in from_readers}


def _run_task(settings: bytes, task: Task, encode: bool) -> TaskResult:
    return run_task(_unpickle_settings(settings), task, encode)


@functools.lru_cache(maxsize=1)  # Building the tokenizer takes longer than running a task.
def _unpickle_settings(pickled: bytes) -> Settings:
    return pickle.loads(pickled)

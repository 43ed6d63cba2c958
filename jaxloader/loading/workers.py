"""Reading steps in worker processes, for `DataLoader(processes=)`."""

import operator
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxloader.aliases import Tree
from jaxloader.errors import RetryStep
from jaxloader.loading.collate import unregistered_classes
from jaxloader.loading.failures import Failure
from jaxloader.loading.samples import MakeBatch
from jaxloader.loading.step_reader import Block, StepReader
from jaxloader.processes import ProcessPool, WorkerDied
from jaxloader.sampling.plan import Draw


class WorkerProcesses:
    """`count` processes that each hold a copy of `state`. They start at the first call. Thread-safe."""

    def __init__(self, state: StepReader | MakeBatch, count: int) -> None:
        self._state, self._count = state, count
        self._pool: ProcessPool | None = None
        self._lock, self._closed = threading.Lock(), False

    def read_blocks(self, steps: range) -> list[Block | Failure]:
        """Calls `read_blocks` of the state, which is a `StepReader`, in a worker."""
        try:
            return self._run(steps.start, StepReader.read_blocks, steps)
        except RetryStep as retry:
            return [Failure(steps.start, retry.error, skips_step=False)]

    def make_batch(self, samples: list[Tree], step: int, draw: Draw) -> Tree:
        """Calls the state, which is a `MakeBatch`, in a worker."""
        result = self._run(step, _batch_or_failure, samples, step, draw)
        if isinstance(result, Failure):
            raise result.error
        return result

    def close(self) -> None:
        """Kills the processes, without waiting for their work."""
        self._closed = True
        if self._pool is not None:
            self._pool.close()

    def _run(self, step: int, function: Callable, *args: object) -> Any:
        """Runs a function that returns the errors of its step. So what is raised here is not that step's fault."""
        try:
            result, unregistered = self._started_pool().submit(_call_and_report, function, *args).result()
        except WorkerDied as error:
            error.add_note(
                f"Raised while loading step {step}. No step was skipped: call next again to retry it with new "
                "worker processes. To debug a crash, pass processes=0."
            )
            raise RetryStep(error) from None
        except Warning as error:  # The user's filters make an error of a worker's warning.
            raise RetryStep(error) from None
        except Exception as error:
            error.add_note(
                f"Raised while passing step {step} to or from a worker process. With processes=, the dataset, the "
                "transform, the collator and the batches must survive pickling."
            )
            raise RetryStep(error) from None
        for module, name in unregistered:
            _check_not_registered(module, name)
        return result

    def _started_pool(self) -> ProcessPool:
        with self._lock:
            if self._pool is None and not self._closed:
                try:
                    self._pool = ProcessPool(self._count, self._state)
                except (TypeError, pickle.PicklingError) as error:
                    raise TypeError(
                        "processes= sends the dataset, the transform and the collator to worker processes, but one of "
                        f"them cannot be pickled: {error}. Open files and connections on first use, or pass workers= "
                        "to use threads instead."
                    ) from error
            if self._closed or self._pool is None:
                self.close()  # The pool may have started while another thread closed it.
                raise RuntimeError("The worker processes have been closed.")
            return self._pool


def _call_and_report(state: object, function: Callable, *args: object) -> tuple[Any, set[tuple[str, str]]]:
    return function(state, *args), unregistered_classes


def _check_not_registered(module: str, name: str) -> None:
    """Workers do not run the user's script, so they miss a registration there and would make a different batch."""
    try:
        cls = operator.attrgetter(name)(sys.modules.get(module))
    except AttributeError:  # This process has not imported the class, so it has not registered it either.
        return
    if isinstance(cls, type) and jax.tree_util.is_tree_node(cls):
        raise RetryStep(
            TypeError(
                f"{module}.{name} is a registered pytree in this process, but not in the worker processes, which "
                "do not run your script. Register it in the module that defines it, or pass workers= instead of "
                "processes=."
            )
        )


def _batch_or_failure(make_batch: MakeBatch, samples: list[Tree], step: int, draw: Draw) -> Tree | Failure:
    try:
        return make_batch(samples, step, draw)
    except Exception as error:
        return Failure(step, error)

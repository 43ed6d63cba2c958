"""Reading steps in worker processes, for `DataLoader(processes=)`."""

import pickle
import threading

from jaxloader.loading.failures import Failure
from jaxloader.loading.step_reader import Block, StepReader
from jaxloader.processes import ProcessPool, WorkerDied


class WorkerProcesses:
    """Runs `reader.read_blocks` in `count` processes, which start at the first read. Thread-safe."""

    def __init__(self, reader: StepReader, count: int) -> None:
        self._reader, self._count = reader, count
        self._pool: ProcessPool | None = None
        self._lock, self._closed = threading.Lock(), False

    def read_blocks(self, steps: range) -> list[Block | Failure]:
        try:
            return self._started_pool().submit(StepReader.read_blocks, steps).result()
        except WorkerDied as error:
            error.add_note(
                f"Raised while loading step {steps.start}. No step was skipped: call next again to retry it with new "
                "worker processes. To debug a crash, pass processes=0."
            )
            return [Failure(steps.start, error, skips_step=False)]

    def close(self) -> None:
        """Kills the processes, without waiting for their work."""
        self._closed = True
        if self._pool is not None:
            self._pool.close()

    def _started_pool(self) -> ProcessPool:
        with self._lock:
            if self._pool is None and not self._closed:
                try:
                    self._pool = ProcessPool(self._count, self._reader)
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

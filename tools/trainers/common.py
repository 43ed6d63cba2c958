"""What the checks of the trainers share: running a guide's code, killing and resuming a run, and the reference loss."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxloader as jl

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 2e-5  # On a float32 loss of about 6.

# The first run saves a checkpoint after SAVED steps and is killed after KILLED. The second ends after STEPS.
SAVED, KILLED, STEPS = 4, 6, 8

OFFLINE = {
    "DECOUPLE_GCLOUD": "TRUE",
    "GCSFS_NO_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MARIN_PREFIX": "marin",  # With a local folder here, Levanter does not look for a bucket.
    "NO_GCE_CHECK": "true",
    "WANDB_MODE": "disabled",
}
# The models are so small that nearly all the time would go to compiling them.
JAX_OPTIONS = {
    "JAX_PLATFORMS": "cpu",
    "JAX_COMPILATION_CACHE_DIR": os.path.join(sys.prefix, "compilation-cache"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
}


def run_guide(page: str, headings: list[str], names: dict[str, Any]) -> dict[str, Any]:
    """Runs the Python blocks under those headings of a guide in `names`, including those marked `no-run`."""
    path = ROOT / "docs/guides" / page
    text = path.read_text()
    for heading in headings:
        start = text.index(f"## {heading}\n")
        section = text[start:].split("\n##")[0]
        blocks = list(re.finditer(r"^```python[^\n]*\n(.*?)^```$", section, re.DOTALL | re.MULTILINE))
        assert blocks, f"{page} has no code under {heading!r}"
        for block in blocks:
            # With blank lines in front, a traceback gives the line of the page.
            lines_before = text.count("\n", 0, start + block.start(1))
            exec(compile("\n" * lines_before + block[1], path, "exec"), names)
    return names


def unpack(batch: jl.Batch) -> jl.Batch:
    """Gives each example of a batch a row of its own, so that a plain causal model computes the reference loss."""
    batch = jax.device_get(batch)
    if batch.segment_ids is None:
        return batch
    rows, length = batch.inputs.shape
    # Every batch gets the same number of rows, so that the model compiles once.
    inputs, labels = np.zeros((8 * rows, length), np.int32), np.full((8 * rows, length), jl.IGNORE_INDEX)
    segments = [(row, k) for row, ids in enumerate(batch.segment_ids) for k in np.unique(ids[ids > 0])]
    assert len(segments) > rows, "The batch is meant to be packed."
    for number, (row, k) in enumerate(segments):
        inside = batch.segment_ids[row] == k
        inputs[number, : inside.sum()] = batch.inputs[row, inside]
        labels[number, : inside.sum()] = batch.labels[row, inside]
    return jl.Batch(inputs, labels)


def reference_loss(logits_of: Callable[[np.ndarray], Any], batch: jl.Batch) -> float:
    """Returns `jl.cross_entropy` of the batch's examples, each run alone through the causal model `logits_of`."""
    alone = unpack(batch)
    loss = float(jl.cross_entropy(logits_of(alone.inputs), alone.labels))
    if batch.segment_ids is not None:
        leaky = float(jl.cross_entropy(logits_of(np.asarray(batch.inputs)), np.asarray(batch.labels)))
        assert abs(leaky - loss) > 2 * TOLERANCE, "This loss would not show examples attending to each other."
    return loss


@dataclasses.dataclass
class Step:
    """What a trainer did in one step, beside what it should have done."""

    number: int
    rows: list[Any]
    expected_rows: list[Any]
    loss: float = 0.0  # Left at 0 where there is no reference loss.
    expected_loss: float = 0.0

    def record(self) -> None:
        """Checks the step, and adds it to the log that `run` returns."""
        assert self.rows == self.expected_rows, f"Step {self.number} trained on another batch."
        assert abs(self.loss - self.expected_loss) < TOLERANCE, (self.number, self.loss, self.expected_loss)
        with open("steps.jsonl", "a") as log:
            print(json.dumps(vars(self)), file=log)


def kill() -> None:
    """Ends this process as a preemption would, with no final checkpoint."""
    sys.stdout.flush()
    os._exit(0)


def run(folder: str, job: str, devices: int) -> list[Step]:
    """Runs a job of this script in a process with no network and no credentials, and returns its steps."""
    variables = {"PATH": os.environ["PATH"], "HOME": folder, "TRAINER_JOB": job, **OFFLINE, **JAX_OPTIONS}
    command = ["unshare", "--map-root-user", "--net", sys.executable, os.path.abspath(sys.argv[0])]
    (log := Path(folder, "steps.jsonl")).write_text("")
    result = subprocess.run(
        command,
        cwd=folder,
        env={**variables, "JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    steps = [Step(**json.loads(line)) for line in log.read_text().splitlines()]
    if result.returncode or not steps:
        sys.exit(f"{result.stdout[-8000:]}\nThe job {job!r} failed, after {len(steps)} steps.")
    print(f"{job}, on {devices} CPU devices:")
    for step in steps:
        losses = f"; loss {step.loss:.7f}, expected {step.expected_loss:.7f}" if step.loss else ""
        print(f"  step {step.number}: the right batch{losses}", flush=True)
    return steps


def check_resuming(first: str, second: str) -> None:
    """Runs a job that is killed on 2 devices, and then one that resumes it on 4."""
    with tempfile.TemporaryDirectory() as folder:
        killed, resumed = run(folder, first, 2), run(folder, second, 4)
    assert [step.number for step in killed] == list(range(KILLED))
    assert [step.number for step in resumed] == list(range(SAVED, STEPS))
    for before, after in zip(killed[SAVED:], resumed, strict=False):
        assert before.rows == after.rows and abs(before.loss - after.loss) < 10 * TOLERANCE, before.number
    print(f"Steps {SAVED} to {KILLED - 1} were the same before and after resuming.")


def current_job() -> str | None:
    """Returns the job that `run` gave this process, or None in the process that starts the jobs."""
    if job := os.environ.get("TRAINER_JOB"):
        sys.addaudithook(_stop_before_connecting)
    return job


def _stop_before_connecting(event: str, arguments: tuple[Any, ...]) -> None:
    """Ends the job if a cloud service or a logger is still on. An exception would be caught and retried."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        traceback.print_stack()
        print(f"The trainer was about to use the network: {event}{arguments}", flush=True)
        os._exit(1)

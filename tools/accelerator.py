"""Checks jaxloader on this machine's devices, and measures what it adds to a training step.

It needs no network and no data, and ends within five minutes. To report a result, send the whole output.

1. Every kind of batch is drawn under each sharding, while a step with an all-reduce runs. Each device's shard must
   equal the same part of `host_batch`.
2. A step that takes 5 ms is fed by jaxloader, by jaxloader with `pin_memory=True`, and by a NumPy loop. Each is
   compared with the same step on a batch that is already on the devices.
"""

import argparse
import faulthandler
import itertools
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from bench.harness import Report, seconds
from bench.tokens import warm_up
from jax.experimental.multihost_utils import broadcast_one_to_all
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.lib.stride_tricks import sliding_window_view

import jaxloader as jl

TIME_LIMIT = 290
"""Seconds after which the run counts as hung. It then prints each thread's stack, and exits."""
CONTEXT = 64
CHECKED_STEPS = 40
STEP_SECONDS = 0.005
ROUNDS = 11


def loaders() -> dict[str, Callable[..., jl.DataLoader]]:
    """For each kind of batch, a function from a batch size and loader options to a loader."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 50, 100_000).astype(np.uint16)
    windows = jl.TokenDataset(tokens, CONTEXT)
    wide = jl.TokenDataset(rng.integers(0, 200_000, 100_000), CONTEXT)
    isolated = jl.TokenDataset(tokens, CONTEXT, isolate_documents=True, eos_id=0)
    rollouts = [{"input_ids": rng.integers(0, 70_000, n), "weight": rng.random(n)} for n in range(2, 60)]
    examples = jl.ExampleDataset(rollouts, CONTEXT, keep=["weight"])
    pairs = [
        {"prompt": f"{n} + 1 = ", "chosen": str(n + 1), "rejected": "?" * (1 + n % 9)} for n in range(99)
    ]
    text: dict[str, Any] = {
        "tokenizer": "bytes",
        "context_len": CONTEXT,
        "template": lambda record: record.instruction,
    }
    mixture = jl.mix({"wide": wide, "packed": jl.pack(examples)}, {"wide": 2, "packed": 1})
    images = [{"image": rng.random((CONTEXT, 3), np.float32), "label": n} for n in range(99)]

    def documents(chunk: int) -> list[dict[str, str]]:
        return [{"text": f"Document {n} of chunk {chunk}."} for n in range(2000)]

    def build(records: list[Any]) -> jl.TokenDataset:
        return jl.TokenDataset(jl.tokenize(records, "bytes"), CONTEXT, stride=CONTEXT)

    loader = partial(jl.DataLoader, shuffle=True)
    return {
        "token windows": partial(loader, windows),
        "isolated documents": partial(loader, isolated),
        "padded examples": partial(loader, examples),
        "packed, per-token column": partial(loader, jl.pack(examples), columns=["weight"]),
        "preference pairs": partial(loader, jl.PreferenceDataset(pairs, **text)),
        "prompts": partial(loader, jl.PromptDataset([{"prompt": pair["prompt"]} for pair in pairs], **text)),
        "mixture, with columns": partial(loader, mixture, columns=["source", "index", "length", "key"]),
        "stream": partial(loader, jl.stream(documents, build)),
        "transform": partial(loader, windows, transform=lambda row, rng: row.replace(labels=row.inputs)),
        "Python samples": partial(loader, images),
    }


def shardings() -> dict[str, Any]:
    """The layouts that this number of devices allows."""
    devices = np.array(jax.devices())
    layouts: dict[str, Any] = {"none": None, "data": Mesh(devices, "data")}
    if len(devices) > 1:
        layouts["replicated"] = NamedSharding(layouts["data"], PartitionSpec())
    if len(devices) % 2 == 0:
        grid = Mesh(devices.reshape(-1, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
        layouts["tensor"] = NamedSharding(grid, PartitionSpec("data"))
        layouts["sequence"] = NamedSharding(grid, PartitionSpec("data", "model"))
    return layouts


def matmul_step(width: int) -> tuple[Callable[..., jax.Array], jax.Array]:
    """A stand-in for a training step, `step(state, repeats, batch)`, and its first state.

    Each device multiplies its own matrix `repeats` times. An all-reduce then averages the matrices.
    """
    rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))

    @partial(jax.jit, out_shardings=rows)
    def step(state: jax.Array, repeats: int, batch: Any = ()) -> jax.Array:
        state = jax.lax.fori_loop(0, repeats, lambda _, x: jnp.tanh(x @ x), state)
        return state - state.mean(axis=0) + sum(leaf.max() % 2 for leaf in jax.tree.leaves(batch))

    return step, jax.jit(lambda: jnp.ones((jax.device_count(), width, width)), out_shardings=rows)()


def is_same(batch: Any, expected: Any) -> bool:
    """Whether each shard that this process holds equals the same part of the NumPy batch."""
    structures = {jax.tree.structure(batch), jax.tree.structure(expected)}
    return len(structures) == 1 and all(
        leaf.shape == whole.shape and np.array_equal(shard.data, whole[shard.index].astype(leaf.dtype))
        for leaf, whole in zip(jax.tree.leaves(batch), jax.tree.leaves(expected), strict=True)
        for shard in leaf.addressable_shards
    )


def check(loader: jl.DataLoader, steps: int, launch_step: Callable[[], jax.Array]) -> str:
    """Returns "ok", or the first call whose batch differs from the host's."""

    def draw(batches: Any, count: int) -> Iterator[tuple[str, Any, Any]]:
        for _ in range(count):
            running, step = launch_step(), batches.step
            yield f"next at step {step}", next(batches), loader.host_batch(step)
            running.block_until_ready()

    def results() -> Iterator[tuple[str, Any, Any]]:
        yield "batch(5)", loader.batch(5), loader.host_batch(5)
        with iter(loader) as batches:
            yield from draw(batches, 4)  # These are widened on the host, while the program compiles.
            warm_up([batches])
            batches.seek(0)
            yield from draw(batches, steps)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(loader.host_batch, range(3)))
        yield "stacked(3)", loader.stacked(3).batch(0), stacked

    return next((f"WRONG: {call}" for call, batch, host in results() if not is_same(batch, host)), "ok")


def check_batches() -> bool:
    """Prints a line for each kind of batch, and returns whether all were right."""
    step, state = matmul_step(128)
    launch_step, size = partial(step, state, 4), 4 * jax.device_count()
    kinds, layouts, outcomes = loaders(), shardings(), []
    print(f"\n{'Batches against the host':<28}" + "".join(f"{name:<12}" for name in layouts))

    def print_line(kind: str, outcome_of: Callable[[Any], str]) -> None:
        print(f"  {kind:<26}", end="", flush=True)
        for sharding in layouts.values():
            outcomes.append(outcome_of(sharding))
            print(f"{outcomes[-1]:<11} ", end="", flush=True)
        print()

    def iterated(make: Callable[..., jl.DataLoader], sharding: Any, **options: Any) -> str:
        # A short queue keeps the programs small, so that all of them compile within the time limit.
        return check(make(size, sharding=sharding, **{"prefetch": 16} | options), CHECKED_STEPS, launch_step)

    def resident(sharding: Any) -> str:
        loader = kinds["isolated documents"](size, sharding=sharding)
        batch = jax.jit(lambda tokens, step: tokens.batch(step))(loader.on_device(), 7)
        return "ok" if is_same(batch, loader.host_batch(7)) else "WRONG"

    for kind, make in kinds.items():
        print_line(kind, partial(iterated, make))
    print_line("default prefetch", partial(iterated, kinds["token windows"], prefetch=None))
    print_line("pin_memory=True", partial(iterated, kinds["token windows"], pin_memory=True))
    print_line("on_device()", resident)
    return set(outcomes) == {"ok"}


def numpy_batches(path: Path, size: int, context_len: int, sharding: NamedSharding) -> Iterator[Any]:
    """The loop that people write by hand. Each process gathers the rows of its own devices."""
    windows = sliding_window_view(np.memmap(path, np.uint16, "r"), context_len + 1)
    rng = np.random.default_rng(jax.process_index())
    while True:
        rows = windows[rng.integers(0, len(windows), size // jax.process_count())].astype(np.int32)
        yield jax.make_array_from_process_local_data(sharding, (rows[:, :-1], rows[:, 1:]))


def measure_step(scratch: Path, steps: int) -> None:
    """Prints how much each way of loading adds to a step of about 5 ms."""
    path, size, context_len = scratch / "tokens.bin", 64 * jax.process_count(), 1024
    size += -size % jax.device_count()
    np.random.default_rng(0).integers(0, 50_000, 20_000_000, np.uint16).tofile(path)
    rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    data = jl.TokenDataset(jl.load_tokens(path), context_len)
    loader = partial(jl.DataLoader, data, size, shuffle=True, sharding=rows)
    feeds: dict[str, Iterator[Any]] = {
        "no loading": itertools.repeat(loader().batch(0)),
        "jaxloader": iter(loader()),
        "jaxloader, pin_memory=True": iter(loader(pin_memory=True)),
        "NumPy loop": numpy_batches(path, size, context_len, rows),
    }
    warm_up(feeds.values())
    step, first_state = matmul_step(64 if jax.default_backend() == "cpu" else 2048)

    def step_time(batches: Iterator[Any], repeats: int, count: int, waits: bool) -> float:
        def run() -> None:
            state = first_state
            for number in range(count):
                x, y = next(batches)
                state = step(state, repeats, (x, y))
                # CPU devices that share a few cores deadlock if many collectives are queued.
                if waits or number == count - 1 or (jax.default_backend() == "cpu" and number % 4 == 0):
                    state.block_until_ready()

        return seconds(run) / count

    repeats = 1
    for _ in range(8):  # The first round compiles the step. Every process must choose the same count.
        took = step_time(feeds["no loading"], repeats, 5, waits=True)
        repeats = int(broadcast_one_to_all(np.int32(max(1, round(repeats * STEP_SECONDS / took)))))

    report = Report()
    for title, waits in (("steps queued ahead", False), ("waiting for each step", True)):
        print(f"\nTime added to a step, with batches of {size} x {context_len}: {title}")
        rounds = [
            {name: step_time(feed, repeats, steps, waits) for name, feed in feeds.items()}
            for _ in range(ROUNDS)
        ]
        times = {name: statistics.median(each[name] for each in rounds) for name in feeds}
        alone = times.pop("no loading")
        report.figure("the step alone", 1000 * alone, "ms")
        for name, took in times.items():
            report.figure(name, 100 * (took / alone - 1), "%", at_most=1 if name == "jaxloader" else None)
        wins = sum(each["jaxloader, pin_memory=True"] < each["jaxloader"] for each in rounds)
        verdict = "helps" if wins >= ROUNDS - 1 else "does not clearly help"
        print(f"  pin_memory {verdict}: it was faster in {wins} of {ROUNDS} rounds.")
    if jax.default_backend() == "cpu":
        print(
            "\nCPU devices share their cores with the loader, so these times say nothing about an accelerator."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--distributed", action="store_true", help="join the other hosts of a pod or a Slurm job"
    )
    parser.add_argument(
        "--cpu-devices", type=int, default=4, help="devices to use if there is no accelerator"
    )
    parser.add_argument("--steps", type=int, default=256, help="steps in each timed round")
    args = parser.parse_args()
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.distributed:
        jax.distributed.initialize()

    started, device = time.monotonic(), jax.devices()[0]
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "grain", "numpy"))
    print(f"jaxloader {jl.__version__}, {packages}, Python {platform.python_version()}")
    print(
        f"{jax.device_count()} x {device.device_kind} ({device.platform}); processes: {jax.process_count()}"
    )
    right = check_batches()
    with tempfile.TemporaryDirectory() as scratch:
        measure_step(Path(scratch), args.steps)
    verdict = "Every batch was right" if right else "SOME BATCHES WERE WRONG"
    print(f"\n{verdict}. The run took {time.monotonic() - started:.0f} s.")
    sys.exit(0 if right else 1)


if __name__ == "__main__":
    main()

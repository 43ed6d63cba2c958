"""Trains a tokenizer and a small transformer on text, then prints its loss, its bits per byte and a sample.

With --work it saves checkpoints, and the same command resumes from the latest, on any number of processes.
"""

import argparse
import contextlib
import json
import sysconfig
import tempfile
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from jax.experimental.multihost_utils import sync_global_devices
from model import TrainState, Transformer, data_mesh, generate, make_train_state, printable, train_step
from tqdm import tqdm

import jaxloader as jl


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="the text to train on, in place of Python's own source")
    add("--tokenizer", metavar="SPEC", help="a file, folder or hub name, in place of training a new one")
    add("--work", type=Path, metavar="DIR", help="where to keep the tokenizer, corpus and checkpoints")
    add("--steps", type=int, default=400, help="steps in all, earlier runs included")
    add("--batch-size", type=int, default=32, help="rows over all devices")
    add("--context-len", type=int, default=64, help="tokens in a row")
    add("--vocab-size", type=int, default=1024, help="ids in a new tokenizer")
    add("--seed", type=int, default=0, help="decides the order and the first weights")
    add("--save-every", type=int, default=100, metavar="STEPS", help="steps between checkpoints")
    add("--log", type=Path, metavar="FILE", help="append each step's loss and batch checksum here")
    add("--cpu-devices", type=int, default=4, help="devices in each process, if there is no accelerator")
    add = parser.add_argument_group("several processes, which must all see --work").add_argument
    add("--distributed", action="store_true", help="find the others, as on a TPU pod or Slurm")
    add("--coordinator", metavar="HOST:PORT", help="or name the address of process 0")
    add("--processes", type=int, default=1, help="how many there are")
    add("--process-id", type=int, default=0, help="which one this is")
    args = parser.parse_args()
    if (args.distributed or args.coordinator) and not args.work:
        parser.error("several processes need --work DIR, a folder that they share")
    if args.processes > 1 and not args.coordinator:
        parser.error("--processes needs --coordinator HOST:PORT")
    if min(args.steps, args.save_every, args.cpu_devices) < 1:
        parser.error("--steps, --save-every and --cpu-devices must be at least 1")
    return args


def start_jax(args: argparse.Namespace) -> None:
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    elif args.distributed:
        jax.distributed.initialize()


def say(text: str) -> None:
    if jax.process_index() == 0:
        print(printable(text), flush=True)


def prepare(args: argparse.Namespace, work: Path) -> tuple[jl.Tokenizer, jl.Corpus]:
    """Process 0 makes the tokenizer and the corpus, unless an earlier run has."""
    spec, corpus = args.tokenizer or work / "tokenizer.model", work / "corpus"
    if jax.process_index() == 0:
        files = [args.text] if args.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        say(f"Tokenizing {args.text or f'{len(files)} files of the Python standard library'}")
        work.mkdir(parents=True, exist_ok=True)
        if not args.tokenizer:
            if not spec.exists():
                jl.train_tokenizer(files, args.vocab_size, spec)
            if (size := jl.load_tokenizer(spec).vocab_size) != args.vocab_size:
                raise ValueError(f"{spec} has {size} ids. Pass --vocab-size {size}, or another --work")
        jl.tokenize(files, spec, corpus)
    sync_global_devices("prepared")
    return jl.load_tokenizer(spec), jl.load_tokens(corpus)


@jax.jit
def checksum(batch: jl.Batch) -> jax.Array:
    """A number by which to compare the batches of two runs."""
    places = jnp.arange(batch.inputs.size, dtype=jnp.uint32).reshape(batch.inputs.shape)
    return ((2 * places + 1) * (batch.inputs * 31 + batch.labels).astype(jnp.uint32)).sum()


def log_step(path: Path, step: int, loss: float, batch: jl.Batch) -> None:
    line = json.dumps({"step": step, "loss": loss, "batch": int(checksum(batch))})  # All processes take part.
    if jax.process_index() == 0:
        with path.open("a") as log:
            print(line, file=log)


def save(
    manager: ocp.CheckpointManager, step: int, train_state: TrainState, batches: grain.DatasetIterator
) -> None:
    weights, data = ocp.args.StandardSave(nnx.state(train_state)), ocp.args.JsonSave(batches.get_state())
    manager.save(step, args=ocp.args.Composite(model=weights, data=data))


def restore(manager: ocp.CheckpointManager, train_state: TrainState, batches: grain.DatasetIterator) -> None:
    """Brings the model, the optimizer and the iterator to the latest checkpoint, if there is one."""
    if (step := manager.latest_step()) is not None:
        weights, data = ocp.args.StandardRestore(nnx.state(train_state)), ocp.args.JsonRestore()
        saved = manager.restore(step, args=ocp.args.Composite(model=weights, data=data))
        batches.set_state(saved["data"])
        nnx.update(train_state, saved["model"])
        say(f"Resuming at step {step}")


def train(args: argparse.Namespace, train_state: TrainState, loader: jl.DataLoader) -> None:
    """Trains up to `args.steps`, from the latest checkpoint in `args.work`."""
    with contextlib.ExitStack() as stack:
        batches, manager = stack.enter_context(iter(loader)), None
        if args.work:
            options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
            manager = ocp.CheckpointManager(args.work.resolve() / "checkpoints", options=options)
            restore(stack.enter_context(manager), train_state, batches)
        first, quiet = batches.step, jax.process_index() > 0
        steps = range(first, args.steps)
        bar = tqdm(steps, "Training", args.steps, initial=first, unit="step", mininterval=1, disable=quiet)
        for step in bar:
            batch = next(batches)
            loss = float(train_step(*train_state, batch))
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
            if args.log:
                log_step(args.log, step, loss, batch)
            if manager and (batches.step % args.save_every == 0 or batches.step == args.steps):
                save(manager, batches.step, train_state, batches)


@nnx.jit
def totals(model: Transformer, batch: jl.Batch, token_bytes: np.ndarray) -> jax.Array:
    """The summed loss of a batch, and how many labels and bytes of text it scores."""
    loss = jl.cross_entropy(model(batch), batch.labels, reduction="sum")
    sizes = jnp.where(batch.loss_mask, token_bytes[batch.labels], 0)
    return jnp.stack([loss, batch.loss_mask.sum(), sizes.sum()])


def validate(model: Transformer, loader: jl.DataLoader, tokenizer: jl.Tokenizer) -> str:
    token_bytes = np.asarray(tokenizer.token_bytes, np.int32)
    parts = np.array([totals(model, batch, token_bytes).tolist() for batch in loader])
    loss, labels, size = parts.sum(axis=0).tolist()
    return (
        f"Validation loss: {loss / labels:.3f} (guessing gives {np.log(tokenizer.vocab_size):.3f}) over "
        f"{labels:,.0f} tokens; {loss / size / np.log(2):.3f} bits per byte"
    )


def run(args: argparse.Namespace, work: Path) -> None:
    tokenizer, corpus = prepare(args, work)
    mesh, length = data_mesh(), args.context_len
    learned, held_out = jl.split(corpus, 0.95)
    data = jl.TokenDataset(learned, length, vocab_size=tokenizer.vocab_size)
    loader = jl.DataLoader(data, args.batch_size, shuffle=True, seed=args.seed, sharding=mesh)
    # Rows overlap by half, as context. Each held-out token but the first is scored once.
    scored = jl.TokenDataset(held_out, length, stride=(length + 1) // 2, score_once=True)
    validation = jl.DataLoader(scored, args.batch_size, epochs=1, sharding=mesh)
    say(
        f"{len(corpus):,} tokens; batches of {args.batch_size} x {length} "
        f"over {mesh.size} {jax.default_backend()} devices"
    )

    model = Transformer(tokenizer.vocab_size, length, seed=args.seed)
    train(args, make_train_state(model, mesh, args.steps), loader)

    say(validate(model, validation, tokenizer))
    prompt = held_out[:8].tolist() if args.text else tokenizer.encode("    def __init__(self")
    say(f"Sample:\n{tokenizer.decode(prompt + generate(model, prompt, 80, temperature=0.6))}")


def main() -> None:
    args = arguments()
    start_jax(args)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run(args, args.work or Path(scratch))
        except (ValueError, OSError) as error:
            raise SystemExit(printable(f"error: {error}")) from None


if __name__ == "__main__":
    main()

"""Fine-tunes the demo's transformer on packed instructions, and ends with its answers to held-out ones."""

import argparse
import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

import jax
from model import Transformer, data_mesh, evaluate, generate, make_optimizer, train_step
from tqdm import tqdm

import jaxloader as jl

ANIMALS = {"cat": "meow", "dog": "woof", "cow": "moo", "duck": "quack", "owl": "hoot", "bee": "buzz"}
COLOURS = ("red", "green", "blue", "black", "white", "brown", "pink", "grey")
PLACES = ("garden", "kitchen", "forest", "barn", "field", "river", "attic", "street")


def make_records() -> list[jl.Alpaca]:
    """Questions about short scenes. No two are alike, so a held-out answer must be read from its input."""
    records = []
    for colour, (animal, sound), place in itertools.product(COLOURS, ANIMALS.items(), PLACES):
        scene = f"A {colour} {animal} is in the {place}."
        records += [
            jl.Alpaca("Name the colour.", f"It is {colour}.", scene),
            jl.Alpaca("Where is the animal?", f"In the {place}.", scene),
            jl.Alpaca("What does it say?", f"The {animal} says {sound}.", scene),
        ]
    return records


def make_tokenizer(records: list[jl.Alpaca]) -> jl.Tokenizer:
    """A vocabulary of up to 1,024 tokens, or as many as the text can fill."""
    texts = [text for r in records for text in (jl.alpaca_format(r.instruction, r.input), r.response)]
    with tempfile.TemporaryDirectory() as folder:
        for vocab_size in (1024, 640, 448, 320):
            with contextlib.suppress(jl.DataError):
                return jl.train_tokenizer(texts, vocab_size, Path(folder, "tokenizer.model"))
    return jl.load_tokenizer("bytes")


def finetune(args: argparse.Namespace) -> None:
    records = jl.load_alpaca(args.data) if args.data else make_records()
    train_records, held_out = jl.split(records, min(0.95, 1 - 1 / max(2, len(records))), seed=0)
    tokenizer = jl.load_tokenizer(args.tokenizer) if args.tokenizer else make_tokenizer(train_records)
    context_len = args.context_len or (128 if args.data else 80)
    examples = jl.AlpacaDataset(train_records, tokenizer, context_len)
    train = jl.pack(examples)
    validation = jl.pack(jl.AlpacaDataset(held_out, tokenizer, context_len))
    print(examples, train, sep="\n")
    jl.show(train[0], tokenizer)

    mesh = data_mesh()
    batch_size = args.batch_size or -(-16 // jax.device_count()) * jax.device_count()
    loader = jl.DataLoader(train, batch_size, shuffle=True, seed=0, sharding=mesh)
    held_out_loader = jl.DataLoader(validation, batch_size, epochs=1, sharding=mesh)
    model = Transformer(tokenizer.vocab_size, context_len)
    optimizer = make_optimizer(model, args.steps)

    before = evaluate(model, held_out_loader)
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(itertools.islice(loader, args.steps), "Training", args.steps, mininterval=interval) as bar:
        for batch in bar:
            bar.set_postfix(loss=f"{train_step(model, optimizer, batch):.3f}", refresh=False)
    print(f"\nHeld-out loss: {before:.3f} before, {evaluate(model, held_out_loader):.3f} after")

    right, asked = 0, held_out[: args.answers]
    for record in asked:
        answer = tokenizer.decode(generate(model, train.prompt(record), context_len, train.stop_ids))
        right += answer == record.response
        question = f"{record.instruction} {record.input}".strip()
        print(f"\n  asked: {question!r}\n  model: {answer!r}\n  truth: {record.response!r}")
    print(f"\n{right} of {len(asked)} held-out answers are exactly right.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="Alpaca records (default: generated questions)")
    add("--tokenizer", metavar="SPEC", help="a file, folder or hub name (default: one trained on the data)")
    add("--context-len", type=positive, metavar="N", help="default: 128 with --data, else 80")
    add("--batch-size", type=positive, metavar="N", help="default: 16, rounded up to suit the devices")
    add("--steps", type=positive, default=200, metavar="N", help="default: 200")
    add("--answers", type=positive, default=6, metavar="N", help="how many to show (default: 6)")
    try:
        finetune(parser.parse_args())
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")


if __name__ == "__main__":
    main()

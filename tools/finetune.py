"""Fine-tunes a small transformer on packed instructions or chats, and prints its answers to held-out questions."""

import argparse
import contextlib
import itertools
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from model import Transformer, complete, data_mesh, evaluate, make_train_state, printable, train_step
from tqdm import tqdm

import jaxloader as jl

ANIMALS = {"cat": "meow", "dog": "woof", "cow": "moo", "duck": "quack", "owl": "hoot", "bee": "buzz"}
COLOURS = ("red", "green", "blue", "black", "white", "brown", "pink", "grey")
PLACES = ("garden", "kitchen", "forest", "barn", "field", "river", "attic", "street")
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"


def make_records() -> list[jl.Alpaca]:
    """Generates questions about short scenes. No two are alike, so the model cannot memorize a held-out answer."""
    records = []
    for colour, (animal, sound), place in itertools.product(COLOURS, ANIMALS.items(), PLACES):
        scene = f"A {colour} {animal} is in the {place}."
        records += [
            jl.Alpaca("Name the colour.", f"It is {colour}.", scene),
            jl.Alpaca("Where is the animal?", f"In the {place}.", scene),
            jl.Alpaca("What does it say?", f"The {animal} says {sound}.", scene),
        ]
    return records


def texts_in(value: Any) -> Iterator[str]:
    """Yields all the text in some records."""
    if isinstance(value, jl.Alpaca):
        yield from (jl.alpaca_format(value.instruction, value.input), value.response)
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)
    elif isinstance(value, str):
        yield value


def make_tokenizer(texts: list[str]) -> jl.Tokenizer:
    """Trains a tokenizer of 1,024 tokens, or of fewer if there is too little text for that many."""
    with tempfile.TemporaryDirectory() as folder:
        for vocab_size in (1024, 640, 448, 320):
            with contextlib.suppress(jl.DataError):
                return jl.train_tokenizer(texts, vocab_size, Path(folder, "tokenizer.model"))
    return jl.load_tokenizer("bytes")


def read_records(args: argparse.Namespace) -> tuple[list[Any], bool]:
    """Returns the records, and whether they need a chat template."""
    chats = args.template is not None
    if not args.data:
        return make_records(), chats
    records = jl.load_records(args.data)
    if chats or any("messages" in record or "conversations" in record for record in records):
        return records, True
    return jl.load_alpaca(args.data), False


def train(model: Transformer, loader: jl.DataLoader, validation: jl.DataLoader, steps: int) -> None:
    train_state = make_train_state(model, loader.sharding, steps)
    before = evaluate(model, validation)
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(itertools.islice(loader, steps), "Training", steps, mininterval=interval) as bar:
        for batch in bar:
            bar.set_postfix(loss=f"{train_step(*train_state, batch):.3f}", refresh=False)
    print(f"\nHeld-out loss: {before:.3f} before, {evaluate(model, validation):.3f} after")


def print_answers(
    model: Transformer, tokenizer: jl.Tokenizer, loader: jl.DataLoader, truths: list[list[int]]
) -> None:
    """Prints the model's answer to each prompt of `loader`, and how many are right."""
    stop_ids, right = loader.data.stop_ids, 0
    for prompts in loader:
        answers = complete(model, prompts, model.context_len, stop_ids)
        prompts = jax.device_get(prompts)
        for row in np.flatnonzero(prompts.row_mask):
            asked = tokenizer.decode(prompts.inputs[row, prompts.mask[row]])
            answer = tokenizer.decode(answers[row])
            truth = tokenizer.decode([i for i in truths[prompts.columns["index"][row]] if i not in stop_ids])
            right += answer == truth
            print(f"\n  asked: {asked!r}\n  model: {answer!r}\n  truth: {truth!r}")
    print(f"\n{right} of {len(truths)} held-out answers are exactly right.")


def finetune(args: argparse.Namespace) -> None:
    records, chats = read_records(args)
    fraction = min(0.95, 1 - 1 / max(2, len(records)))  # At least one record is held out.
    train_records, held_out = jl.split(records, fraction, seed=0)
    if args.tokenizer:
        tokenizer, chat_template = jl.load_tokenizer(args.tokenizer), args.template
    else:
        tokenizer = make_tokenizer(list(texts_in(train_records)))
        chat_template = args.template or PLAIN_TEMPLATE
    template = chat_template if chats else "short"
    context_len = args.context_len or (128 if args.data else 80)

    def make_dataset(
        records: list[Any], length: int, learn: str = "all"
    ) -> jl.ChatDataset | jl.AlpacaDataset:
        if chats:
            return jl.ChatDataset(records, tokenizer, length, template=template, learn=learn)
        return jl.AlpacaDataset(records, tokenizer, length, template=template)

    unpacked = make_dataset(train_records, context_len)
    packed, validation = jl.pack(unpacked), jl.pack(make_dataset(held_out, context_len))
    print(unpacked, packed, sep="\n")
    jl.show(packed[0], tokenizer)

    mesh = data_mesh()
    batch_size = args.batch_size or math.ceil(16 / mesh.size) * mesh.size
    model = Transformer(tokenizer.vocab_size, context_len)
    loader = jl.DataLoader(packed, batch_size, shuffle=True, seed=0, sharding=mesh)
    train(model, loader, jl.DataLoader(validation, batch_size, epochs=1, sharding=mesh), args.steps)

    asked = [record for record in held_out if len(packed.prompt(record)) <= context_len][: args.answers]
    if not asked:
        raise ValueError(f"No held-out prompt fits in {context_len} tokens. Pass a larger --context-len.")
    answered = make_dataset(asked, validation.stats.longest, learn="last")
    truths = [answered[i].labels[answered[i].loss_mask].tolist() for i in range(len(answered))]
    questions = jl.PromptDataset(asked, tokenizer, context_len, template=template or "default")
    loader = jl.DataLoader(questions, batch_size, epochs=1, sharding=mesh, columns=["index"])
    print_answers(model, tokenizer, loader, truths)


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="instructions or chats (default: generated questions)")
    add("--tokenizer", metavar="SPEC", help="a file, folder or hub name (default: one trained on the data)")
    add("--template", metavar="TEXT", help="a chat template: chatml or Jinja (default: the tokenizer's)")
    add("--context-len", type=positive_int, metavar="N", help="default: 128 with --data, else 80")
    add("--batch-size", type=positive_int, metavar="N", help="default: 16, rounded up to suit the devices")
    add("--steps", type=positive_int, default=200, metavar="N", help="default: 200")
    add("--answers", type=positive_int, default=6, metavar="N", help="how many to show (default: 6)")
    try:
        finetune(parser.parse_args())
    except (ValueError, OSError) as error:
        sys.exit(printable(f"{parser.prog}: error: {error}"))


if __name__ == "__main__":
    main()

"""Tokenizers and plain references for the tests of text and of instruction datasets."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import jaxloader as jl

GPT2, T5, SMOL = "openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
WORDS = "the quick brown fox jumps over a lazy dog while user and assistant think of some answer".split()  # noqa: SIM905


@functools.cache
def _download(name):
    import huggingface_hub

    try:
        patterns = ["tokenizer*", "*config.json", "special_tokens_map.json", "spiece.model"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:
        return error


def hub_folder(name, unavailable):
    if isinstance(folder := _download(name), Exception):
        unavailable(f"needs {name} from the Hugging Face hub: {folder!r:.100}")
    return folder


@functools.cache
def ours(folder):
    return jl.load_tokenizer(folder)


@functools.cache
def theirs(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


def small_bpe(specials=("<|endoftext|>",), added=()):
    """A `tokenizers` object that encodes any text, and in which words merge with the space before them."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" " + " ".join(WORDS) + " A\n\n"], trainer)
    tokenizer.add_special_tokens(list(specials))
    tokenizer.add_tokens(list(added))
    return tokenizer


def wrapped(tokenizer, **tokens):
    import transformers

    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens)


@functools.cache
def trl_templates():
    """The chat templates in trl's install, by name. Importing trl itself would import PyTorch."""
    spec = importlib.util.find_spec("trl")
    paths = sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja")) if spec else []
    return {path.stem: path.read_text("utf-8") for path in paths}


@functools.cache
def template_tokenizer():
    """A transformers tokenizer that knows the markers of every one of those templates."""
    text = "".join(trl_templates().values())
    special = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>", text)
    added = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokenizer = small_bpe(sorted({*special, "<B>", "<E>"}), added)
    return wrapped(tokenizer, bos_token="<B>", eos_token="<E>")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def learned_texts(row, tokenizer):
    """The text of each run of learned labels."""
    runs = itertools.groupby(row.labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for learned, run in runs if learned]


def plain_row(prompt, response, context_len, pad_id=0):
    """The inputs and labels of a prompt's and a response's ids."""
    inputs, labels = (prompt + response)[:-1], ([-100] * len(prompt) + response)[1:]
    return (inputs + [pad_id] * context_len)[:context_len], (labels + [-100] * context_len)[:context_len]


def as_lists(row):
    return row.inputs.tolist(), row.labels.tolist()

"""Tokenizers and plain references for the tests of text and of instruction datasets."""

import functools
import importlib.util
import itertools
import json
import warnings
from pathlib import Path

import numpy as np

import jaxloader as jl
from tests.tokenizer_specs import as_object, gpt2_like, runnable

GPT2, T5, SMOL = "openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
END = "<|endoftext|>"
BYTES = jl.load_tokenizer("bytes")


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


@functools.cache
def library(folder):
    """The ids of a text, as the installed `tokenizers` gives them by itself."""
    return plain_encoder(json.loads((folder / "tokenizer.json").read_text("utf-8")))


def plain_encoder(spec):
    source = runnable(as_object(spec))
    return lambda text: list(source.encode(text, add_special_tokens=False).ids)


def small_bpe(specials=("<|endoftext|>",), added=()):
    """A `tokenizers` object that encodes any text, and in which words merge with the space before them."""
    return as_object(gpt2_like(specials, added))


def wrapped(tokenizer, **tokens):
    import transformers

    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokens)


@functools.cache
def trl_templates():
    """The chat templates in trl's install, by name. Importing trl itself would import PyTorch."""
    spec = importlib.util.find_spec("trl")
    paths = sorted(Path(spec.origin).parent.glob("chat_templates/*.jinja")) if spec else []
    return {path.stem: path.read_text("utf-8") for path in paths}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content, **more):
    return {"role": "system", "content": content, **more}


def told(kind, *args, **options):
    """A dataset, and its one warning or ""."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        data = kind(*args, **options)
    assert len(caught) <= 1
    return data, "".join(str(warning.message) for warning in caught)


def text_of(row, tokenizer=BYTES):
    return tokenizer.decode(np.trim_zeros(row.inputs, "b"))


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

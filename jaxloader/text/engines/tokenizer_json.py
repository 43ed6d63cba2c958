"""Reads and edits a parsed tokenizer.json, in format 1.0 or in the format 2.0 that `tokenizers` 1.0 writes."""

import copy
import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

Spec = dict[str, Any]
"""A tokenizer.json, or one component of it, parsed."""

_STAGES = ("normalizer", "piece_normalizer", "pre_tokenizer")
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_MODEL_SETTINGS = [
    "byte_fallback",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "ignore_merges",
    "max_input_chars_per_word",
    "unk_id",
    "unk_token",
]
_TOKEN_SETTINGS = ("content", "lstrip", "rstrip", "single_word", "normalized", "special")
_HIDDEN = "\U0010ffff\0"  # A token with this prefix matches no real text.


def steps(spec: Spec) -> list[Spec]:
    """Returns the steps that normalize and split a text before the model, in one form for both formats."""
    found: list[Spec] = []
    for step in (step for stage in _STAGES for step in _components(spec.get(stage))):
        if step["type"] == "ByteLevel":
            found += [{"type": "PrefixSpace"}] * bool(step.get("add_prefix_space"))
            found += [_split({"Regex": _GPT2_WORDS})] * step.get("use_regex", "add_prefix_space" in step)
        elif step["type"] == "Metaspace":
            if step.get("whitespace_match") == "any_unicode":
                found.append({"type": "WhitespaceSplit"})
            usual = "always" if step.get("add_prefix_space", True) else "never"
            prepend = step.get("prepend") or step.get("prepend_scheme", usual)
            found.append({"type": "Metaspace", "replacement": step["replacement"], "prepend": prepend})
            if step.get("split", "prepend" not in step):
                found.append(_split({"String": step["replacement"]}, "MergedWithNext"))
        elif step["type"] == "Split":
            found.append(_split(step["pattern"], step.get("behavior", "Isolated"), step.get("invert", False)))
        else:
            found.append({**step, "pattern": _pattern(step["pattern"])} if "pattern" in step else step)
    return found


def is_byte_level(spec: Spec) -> bool:
    """Returns whether each character of a token stands for one byte."""
    kinds = [step["type"] for stage in _STAGES for step in _components(spec.get(stage))]
    return "ByteLevel" in kinds or bool(spec["model"].get("byte_level"))


def tokens(model: Spec) -> dict[str, int]:
    """Returns the model's ids by spelling."""
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {token: i for i, (token, _) in enumerate(vocab)}


def canonical_hash(spec: Spec) -> str:
    """Returns a hash of everything that affects the ids. It does not depend on how the tokenizer was saved."""
    model = spec["model"]
    scores = [] if isinstance(model["vocab"], dict) else [score for _, score in model["vocab"]]
    parts = [
        steps(spec),
        is_byte_level(spec),
        tokens(model),
        np.array(scores, np.float32).tolist(),  # The library may change a score's last digit as it saves it.
        list(_merges(model)),
        {key: model[key] for key in _MODEL_SETTINGS if model.get(key)},
        sorted([token.get(key, False) for key in _TOKEN_SETTINGS] for token in spec.get("added_tokens", ())),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def with_specials_as_text(spec: Spec, specials: Collection[str]) -> Spec:
    """Returns a tokenizer with the same ids, which never encodes text to one of `specials`, and has no dropout."""
    model, hidden = {**spec["model"]}, set[str]()
    if model.get("dropout"):
        model["dropout"] = None
    # These models look a word up whole, and so find a special token even where none is looked for.
    if "merges" not in model or model.get("ignore_merges"):
        hidden = tokens(model).keys() & specials
        # A token that takes part in a merge is how its characters are ordinarily encoded.
        for halves in _merges(model) if hidden else ():
            hidden.difference_update(halves, ["".join(halves)])

    def hide(token: str) -> str:
        return _HIDDEN + token if token in hidden else token

    if hidden and isinstance(model["vocab"], dict):
        model["vocab"] = {hide(token): i for token, i in model["vocab"].items()}
    elif hidden:
        model["vocab"] = [[hide(token), score] for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = hide(model["unk_token"])
    added = [
        {**token, "content": hide(token["content"]), "special": True}
        if token["content"] in specials
        else token
        for token in spec.get("added_tokens", ())
    ]
    return {**spec, "model": model, "added_tokens": added}


def without_leading_space(spec: Spec) -> Spec:
    """Returns the tokenizer without the space or word mark that it puts before a text."""
    changed = {**spec, **{stage: copy.deepcopy(spec[stage]) for stage in _STAGES if stage in spec}}
    for step in _components(changed.get("normalizer")):
        if step["type"] == "Prepend":
            step["prepend"] = ""
    # After a step that splits the text, the mark goes before each word, and stands for the space there.
    splitting = _components(changed.get("piece_normalizer") or changed.get("pre_tokenizer"))
    first: Spec = next(splitting, {"type": None})
    if first["type"] == "PrefixSpace":
        changed["piece_normalizer"] = None
    elif first["type"] == "ByteLevel":
        first["add_prefix_space"] = False
    elif first["type"] == "Metaspace" and first.get("whitespace_match") != "any_unicode":
        first.pop("add_prefix_space", None)
        first["prepend" if "prepend" in first else "prepend_scheme"] = "never"
    return changed


def _components(component: Spec | None) -> Iterator[Spec]:
    if component and component["type"] == "Sequence":
        for part in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from _components(part)
    elif component:
        yield component


def _split(pattern: Spec, behavior: str = "Isolated", invert: bool = False) -> Spec:
    return {"type": "Split", "pattern": _pattern(pattern), "behavior": behavior, "invert": invert}


def _pattern(pattern: Spec) -> Spec:
    return {kind: value["pattern"] if isinstance(value, dict) else value for kind, value in pattern.items()}


def _merges(model: Spec) -> Iterator[list[str]]:
    return (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ()))

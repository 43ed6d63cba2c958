"""Finds a tokenizer's file, on disk or on the hub, and reads the config files beside it."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxloader.errors import DataError
from jaxloader.extras import require
from jaxloader.records import JsonObject, stream_text

_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_GENERATION_CONFIG = "generation_config.json"
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", _GENERATION_CONFIG)
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CHOICES = 'a SentencePiece .model, a tokenizer.json, a folder with one, a hub name, or "bytes"'


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    """The settings of a tokenizer that are not in its vocabulary file, such as those in tokenizer_config.json."""

    tokens: dict[str, str] = dataclasses.field(default_factory=dict)
    """Spellings by role, such as "eos_token". Chat templates see these as variables."""
    special: tuple[str, ...] = ()
    """The spellings of other special tokens."""
    eos_ids: tuple[int, ...] = ()
    generation_eos_ids: tuple[int, ...] = ()
    """The end ids in generation_config.json: those at which the model stops generating."""
    bos_ids: tuple[int, ...] = ()
    adds_bos: bool = False
    templates: dict[str, str] = dataclasses.field(default_factory=dict)
    """Chat templates by name. The usual one is "default"."""
    from_object: bool = False
    """Whether the tokenizer was given as an object of the `tokenizers` library, and so has no file."""


def find_file(spec: str | os.PathLike[str]) -> Path:
    """Returns the tokenizer file that a path or a hub name refers to. A hub name is downloaded."""
    path = Path(spec).expanduser()
    if not path.exists():
        named = isinstance(spec, str) and _HUB_NAME.fullmatch(spec) and path.suffix not in (".json", ".model")
        if not named:
            raise FileNotFoundError(f"There is no tokenizer at {path}. Give {_CHOICES}.")
        path = _download(str(spec))
    if not path.is_dir():
        return path
    found = [path / name for name in _MODELS if (path / name).is_file()][:1] or sorted(path.glob("*.model"))
    if not found:
        raise FileNotFoundError(
            f"{spec} holds no tokenizer.json and no SentencePiece .model. If transformers can load it, "
            "pass that tokenizer object."
        )
    if len(found) > 1:
        raise DataError(
            f"{spec} holds several models ({', '.join(p.name for p in found)}). Give the path of one."
        )
    return found[0]


def _download(name: str) -> Path:
    hub = require("huggingface_hub", "hf", f"There is no file or folder {name!r}, and looking on the hub")
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    try:
        wanted = [*_MODELS, *_CONFIGS, *_TEMPLATES, _ADDED_TOKENS]
        return Path(hub.snapshot_download(name, allow_patterns=wanted, tqdm_class=Silent))
    except Exception as error:  # The client's errors share no base, and differ between its versions.
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"There is no file or folder {name!r}, and the hub gave no tokenizer of that name ({reason}). "
            f"Give {_CHOICES}. A gated model needs `hf auth login`."
        ) from error


def read_config(folder: Path) -> TokenizerConfig:
    """Reads the config files in a tokenizer's folder."""
    tokenizer, named, model, generation = (_read_json(folder / name) for name in _CONFIGS)
    settings = {**named, **{key: value for key, value in tokenizer.items() if value is not None}}
    tokens = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
    with _well_formed(folder, "additional_special_tokens"):
        special = list(settings.get("additional_special_tokens") or ())
    with _well_formed(folder, "extra_special_tokens"):
        if isinstance(extra := settings.get("extra_special_tokens") or (), dict):
            tokens.update({key: _spelling(value) for key, value in extra.items()})
        else:
            special += extra
    with _well_formed(folder, "added_tokens_decoder"):
        added = settings.get("added_tokens_decoder") or {}
        special += [token for token in added.values() if token.get("special")]

    stated = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    with _well_formed(folder, "chat_template"):
        templates = named_templates(stated)
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    for name, path in {"default": folder / "chat_template.jinja", **files}.items():
        if path.is_file():
            templates[name] = read_template(path)
    return TokenizerConfig(
        tokens={key: value for key, value in tokens.items() if value},
        special=tuple(filter(None, map(_spelling, special))),
        eos_ids=_ids("eos_token_id", model, generation),
        generation_eos_ids=_ids("eos_token_id", generation),
        bos_ids=_ids("bos_token_id", model, generation),
        adds_bos=settings.get("add_bos_token") is True,
        templates=templates,
    )


def read_added_tokens(folder: Path) -> list[str]:
    """Returns the tokens that transformers would add to the vocabulary of the tokenizer in this folder."""
    by_id = _read_json(folder / _CONFIGS[0]).get("added_tokens_decoder") or {}
    return list(
        filter(None, dict.fromkeys([*_read_json(folder / _ADDED_TOKENS), *map(_spelling, by_id.values())]))
    )


def find_generation_eos_ids(name_or_path: str) -> tuple[int, ...]:
    """Returns the end ids in a model's generation_config.json, if that is in its folder or in the hub's cache.

    A transformers tokenizer does not load that file, but remembers where it came from. Nothing is downloaded.
    """
    path: object = Path(name_or_path, _GENERATION_CONFIG) if os.path.isdir(name_or_path) else None
    if path is None and _HUB_NAME.fullmatch(name_or_path):
        hub = require("huggingface_hub", "hf", "A transformers tokenizer")
        with contextlib.suppress(ValueError):  # The hub has more rules for names.
            path = hub.try_to_load_from_cache(name_or_path, _GENERATION_CONFIG)
    with contextlib.suppress(DataError):
        return _ids("eos_token_id", _read_json(Path(path))) if isinstance(path, str | Path) else ()
    return ()


def named_templates(value: Any) -> dict[str, str]:
    """Returns chat templates by name, from any of the forms in which transformers stores them."""
    if isinstance(value, list):
        value = {item["name"]: item["template"] for item in value}
    templates = {"default": value} if isinstance(value, str) else dict(value or {})
    if not all(isinstance(template, str) for template in templates.values()):
        raise TypeError(f"A chat template must be text, not {value!r:.60}.")
    return templates


def read_template(path: str | os.PathLike[str]) -> str:
    """Reads a template file, with any encoding and line ends."""
    with open(path, "rb") as file:
        return re.sub(r"\r\n?", "\n", "".join(stream_text(file, os.fspath(path))))


@contextlib.contextmanager
def _well_formed(folder: Path, key: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DataError(
            f"In the tokenizer's config files in {folder}, {key!r} is not in the form that transformers saves. "
            "Fix or remove that key."
        ) from None


def _read_json(path: Path) -> JsonObject:
    if not path.is_file():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{path}, which may hold settings of the tokenizer, is not JSON ({error}). Fix it or move it."
        ) from None
    return value if isinstance(value, dict) else {}


def _spelling(value: object) -> str:
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else ""


def _ids(key: str, *configs: JsonObject) -> tuple[int, ...]:
    values = [config.get(key) for config in configs]
    flat = [i for value in values for i in (value if isinstance(value, list) else [value])]
    return tuple(dict.fromkeys(i for i in flat if type(i) is int and i >= 0))

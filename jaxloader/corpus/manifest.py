"""The manifest of a corpus folder. docs/reference/corpus-folder.md specifies the format."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Annotated

import msgspec

from jaxloader.errors import DataError

MANIFEST_NAME = "manifest.json"
KIND = "jaxloader corpus"
NEWEST_FORMAT = 2
REPAIR_ADVICE = "Restore it from a copy, or make the corpus again"

SHARD_FILE = (
    r"shard-[0-9]{5,}-[0-9]{5,}-[0-9a-f]{16}\."
    r"(tokens\.npy|ends\.npy|origins\.jsonl|mask\.npy|column-[0-9]+\.(?:npy|jsonl))"
)
"""Matches the name of any file of a shard."""

# No separator, scheme, wildcard or leading dot: such a name can only mean a file in the folder itself.
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,254}")
# These are left out when unused, so that the same input gives the same bytes as in earlier releases.
_OPTIONAL_KEYS = ("bos_id", "mask_file", "column_files")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Checksum = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


@dataclass(frozen=True, kw_only=True)
class ShardEntry:
    """One shard's entry in the manifest. A shard holds whole documents, or tokens without document ends."""

    tokens: _Count
    documents: _Count
    """0 where there is no `ends_file`."""
    tokens_file: str
    ends_file: str | None = None
    origins_file: str | None = None
    mask_file: str | None = None
    """None if every id is learned."""
    column_files: dict[str, str] = field(default_factory=dict)
    sha256: dict[str, _Checksum]
    """The checksum of each of those files, by name."""
    text_sha256: str | None = None
    """A hash of the text that was encoded, which tells whether the inputs have changed since."""

    def __post_init__(self) -> None:
        for name in self.files:
            if not _PLAIN_NAME.fullmatch(name):
                raise ValueError(f"{name!r:.80} is not a plain file name, and could point outside the folder")
            if name not in self.sha256:
                raise ValueError(f"{name} has no checksum")
        if self.documents and self.ends_file is None:
            raise ValueError(
                f"{self.tokens_file} has {self.documents:,} documents, but no file of their ends"
            )

    @property
    def files(self) -> list[str]:
        names = self.tokens_file, self.ends_file, self.origins_file, self.mask_file
        return [name for name in (*names, *self.column_files.values()) if name is not None]

    @property
    def column_kinds(self) -> dict[str, str]:
        return {
            name: "text" if is_text_column(file) else "numbers" for name, file in self.column_files.items()
        }


def is_text_column(file_name: str) -> bool:
    return file_name.endswith(".jsonl")


@dataclass(frozen=True, kw_only=True)
class TokenizerInfo:
    """What a corpus records about the tokenizer that made it."""

    name: str
    digest: str
    vocab_size: int | None = None
    eos_id: _Count
    bos_id: _Count | None = None
    """Set only if each document starts with it."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of a corpus folder."""

    dtype: Annotated[str, msgspec.Meta(pattern=r"\Au?int(8|16|32|64)\Z")]
    tokenizer: TokenizerInfo | None = None
    shards: Annotated[tuple[ShardEntry, ...], msgspec.Meta(min_length=1)]
    skipped: _Count = 0
    """How many bad records were left out."""

    def __post_init__(self) -> None:
        names = [name for shard in self.shards for name in shard.files]
        if len(set(names)) < len(names):
            raise ValueError("it lists a file twice")
        for shard in self.shards:
            if shard.column_kinds != (first := self.shards[0].column_kinds):
                raise DataError(
                    f"The first documents have the columns {first}, and later ones {shard.column_kinds}. "
                    "Give every document the same columns, each of numbers or of text."
                )

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def format(self) -> int:
        """2 if there is a mask. A reader of format 1 would learn the masked ids, so it must refuse the folder."""
        return 2 if any(shard.mask_file for shard in self.shards) else 1

    def to_bytes(self) -> bytes:
        """Returns the content of the manifest's file."""
        content = {
            "kind": KIND,
            "format": self.format,
            "dtype": self.dtype,
            "tokens": self.tokens,
            "documents": self.documents,
            "skipped": self.skipped,
            "tokenizer": self.tokenizer and as_json(self.tokenizer),
            "shards": [as_json(shard) for shard in self.shards],
        }
        return json.dumps(content, indent=1).encode() + b"\n"


def as_json(part: ShardEntry | TokenizerInfo) -> dict[str, object]:
    """Converts part of a manifest to the JSON object that is stored."""
    return {
        k: value for k, value in asdict(part).items() if k not in _OPTIONAL_KEYS or value not in (None, {})
    }


def parse_manifest(data: bytes, where: str) -> Manifest:
    """Parses and checks a manifest, ignoring unknown keys. `where` names its file in errors."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _damaged(where, f"it is not valid JSON ({error})") from None
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise DataError(
            f'{where} is not the manifest of a jaxloader corpus: it lacks "kind": "{KIND}". '
            "To read token files that are beside it, name them, or match them with a glob."
        )
    if type(number := content.get("format")) is int and number > NEWEST_FORMAT:
        raise DataError(
            f"{where} has format {number}, which is newer than format {NEWEST_FORMAT} that this release "
            "reads. Upgrade jaxloader."
        )
    try:
        manifest = msgspec.convert(content, Manifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _damaged(where, str(error)) from None
    for key in ("format", "tokens", "documents"):
        stated, derived = content.get(key), getattr(manifest, key)
        if type(stated) is not int or stated != derived:
            raise _damaged(where, f'its "{key}" is {stated!r:.40}, but its shards make it {derived}')
    return manifest


def _damaged(where: str, cause: str) -> DataError:
    return DataError(f"{where} is damaged: {cause}. {REPAIR_ADVICE}.")

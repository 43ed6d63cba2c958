"""Checkpoints record the finished shards in an unfinished corpus folder, so that `tokenize` can resume.

There is one for each shard, and one for each finished part. Their files are a released format.
"""

import hashlib
import json
import secrets
from dataclasses import asdict, dataclass, field

from jaxloader.corpus.manifest import ShardEntry
from jaxloader.prepare.inputs import Part
from jaxloader.prepare.tasks import Settings
from jaxloader.prepare.verification import check_file
from jaxloader.storage.locations import Location
from jaxloader.storage.locks import UNFINISHED_NAME


@dataclass
class Checkpoint:
    """Finished shards, and a key that identifies what they were made from."""

    key: str
    shards: list[ShardEntry] = field(default_factory=list)
    skipped: int = 0
    """How many bad records were skipped."""
    examples: list[str] = field(default_factory=list)
    """The errors of the first of those records."""

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


def shard_key(settings: Settings) -> str:
    """Identifies how a shard's text was encoded. The text itself is identified by the shard's `text_sha256`."""
    return settings.encoder.digest + ("" if settings.bos_id is None else f" after {settings.bos_id}")


def part_key(settings: Settings, part: Part) -> str:
    """Identifies a part's files and the options, so that a finished part does not have to be read again."""
    files = [(file.name, file.size, file.version or secrets.token_hex(8)) for file in part.files]
    inputs: list[object] = [shard_key(settings), settings.field, settings.shard_size, files, *settings.keep]
    if settings.separator is not None:
        inputs.append({"separator": settings.separator})
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def save(folder: Location, checkpoint: Checkpoint, *numbers: int) -> None:
    """Saves a checkpoint. `numbers` is the part's number, followed by the shard's if it is that of one shard."""
    (folder / _file_name(numbers)).write(json.dumps(asdict(checkpoint)).encode())


def load(folder: Location, *numbers: int) -> Checkpoint | None:
    """Loads a checkpoint. Returns None if it is missing or damaged, and the work is then done again."""
    try:
        content = json.loads((folder / _file_name(numbers)).read() or b"")
        return Checkpoint(**{**content, "shards": [ShardEntry(**shard) for shard in content["shards"]]})
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def is_intact(folder: Location, checkpoint: Checkpoint) -> bool:
    """Returns whether the shards' files still exist. On a local disk, their checksums are checked too."""
    files = [(folder / name, sha256) for shard in checkpoint.shards for name, sha256 in shard.sha256.items()]
    return all(file.exists() if folder.remote else not check_file(file, sha256) for file, sha256 in files)


def _file_name(numbers: tuple[int, ...]) -> str:
    return f"{UNFINISHED_NAME}.receipt{''.join(f'-{number:05}' for number in numbers)}.json"

"""Expands a file, prefix, folder or glob into the token files that it means, in order."""

import errno
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxloader.corpus.formats.folder import open_shard, opens_lazily, read_manifest
from jaxloader.corpus.formats.not_tokens import IMPORT_ADVICE, RECORDS_ADVICE, NotTokensError
from jaxloader.corpus.formats.registry import FORMATS
from jaxloader.corpus.manifest import MANIFEST_NAME, SHARD_FILE
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.discovery import walk
from jaxloader.storage.locations import Location, natural_key
from jaxloader.storage.locks import UNFINISHED_NAME

_SHARD_FILE = re.compile(SHARD_FILE)
# These mark a store whose other files are compressed, and could be mistaken for ids.
_OTHER_STORE = re.compile(r"zarr\.json|\.zarray|shard_ledger\.json|shard\.[0-9]+\.mds(\..*)?")
_NO_LISTING = (
    f"A web folder cannot be listed, so it opens only if it has a corpus's {MANIFEST_NAME}. Pass a list of the URLs "
    "of its token files"
)


class TokenFile(NamedTuple):
    """A token file that was found, and is not open yet."""

    location: Location
    listed: Callable[[], Shard] | None = None
    """Opens it, if the manifest of a corpus folder lists it."""
    by_side_file: bool = False
    """Whether the user named only a side file of it, such as its index."""


class FileFinder:
    """Finds token files. `skipped` collects the other files that the user may have meant to include."""

    def __init__(self) -> None:
        self.skipped: list[str] = []
        self._corpora: dict[Location, dict[str, TokenFile]] = {}

    def find(self, given: Location) -> list[TokenFile]:
        """Returns the token files that one path or URL means."""
        try:
            is_file = given.is_file()
        except PermissionError:
            # Without permission to list, a bucket gives this error for every name that is not an object.
            if not (given.has(MANIFEST_NAME) or given.parent.has(f"{given.name}.idx")):
                raise
            is_file = False
        # A web server may answer for a folder with a page that lists it.
        page = given.is_http and is_file and given.info().page
        if is_file and not (page and (given.read() or b"").lstrip().startswith(b"<")):
            return self._named_file(given)
        # Look for the manifest first, since listing a large corpus takes many requests.
        if (given.has(MANIFEST_NAME) and self._corpus(given)) or given.listing() is not None:
            return self._whole_folder(given)
        if given.parent.has(f"{given.name}.idx"):
            return self._named_file(given.parent / f"{given.name}.idx")
        if given.is_glob():
            return self._matches(given)
        self._corpus(given)  # Raises for an unfinished corpus, which a web server shows only by its marker.
        if page:
            raise DataError(f"{given.path} is a web page, not a token file. {_NO_LISTING}.")
        cause = "No such token file, folder or Megatron prefix"
        raise FileNotFoundError(
            errno.ENOENT, f"{cause}. {_NO_LISTING}" if given.is_http else cause, given.path
        )

    def _corpus(self, folder: Location) -> dict[str, TokenFile]:
        """Maps the name of each file of a corpus folder to its shard. It is empty for any other folder."""
        if folder not in self._corpora:
            members: dict[str, TokenFile] = {}
            if manifest := read_manifest(folder):
                lazily = opens_lazily(folder, manifest)
                for number, entry in enumerate(manifest.shards):
                    opener = partial(open_shard, folder, manifest, number, lazily=lazily)
                    members |= dict.fromkeys(entry.files, TokenFile(folder / entry.tokens_file, opener))
            self._corpora[folder] = members
        return self._corpora[folder]

    def _named_file(self, file: Location) -> list[TokenFile]:
        if file.name == MANIFEST_NAME and self._corpus(file.parent):
            return self._whole_folder(file.parent)
        if owner := self._owner(file):
            return [owner._replace(by_side_file=owner.location != file)]
        if (match := _SHARD_FILE.fullmatch(file.name)) and (
            match[1] != "tokens.npy" or self._corpus(file.parent)
        ):
            raise DataError(
                f"{file.path} is not a token file that a {MANIFEST_NAME} lists. Pass a whole corpus folder."
            )
        return [TokenFile(file)]

    def _owner(self, file: Location) -> TokenFile | None:
        """Returns the token file that `file` belongs to, if it is part of a corpus folder's shard or a side file."""
        may_be_listed = file.name.endswith((".npy", ".jsonl", UNFINISHED_NAME))
        if may_be_listed and (shard := self._corpus(file.parent).get(file.name)):
            return shard
        for format in FORMATS.values():
            if owner := format.owner(file):
                if not owner.parent.has(owner.name):
                    cause = f"{file.path} is there, but its token file is missing"
                    raise FileNotFoundError(errno.ENOENT, cause, owner.path)
                return TokenFile(owner)
        return None

    def _whole_folder(self, folder: Location) -> list[TokenFile]:
        if found := self._search_folder(folder):
            return found
        if names := sorted(folder.names(), key=natural_key):
            is_arrow = any(name.endswith((".arrow", "dataset_dict.json")) for name in names)
            error, advice = (DataError, IMPORT_ADVICE) if is_arrow else (NotTokensError, RECORDS_ADVICE)
            raise error(
                f"{folder.path} holds no token files, only {abbreviate(names)}. {advice}. To read a token file "
                "whatever its name is, pass its own path."
            )
        raise FileNotFoundError(f"{folder.path} is an empty folder: it holds no token files")

    def _search_folder(self, top: Location) -> list[TokenFile]:
        """Returns the token files in a folder or, if it has none, in its subfolders."""
        if shards := self._shards(top):
            return shards
        found = []
        for folder, inner, names in walk(top):
            inner[:] = [name for name in inner if not is_metadata(name)]
            if own := self._shards(folder):
                inner.clear()
            elif own := self._token_files([folder / name for name in names]):
                # Folders beside token files hold caches, backups or another split.
                self.skipped += [f"{folder.path}/{name}/" for name in inner]
                inner.clear()
            found += own
        return found

    def _shards(self, folder: Location) -> list[TokenFile]:
        return list(dict.fromkeys(self._corpus(folder).values()))

    def _matches(self, pattern: Location) -> list[TokenFile]:
        if not (matches := list(dict.fromkeys(pattern.glob()))):
            raise FileNotFoundError(f"No file matches {pattern.path}")
        files = dict.fromkeys(match for match in matches if match.is_file())
        if pattern.remote:  # One listing of a folder saves asking for each side file.
            for folder in {file.parent for file in files}:
                folder.listing()
        groups = {file.location: [file] for file in self._token_files(list(files))}
        if not pattern.path.endswith("**"):  # "**" has already matched everything inside the folders.
            groups |= {
                m: self._search_folder(m) for m in matches if m not in files and not is_metadata(m.name)
            }
        found = {file.location: file for key in sorted(groups, key=_order) for file in groups[key]}
        if found:
            return list(found.values())
        if not files:
            paths = [match.path for match in matches]
            raise FileNotFoundError(
                f"{pattern.path} matches only folders without token files: {abbreviate(paths)}"
            )
        # The pattern matches only such names, so the user means them.
        asked = {file.path for file in files}
        self.skipped = [path for path in self.skipped if path not in asked]
        return [each for file in files for each in self._named_file(file)]

    def _token_files(self, files: list[Location]) -> list[TokenFile]:
        """Returns the token files among `files`, each once, in natural order."""
        found: dict[Location, TokenFile] = {}
        for file in files:
            name = file.name
            if _OTHER_STORE.fullmatch(name):
                raise DataError(
                    f"{file.path} belongs to a Zarr, Levanter or Mosaic MDS store, not to token files. {IMPORT_ADVICE}."
                )
            if is_metadata(name):
                continue
            if owner := self._owner(file):
                found.setdefault(owner.location, owner)
            elif _SHARD_FILE.fullmatch(name) or name.startswith(UNFINISHED_NAME):
                if not self._corpus(file.parent):
                    raise DataError(
                        f"{file.parent.path} holds parts of a corpus, such as {name}, but not its "
                        f"{MANIFEST_NAME}. Copy the whole folder, or make the corpus again."
                    )
            elif is_other_data(name):
                self.skipped.append(file.path)
            else:
                found[file] = TokenFile(file)
        return [found[file] for file in sorted(found, key=_order)]


def _order(location: Location) -> tuple[object, ...]:
    return natural_key(location.path)


_METADATA = re.compile(
    r"\..*|(readme|licen[cs]e|notice|(sha|md)\d+sums?)(\.txt)?|_success|thumbs\.db|desktop\.ini|meta\.pkl"
    r"|__pycache__|__macosx|lost\+found|.*\.(md|rst|json|ya?ml|toml|py|ipynb|sh|log|lock|crc|md5|sha\d+)",
    re.IGNORECASE | re.DOTALL,
)
# The last two patterns match Megatron's cached sample orders, which are integers too.
_OTHER_DATA = re.compile(
    r".*(\.(txt|jsonl?|csv|tsv)(\.(gz|zst))?|\.(parquet|arrow|pkl|model|vocab|html?|pdf|png|jpe?g|tmp|bak|part"
    r"|partial|crdownload|incomplete|index|metadata|loss)|~|_indexmap_.*\.npy|-(document|sample|shuffle)_index\.npy)",
    re.IGNORECASE | re.DOTALL,
)


def is_metadata(name: str) -> bool:
    """Returns whether a file or folder with this name is never data, and so is skipped silently."""
    return bool(_METADATA.fullmatch(name))


def is_other_data(name: str) -> bool:
    """Returns whether this is not a token file, but may be data that the user meant to include."""
    return bool(_OTHER_DATA.fullmatch(name))


def abbreviate(names: list[str]) -> str:
    """Joins the first few of `names` for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")

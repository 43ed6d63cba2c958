"""Opens token files as a corpus."""

import glob
import os
from typing import Any

import numpy as np

from jaxloader.corpus.corpus import Corpus, as_corpus
from jaxloader.corpus.files import LocalFile
from jaxloader.corpus.paths import natural_key
from jaxloader.corpus.shards import Extent, Shard


def load_tokens(
    path: Any, dtype: Any = None, *, storage_options: Any = None, cache_dir: Any = None
) -> Corpus:
    """Opens raw and .npy token files as one sequence."""
    shards = []
    for entry in path if isinstance(path, list | tuple) else [path]:
        pattern = os.path.join(entry, "*") if os.path.isdir(entry) else os.fspath(entry)
        for name in sorted(glob.glob(pattern), key=natural_key) or [pattern]:
            file, kind = LocalFile(os.path.abspath(name)), np.dtype(dtype or "uint16")
            if file.read(0, 6) == b"\x93NUMPY":
                shards.append(as_corpus(np.load(name, "r"))._shards[0])
            else:
                shards.append(Shard("raw", Extent(file, 0, file.size // kind.itemsize, kind)))
    return Corpus(shards)

"""The list of token formats, which `load_tokens`, `convert` and the command line all use."""

from jaxloader.corpus.formats import datatrove, folder, gob, llmc, megatron, npy, raw

_IN_ORDER = (
    # Readers are tried in this order: formats with a header, then formats with side files, and raw ids last.
    folder.FORMAT,
    npy.FORMAT,
    llmc.FORMAT,
    gob.FORMAT,
    megatron.FORMAT,
    datatrove.FORMAT,
    raw.FORMAT,
)
FORMATS = {format.name: format for format in _IN_ORDER}

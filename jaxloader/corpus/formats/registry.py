"""Every token format. `load_tokens`, `convert` and the command know them only from here."""

from jaxloader.corpus.formats import datatrove, folder, gob, llmc, megatron, npy, raw

_IN_TURN = (
    # A file is offered to each in turn: those with a header, those with side files, and last of all raw.
    folder.FORMAT,
    npy.FORMAT,
    llmc.FORMAT,
    gob.FORMAT,
    megatron.FORMAT,
    datatrove.FORMAT,
    raw.FORMAT,
)
FORMATS = {format.name: format for format in _IN_TURN}

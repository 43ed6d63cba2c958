"""Plain, slow writers of each token format, straight from its specification."""

import hashlib
import itertools
import json
import struct

import numpy as np

FORMATS = ("raw", "npy", "llmc", "gob", "megatron", "datatrove", "jaxloader")
WITH_ENDS = FORMATS[4:]


def text_like(count, seed=0, vocabulary=50257):
    """Ids that follow Zipf's law, as those of text do."""
    ids = vocabulary ** np.random.default_rng(seed).random(count)
    return ids.astype("<u2" if vocabulary <= 2**16 else "<u4")


def random_ends(count, documents, seed=0):
    """Some documents may be empty."""
    return [*sorted(np.random.default_rng(seed).integers(0, count + 1, documents - 1).tolist()), count]


def gob_unsigned(number):
    size = (number.bit_length() + 7) // 8
    return bytes([number]) if number < 128 else bytes([256 - size]) + number.to_bytes(size, "big")


def gob_signed(number):
    return gob_unsigned(2 * number if number >= 0 else -2 * number - 1)


def gob_bytes(ids, *, signed=True, type_id=64, count=None):
    definition = (
        gob_signed(-type_id) + b"\2\1\2" + gob_signed(type_id) + b"\0\1" + bytes([4 if signed else 6, 0, 0])
    )
    value = gob_signed(type_id) + b"\0" + gob_unsigned(len(ids) if count is None else count)
    value += b"".join((gob_signed if signed else gob_unsigned)(int(each)) for each in ids)
    return b"".join(gob_unsigned(len(message)) + message for message in (definition, value))


def megatron_index(ids, ends, sentence=7, modes=False):
    lengths, bounds = [], [0]
    for start, stop in itertools.pairwise([0, *ends]):
        lengths += [min(sentence, stop - at) for at in range(start, stop, sentence)]
        bounds.append(len(lengths))
    offsets = [ids.itemsize * at for at in itertools.accumulate([0, *lengths])][:-1]
    code = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "uint32": 4, "int64": 5, "uint16": 8}[
        ids.dtype.name
    ]
    arrays = (np.array(lengths, "<i4"), np.array(offsets, "<i8"), np.array(bounds, "<i8"))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(bounds))
    return header + b"".join(array.tobytes() for array in arrays) + bytes(len(lengths) * modes)


def write_folder(folder, parts):
    """A corpus of ours, from (ids, ends) for each shard."""
    folder.mkdir()
    shards = []
    for number, (ids, ends) in enumerate(parts):
        stem = f"shard-00000-{number:05}-{'0' * 16}"
        files = {
            "tokens_file": f"{stem}.tokens.npy",
            "ends_file": f"{stem}.ends.npy",
            "origins_file": f"{stem}.origins.jsonl",
        }
        np.save(folder / files["tokens_file"], ids)
        np.save(folder / files["ends_file"], np.array(ends, "<i8"))
        run = {"document": 0, "file": f"web{number}.jsonl", "line": 1}
        (folder / files["origins_file"]).write_text(json.dumps(run) + "\n")
        sums = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in files.values()}
        shards.append({"tokens": len(ids), "documents": len(ends), "sha256": sums, **files})
    totals = {key: sum(shard[key] for shard in shards) for key in ("tokens", "documents")}
    manifest = {"kind": "jaxloader corpus", "format": 1, "dtype": parts[0][0].dtype.name, "skipped": 0}
    (folder / "manifest.json").write_text(json.dumps({**manifest, **totals, "shards": shards}))
    return folder


def write(kind, stem, ids, ends=None):
    """Writes `ids` as `kind`, and returns the path to open."""
    ends = [len(ids)] if ends is None else ends
    if kind == "jaxloader":
        return write_folder(stem, [(ids, ends)])
    path = stem.with_name(stem.name + {"npy": ".npy", "datatrove": ".ds"}.get(kind, ".bin"))
    if kind == "npy":
        np.save(path, ids)
    elif kind == "gob":
        path.write_bytes(gob_bytes(ids))
    elif kind == "llmc":
        magic = (20240520, 1) if ids.itemsize == 2 else (20240801, 7)
        path.write_bytes(struct.pack("<3i", *magic, len(ids)).ljust(1024, b"\0") + ids.tobytes())
    else:
        ids.tofile(path)
    if kind == "megatron":
        path.with_suffix(".idx").write_bytes(megatron_index(ids, ends))
    if kind == "datatrove":
        np.array(ends, "<u8").tofile(f"{path}.index")
        path.with_suffix(".ds.metadata").write_text(f"gpt2|{ids.itemsize}\n{len(ids)}\n1 kT")
    return path

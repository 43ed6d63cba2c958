"""Files of numbered records, and builds whose rows show which record they came from."""

import gzip
import json

import numpy as np

import jaxloader as jl

CONTEXT = 4


def numbered(start, stop, padding=40):
    """Records whose text has a length that varies with the number."""
    return [{"n": n, "text": "é" * (n % 3) + "x" * (padding + n * 7 % 23)} for n in range(start, stop)]


def write(path, records, row_group_size=25):
    """Saves records in the format that the path's suffix names."""
    lines = "".join(json.dumps(record) + "\n" for record in records)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=row_group_size, compression="none")
    elif path.suffix == ".csv":
        path.write_text("n,text\n" + "".join(f"{r['n']},{r['text']}\n" for r in records), encoding="utf-8")
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    else:
        path.write_bytes(gzip.compress(lines.encode(), mtime=0) if path.suffix == ".gz" else lines.encode())
    return path


def write_files(folder, suffix=".jsonl", files=3, each=200, **options):
    folder.mkdir(exist_ok=True)
    for file in range(files):
        write(folder / f"part{file}{suffix}", numbered(file * each, (file + 1) * each), **options)
    return folder


def one_row_each(records):
    """A dataset whose row `i` is the number of record `i`, repeated."""
    ids = np.repeat([int(record["n"]) for record in records], CONTEXT + 1)
    return jl.TokenDataset(ids.astype(np.uint16 if ids.max() < 2**16 else np.int32), CONTEXT, CONTEXT + 1)


class Recording:
    """A build that notes the numbers of each chunk's records."""

    def __init__(self, build=one_row_each):
        self.build, self.chunks = build, []

    def __call__(self, records):
        self.chunks.append([int(record["n"]) for record in records])
        return self.build(records)


def tens(chunk):
    """Endless chunks of ten records."""
    return numbered(10 * chunk, 10 * chunk + 10)


def numbers(batches):
    """The record of each row of these batches, without the rows that fill up the last one."""
    return [
        int(row[0])
        for batch in batches
        for row, labels in zip(np.asarray(batch.inputs), np.asarray(batch.labels), strict=True)
        if labels[0] != jl.IGNORE_INDEX
    ]


def drawn(loader):
    """The record of each row of a finite loader, read on the host."""
    batches = []
    while True:
        try:
            batches.append(loader.host_batch(len(batches)))
        except IndexError:
            return numbers(batches)


def said(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])

"""One process of test_hosts.py. It saves its devices' rows of each step, and in the first run, a checkpoint."""

import json
import sys
import time
from pathlib import Path

import jax

import jaxloader as jl

CHECKPOINT, KILLED_AT, STEPS = 11, 15, 40


def build(records):
    return jl.TokenDataset(jl.tokenize(records, "bytes"), 32, stride=32, isolate_documents=True)


def loader(folder, sharding=None):
    data = jl.stream(folder / "records", build, buffer=2**13)
    return jl.DataLoader(data, 8, shuffle=True, seed=5, columns=["key"], sharding=sharding)


def main(address, count, number, folder):
    jax.config.update("jax_num_cpu_devices", 4 // count)
    jax.distributed.initialize(
        address, count, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    batches = iter(loader(folder, jax.sharding.Mesh(jax.devices(), "data")))
    is_first_run = count == 2
    if not is_first_run:
        batches.set_state(json.loads((folder / "state-0.json").read_text()))
    shards = []
    for step in range(batches.step, KILLED_AT if is_first_run else STEPS):
        if is_first_run and step == CHECKPOINT:
            (folder / f"state-{number}.json").write_text(json.dumps(batches.get_state()))
        for leaf, array in enumerate(jax.tree.leaves(next(batches))):
            shards += [(step, leaf, s.index[0].start, s.data.tolist()) for s in array.addressable_shards]
    (partial := folder / f"partial-{number}").write_text(json.dumps(shards))
    partial.rename(folder / f"shards-{number}-of-{count}.json")
    if is_first_run:
        time.sleep(600)  # Until it is killed, with batches prepared ahead.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))

"""One process of test_hosts.py. It saves its devices' shards, and which rows it read."""

import itertools
import json
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxloader as jl
from tests.batches import compiling_at_once, corpus_of

TOKENS = np.random.default_rng(0).integers(0, 9, 108).astype(np.uint16)
CORPUS = corpus_of(np.split(TOKENS, [9, 30, 31, 77])).with_columns(score=np.arange(5.0) + 1)
STEPS = 13
LAYOUTS = {
    "data": (range(4), (4, 1), PartitionSpec("data")),
    "tensor": (range(4), (2, 2), PartitionSpec("data")),
    "tensor across hosts": (range(4), (2, 2), PartitionSpec("model")),
    "sequence": (range(4), (2, 2), PartitionSpec("data", "model")),
    "replicated": (range(4), (4, 1), PartitionSpec()),
    "shuffled devices": ([2, 0, 3, 1], (4, 1), PartitionSpec("data")),
}


class CountedTokens(jl.TokenDataset):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        rows = self._source.rows
        vars(self._source)["rows"] = lambda indices, *more: (
            self.read.extend(indices.tolist()) or rows(indices, *more)
        )


class CountedSamples:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.read.append(index)
        return TOKENS[index : index + 8]


def padded_by_the_largest(samples):
    return np.pad(samples, ((0, 0), (0, 2 * int(np.max(samples, axis=0)[0]))))


def loaders(sharding=None):
    """Finite loaders, with a partial last batch, whose datasets note what is read."""
    tokens = CountedTokens(CORPUS, 8, isolate_documents=True, eos_id=0)
    kinds = {
        "rows": (tokens, {"prefetch": 4, "columns": ("index", "key", "score")}),
        "samples": (CountedSamples(), {"workers": 2, "transform": lambda row, rng: row + rng.integers(99)}),
        "collator": (CountedSamples(), {"collate": padded_by_the_largest}),
    }
    for kind, (data, options) in kinds.items():
        data.read = []
        yield kind, jl.DataLoader(data, 8, shuffle=True, epochs=1, sharding=sharding, **options)


def shards(array):
    return [
        (
            [list(part.indices(size)[:2]) for part, size in zip(shard.index, array.shape, strict=True)],
            shard.data.tolist(),
        )
        for shard in array.addressable_shards
    ]


def main(address, count, number, out):
    jax.config.update("jax_num_cpu_devices", 4 // count)
    jax.distributed.initialize(
        address, count, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    results = {}
    for name, (order, shape, spec) in LAYOUTS.items():
        sharding = NamedSharding(
            Mesh(np.array(jax.devices())[list(order)].reshape(shape), ("data", "model")), spec
        )
        for kind, loader in loaders(sharding):
            steps = [[shards(leaf) for leaf in jax.tree.leaves(batch)] for batch in loader]
            results[f"{name}/{kind}"] = {"steps": steps, "read": loader.data.read}

    for kind, loader in loaders(NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))):
        results[f"stacks/{kind}"] = [list(map(shards, jax.tree.leaves(stack))) for stack in loader.stacked(2)]

    # The last process holds none of these devices, unless it is the only one.
    for kind, loader in loaders(Mesh(jax.devices()[:2], "data")):
        batch = next(iter(loader))
        results[f"two devices/{kind}"] = [
            [leaf.shape, str(leaf.dtype), shards(leaf)] for leaf in jax.tree.leaves(batch)
        ]

    # Processes that draw different numbers of batches, and then meet in a collective.
    loader = jl.DataLoader(
        jl.TokenDataset(TOKENS, 8), 8, shuffle=True, sharding=jax.make_mesh((4,), ("data",))
    )
    batches = iter(loader)
    list(itertools.islice(batches, 1 + 20 * number))
    batches.seek(7)
    total = jax.jit(lambda batch: batch.inputs.sum())
    results["totals"] = [int(total(batch)) for batch in (next(batches), loader.on_device().batch(7))]
    with open(out, "w") as file:
        json.dump(results, file)


if __name__ == "__main__":
    with compiling_at_once():
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])

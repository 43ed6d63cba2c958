"""Batches sharded over 8 devices, beside the NumPy loop with the same sharding. CPU devices stand in for 8
accelerators where there are none; all of them then share the machine's cores."""

from pathlib import Path

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxloader as jl
from bench.harness import Report
from bench.tokens import SHAPES, numpy_loop, race, shuffled, token_file


def run(report: Report, scratch: Path) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    devices = jax.devices() if jax.device_count() == 8 else jax.devices("cpu")
    sharding = NamedSharding(Mesh(devices, ("data",)), PartitionSpec("data"))
    path = token_file(scratch)
    for batch_size, context_len in SHAPES:
        data = jl.TokenDataset(jl.load_tokens(path), context_len)
        contenders = {
            "jaxloader": shuffled(data, batch_size, sharding=sharding),
            "NumPy loop": numpy_loop(path, batch_size, context_len, sharding=sharding),
        }
        rates = race(contenders, batch_size * context_len, [path])
        name = f"8 {devices[0].platform} devices, {batch_size}x{context_len}"
        for contender, rate in rates.items():
            report.figure(f"{name}: {contender}", rate, "M tokens/s")
        report.figure(
            f"{name}: jaxloader / NumPy loop", rates["jaxloader"] / rates["NumPy loop"], "x", at_least=2
        )

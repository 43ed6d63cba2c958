"""Runs docs/guides/maxtext.md against MaxText's own training loop: `make trainer-maxtext`."""

import os
import sys
from typing import Any
from unittest import mock

import jax
import numpy as np
from common import KILLED, SAVED, STEPS, Step, check_resuming, current_job, kill, reference_loss, run_guide

import jaxloader as jl

BATCH_SIZE, SEED = 8, 5

# The guide's arguments, a tiny model, and no cloud services.
ARGUMENTS = f"""
    max_target_length=64 dataset_type=hf hf_path=unused hf_eval_split=unused packing=true
    run_name=check steps={STEPS} data_shuffle_seed={SEED} eval_interval=2 learning_rate=1e-3
    checkpoint_period={SAVED - 1} async_checkpointing=false
    hardware=cpu skip_jax_distributed_system=true attention=dot_product dtype=float32 enable_dropout=false
    vocab_size=260 base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=1 head_dim=16
    base_num_query_heads=2 base_num_kv_heads=2 max_prefill_predict_length=16
    enable_goodput_recording=false monitor_goodput=false enable_gcp_goodput_metrics=false enable_tensorboard=false
""".split()


def train_with_guide(job: str) -> None:
    from flax import nnx
    from maxtext.trainers.pre_train import train

    guide = run_guide("maxtext.md", ["The data", "The batch"], {})
    expected = jl.DataLoader(guide["data"], BATCH_SIZE, shuffle=True, seed=SEED)
    iteration = train.training_loop_iteration

    @nnx.jit
    def logits_of(model: Any, inputs: jax.Array | np.ndarray) -> jax.Array:
        positions = np.broadcast_to(np.arange(inputs.shape[1]), inputs.shape)
        return model(inputs, positions, np.ones(inputs.shape, np.int32), enable_dropout=False)

    def observed(on_device: dict[str, Any], on_host: dict[str, Any], *more: Any, **options: Any) -> Any:
        step, batch = on_host["step"], expected.host_batch(on_host["step"])
        model = nnx.merge(nnx.graphdef(on_device["model"]), on_device["state"]["model"])
        with jax.set_mesh(on_device["mesh"]):
            loss = reference_loss(lambda inputs: logits_of(model, inputs), batch)
        evaluated = on_device["p_eval_step"] = mock.Mock(wraps=on_device["p_eval_step"])
        metrics = iteration(on_device, on_host, *more, **options)

        rows = on_host["data_loader"].last_batch["inputs"].tolist()
        Step(step, rows, batch.inputs.tolist(), float(metrics["scalar"]["learning/loss"]), loss).record()
        if step % 2 == 0:
            assert evaluated.call_count == len(guide["held_out"]) // BATCH_SIZE, (
                "An evaluation missed batches."
            )
        if job == "killed" and step == KILLED - 1:
            kill()
        return metrics

    train.training_loop_iteration = observed
    size = BATCH_SIZE // jax.device_count()
    sys.argv[1:] = [*ARGUMENTS, f"per_device_batch_size={size}", f"base_output_directory={os.getcwd()}"]
    run_guide("maxtext.md", ["The script"], guide)


if __name__ == "__main__":
    if job := current_job():
        train_with_guide(job)
    else:
        check_resuming("killed", "resumed")

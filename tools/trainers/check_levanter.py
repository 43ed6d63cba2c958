"""Runs docs/guides/levanter.md against Levanter's own `Trainer`: `make trainer-levanter`."""

from typing import Any

import jax
from common import (
    KILLED,
    SAVED,
    STEPS,
    TOLERANCE,
    Step,
    check_resuming,
    current_job,
    kill,
    reference_loss,
    run_guide,
)

import jaxloader as jl

BATCH_SIZE, SEED = 8, 5


def train_with_guide(job: str) -> None:
    import haliax as hax
    import optax
    from levanter.checkpoint import CheckpointerConfig
    from levanter.distributed import DistributedConfig
    from levanter.layers.attention import AttentionMask
    from levanter.models.llama import LlamaConfig
    from levanter.tracker import NoopConfig
    from levanter.trainer import Trainer, TrainerConfig

    config = TrainerConfig(
        id="check",
        seed=SEED,
        train_batch_size=BATCH_SIZE,
        num_train_steps=STEPS,
        checkpointer=CheckpointerConfig(save_interval=None, keep=[{"every": SAVED - 1}]),
        tracker=NoopConfig(),
        distributed=DistributedConfig(initialize_jax_distributed=False),
        require_accelerator=False,
        log_jaxprs=False,
        log_xla_hlo=False,
    )
    model_config = LlamaConfig(
        max_seq_len=128, hidden_dim=32, intermediate_dim=64, num_layers=1, num_heads=2, num_kv_heads=2
    )
    guide = {"config": config, "model_config": model_config, "optimizer": optax.adam(1e-3)}
    guide = run_guide("levanter.md", ["The data", "The loss", "Rows that are not packed"], guide)
    expected = jl.DataLoader(guide["data"], BATCH_SIZE, shuffle=True, seed=SEED)
    train_step = Trainer.train_step

    @hax.named_jit
    def logits_of(model: Any, inputs: jax.Array) -> jax.Array:
        logits = model(hax.named(inputs, ("batch", "position")), AttentionMask.causal())
        return logits.rearrange(("batch", "position", "vocab")).array

    def check_rows_that_are_not_packed(model: Any) -> None:
        batch = jl.DataLoader(guide["examples"], BATCH_SIZE, shuffle=True).host_batch(0)
        loss = reference_loss(lambda inputs: logits_of(model, inputs), batch)
        usual = hax.named_jit(type(model).compute_next_token_loss)(model, guide["to_lm_example"](batch))
        fused = hax.named_jit(guide["loss_fn"])(model, guide["to_levanter"](batch))
        assert abs(usual.item() - loss) < TOLERANCE and abs(fused.item() - loss) < TOLERANCE, (
            usual,
            fused,
            loss,
        )

    def observed(trainer: Any, state: Any, given: jl.Batch) -> Any:
        step = int(state.step)
        batch, rows = expected.host_batch(step), given.inputs.array.tolist()
        with hax.axis_mapping(trainer.compute_axis_mapping):
            loss = reference_loss(lambda inputs: logits_of(state.model, inputs), batch)
            if step == 1:
                check_rows_that_are_not_packed(state.model)
        info = train_step(trainer, state, given)
        Step(step, rows, batch.inputs.tolist(), info.loss, loss).record()
        if job == "killed" and step == KILLED - 1:
            trainer._checkpointer.wait_until_finished()
            kill()
        return info

    Trainer.train_step = observed
    run_guide("levanter.md", ["Train and resume"], guide)


if __name__ == "__main__":
    if job := current_job():
        train_with_guide(job)
    else:
        check_resuming("killed", "resumed")

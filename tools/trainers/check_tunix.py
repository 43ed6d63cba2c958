"""Runs the Tunix parts of docs/guides/tunix-and-gemma.md against Tunix's own trainers: `make trainer-tunix`.

To run only some of the checks, name them: `make trainer-tunix ARGS="dpo grpo"`.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from common import (
    KILLED,
    SAVED,
    STEPS,
    Step,
    check_resuming,
    current_job,
    kill,
    reference_loss,
    run,
    run_guide,
)

import jaxloader as jl

PAGE, VOCAB_SIZE = "tunix-and-gemma.md", 272
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def tiny_model(seed: int = 0) -> Any:
    from flax import nnx
    from tunix.models.qwen3.model import ModelConfig, Qwen3

    sizes = dict(num_layers=1, embed_dim=32, hidden_dim=64, num_heads=2, num_kv_heads=2, head_dim=16)
    config = ModelConfig(vocab_size=VOCAB_SIZE, rope_theta=10_000, norm_eps=1e-6, **sizes)
    return Qwen3(config, rngs=nnx.Rngs(seed))


def causal(model: Any) -> Callable[[np.ndarray], jax.Array]:
    """Returns the model as a function from ids to logits."""
    from flax import nnx

    return lambda inputs: nnx.jit(logits_of)(model, inputs)


def logits_of(model: Any, inputs: jax.Array | np.ndarray) -> jax.Array:
    rows, length = inputs.shape
    positions = np.broadcast_to(np.arange(length), inputs.shape)
    return model(
        inputs, positions, None, np.broadcast_to(np.tri(length, dtype=bool), (rows, length, length))
    )[0]


def checkpoints() -> dict[str, Any]:
    from orbax.checkpoint import v1 as ocp
    from tunix.sft.checkpoint_options import TunixCheckpointingOptions

    policy = ocp.training.save_decision_policies.FixedIntervalPolicy(SAVED)
    options = TunixCheckpointingOptions(save_decision_policy=policy, enable_async_checkpointing=False)
    return {"checkpoint_root_directory": os.path.abspath("checkpoints"), "checkpointing_options": options}


def observe(job: str, check: Callable[[Any, Any, Callable[[], float]], None]) -> list[Any]:
    """Calls `check(trainer, given, step)` for each training step, where `step()` runs it and returns its loss.

    Kills the job if its name says so. Returns a list, to which each batch that Tunix evaluates is added.
    """
    import tunix

    evaluated = []
    jit_steps = tunix.PeftTrainer.jit_train_and_eval_step

    def observed_steps(trainer: Any, *arguments: Any) -> tuple[Any, Any]:
        train_step, eval_step = jit_steps(trainer, *arguments)

        def observed(given: Any, **options: Any) -> Any:
            results = []

            def step() -> float:
                results.append(train_step(given, **options))
                return float(results[0][0])

            check(trainer, given, step)
            if job.endswith("killed") and trainer.train_steps == KILLED - 1:
                kill()
            return results[0]

        def observed_evaluation(given: Any) -> Any:
            evaluated.append(given)
            return eval_step(given)

        return mock.Mock(wraps=observed, func=train_step.func), observed_evaluation

    tunix.PeftTrainer.jit_train_and_eval_step = observed_steps
    return evaluated


def resume(heading: str, guide: dict[str, Any]) -> None:
    """Runs a section that resumes with data hooks, and checks that it draws no batch of an earlier step."""
    run_guide(PAGE, ["Tunix: resume without a replay"], guide)
    with iter(guide["loader"]) as batches:
        iterator = type(batches)
    with mock.patch.object(iterator, "__next__", autospec=True, side_effect=iterator.__next__) as draw:
        run_guide(PAGE, [heading], guide)
    drawn = [call.args[0] for call in draw.call_args_list].count(guide["batches"])
    assert drawn == STEPS - SAVED + 1, (
        f"{drawn} batches were drawn."
    )  # Tunix draws one more than it trains on.


def supervised(job: str, guide: dict[str, Any]) -> None:
    import tunix

    def check(trainer: Any, given: jl.Batch, step: Callable[[], float]) -> None:
        batch = guide["packed_loader" if job == "packed" else "loader"].host_batch(trainer.train_steps)
        loss = reference_loss(causal(trainer.model), batch)
        Step(trainer.train_steps, given.inputs.tolist(), batch.inputs.tolist(), step(), loss).record()

    evaluated = observe(job, check)
    guide["config"] = tunix.TrainingConfig(eval_every_n_steps=2, max_steps=STEPS, **checkpoints())
    if job == "packed":
        run_guide(PAGE, ["Tunix: packed rows"], guide)
    elif job == "supervised-killed":
        run_guide(PAGE, ["Tunix: supervised fine-tuning"], guide)
    else:
        with mock.patch.object(tunix, "PeftTrainer"):  # Defines `to_tunix`, and trains nothing.
            run_guide(PAGE, ["Tunix: supervised fine-tuning"], guide)
        resume("Resume supervised fine-tuning", guide)
        # Tunix evaluates at the start, and after every second step.
        held_out = [batch.inputs.tolist() for batch in guide["eval_loader"]]
        assert [batch.inputs.tolist() for batch in evaluated] == held_out * (1 + (STEPS - SAVED) // 2)


def dpo(job: str, guide: dict[str, Any]) -> None:
    import tunix

    def log_probs(model: Any, side: jl.Batch) -> jax.Array:
        return -jl.cross_entropy(causal(model)(side.inputs), side.labels, reduction="none").sum(axis=1)

    def check(trainer: Any, given: Any, step: Callable[[], float]) -> None:
        pair = guide["pair_loader"].host_batch(number := trainer.train_steps)
        chosen, rejected = (
            log_probs(trainer.model, side) - log_probs(trainer.ref_model, side) for side in pair
        )
        loss = float(-jax.nn.log_sigmoid(trainer.config.beta * (chosen - rejected)).mean())
        given = jax.device_get(given)
        rows = [ids[mask].tolist() for ids, mask in zip(given.input_ids, given.full_mask, strict=True)]
        # No text here has the id 0, so that id is padding.
        whole = [ids[ids != 0].tolist() for side in pair for ids in side.unshifted()[0]]
        Step(number, rows, whole, step(), loss).record()

    observe(job, check)
    guide["config"] = tunix.DPOTrainingConfig(eval_every_n_steps=100, max_steps=STEPS, **checkpoints())
    guide["reference"] = tiny_model(1)  # With a copy of the model, the first loss would be log 2 on any data.
    if job == "dpo-killed":
        run_guide(PAGE, ["Tunix: DPO"], guide)
    else:
        with mock.patch.object(tunix, "DPOTrainer"):  # Defines `to_dpo`, and trains nothing.
            run_guide(PAGE, ["Tunix: DPO"], guide)
        resume("Resume DPO", guide)


def chat_tokenizer() -> Any:
    import tokenizers
    import transformers

    alphabet = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    alphabet += [f"<unused{n}>" for n in range(VOCAB_SIZE - len(alphabet))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def grpo(job: str, guide: dict[str, Any]) -> None:
    import tunix

    tokenizer, compute_rewards = chat_tokenizer(), tunix.GRPOLearner._compute_rewards
    answers = []

    def observed_rewards(learner: Any, **given: Any) -> Any:
        answers.append(given["answer"].tolist())
        return compute_rewards(learner, **given)

    def check(trainer: Any, given: Any, step: Callable[[], float]) -> None:
        index = guide["prompt_loader"].host_batch(number := trainer.train_steps).columns["index"]
        problems = [guide["problems"][i] for i in index.repeat(2)]
        chats = [[{"role": "user", "content": problem["prompt"]}] for problem in problems]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        assert answers.pop() == [problem["answer"] for problem in problems] and not answers
        given = jax.device_get(given)
        rows = [ids[mask].tolist() for ids, mask in zip(given.prompt_ids, given.prompt_mask, strict=True)]
        assert np.isfinite(step())
        Step(number, rows, prompts).record()

    observe(job, check)
    tunix.GRPOLearner._compute_rewards = observed_rewards
    training = tunix.RLTrainingConfig(
        actor_optimizer=guide["optimizer"], eval_every_n_steps=100, max_steps=STEPS, **checkpoints()
    )
    cluster_config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(
            [tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT], guide["mesh"]
        ),
        rollout_engine="vanilla",
        training_config=training,
        rollout_config=tunix.RolloutConfig(max_prompt_length=64, max_tokens_to_generate=8, kv_cache_size=128),
    )
    guide.update(tokenizer=tokenizer, reference=tiny_model(), cluster_config=cluster_config)
    run_guide(PAGE, ["Tunix: GRPO"], guide)


def train_with_guide(job: str) -> None:
    import optax
    import tunix

    guide = run_guide(PAGE, ["The data"], {"optimizer": optax.adam(1e-3), "tunix": tunix})
    with guide["mesh"], jax.set_mesh(guide["mesh"]):
        guide["model"] = tiny_model()
        CHECKS[job.partition("-")[0]](job, guide)


def check_section(name: str) -> None:
    if name not in CHECKS:
        sys.exit(f"There is no check named {name!r}. Choose from: {', '.join(CHECKS)}.")
    if name == "packed":
        with tempfile.TemporaryDirectory() as folder:
            assert [step.number for step in run(folder, name, 2)] == list(range(STEPS))
    else:
        check_resuming(f"{name}-killed", f"{name}-resumed")


CHECKS = {"supervised": supervised, "packed": supervised, "dpo": dpo, "grpo": grpo}

if __name__ == "__main__":
    if job := current_job():
        train_with_guide(job)
    else:
        for name in sys.argv[1:] or CHECKS:
            check_section(name)

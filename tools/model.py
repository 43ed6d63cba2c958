"""The example model: a small transformer in Flax NNX, with its training step, evaluation and generation."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxloader as jl


class Layer(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.merge = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        x += self.merge(jax.nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape))
        return x + self.down(nnx.relu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """A decoder with learned positions and tied embeddings. It honours segment ids and positions."""

    def __init__(
        self,
        vocab_size: int,
        context_len: int,
        *,
        width: int = 96,
        depth: int = 2,
        heads: int = 4,
        seed: int = 0,
    ) -> None:
        rngs, small = nnx.Rngs(seed), nnx.initializers.normal(0.05)
        self.context_len = context_len
        self.tokens = nnx.Embed(vocab_size, width, embedding_init=small, rngs=rngs)
        self.positions = nnx.Embed(context_len, width, embedding_init=small, rngs=rngs)
        self.layers = nnx.List([Layer(width, heads, rngs) for _ in range(depth)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, batch: jl.Batch) -> jax.Array:
        """The logits, [rows, tokens, vocabulary]."""
        return self.tokens.attend(self.hidden(batch))

    def hidden(self, batch: jl.Batch) -> jax.Array:
        positions = jnp.arange(batch.inputs.shape[-1]) if batch.positions is None else batch.positions
        x, mask = self.tokens(batch.inputs) + self.positions(positions), jl.attention_mask(batch)
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x)


TrainState = tuple[Transformer, nnx.Optimizer]


def data_mesh() -> Mesh:
    """Returns a mesh with every device on one axis. The compiler shards everything but the batch."""
    return Mesh(jax.devices(), "data")


def make_train_state(model: Transformer, mesh: Mesh, steps: int, peak_rate: float = 6e-3) -> TrainState:
    """The model, and AdamW with a warm-up and a cosine decay over `steps`, copied to every device."""
    schedule = optax.warmup_cosine_decay_schedule(0, peak_rate, steps // 20 + 1, steps + 2, peak_rate / 10)
    update = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))
    train_state = model, nnx.Optimizer(model, update, wrt=nnx.Param)
    # Left on one device, they would move in the first step, and the second would compile again.
    nnx.update(train_state, jax.device_put(nnx.state(train_state), NamedSharding(mesh, PartitionSpec())))
    return train_state


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: jl.Batch) -> jax.Array:
    """Updates the model in place, and returns the loss before the update."""
    loss, gradients = nnx.value_and_grad(lambda model: jl.cross_entropy(model(batch), batch.labels))(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def _totals(model: Transformer, batch: jl.Batch) -> tuple[jax.Array, jax.Array]:
    return jl.cross_entropy(model(batch), batch.labels, reduction="sum"), batch.loss_mask.sum()


def evaluate(model: Transformer, batches: Iterable[jl.Batch]) -> float:
    """The mean loss over a finite loader, in which each label counts once."""
    loss, count = np.sum([jax.device_get(_totals(model, batch)) for batch in batches], axis=0)
    return float(loss / max(count, 1))


@nnx.jit
def _extend(model: Transformer, prompts: jl.Prompts, temperature: float, step: int) -> jl.Prompts:
    """Appends a token to each row. The rows move left, into their padding and then out of the window."""
    # The padding is a segment of its own, which the real tokens do not see.
    batch = jl.Batch(prompts.inputs, None, segment_ids=prompts.mask.astype(int), positions=prompts.positions)
    logits = model.tokens.attend(model.hidden(batch)[:, -1])
    tokens = (logits + temperature * jax.random.gumbel(jax.random.key(step), logits.shape)).argmax(axis=-1)
    mask = jnp.column_stack([prompts.mask[:, 1:], prompts.row_mask])
    inputs = jnp.column_stack([prompts.inputs[:, 1:], tokens])
    return jl.Prompts(inputs, mask, jnp.maximum(mask.cumsum(axis=1) - 1, 0))


def complete(
    model: Transformer,
    prompts: jl.Prompts,
    limit: int,
    stop_ids: Collection[int] = (),
    temperature: float = 0,
) -> list[list[int]]:
    """For each row, up to `limit` ids that follow it, without the stop id. Temperature 0 takes the likeliest.

    A row that only fills up the batch gets none.
    """
    going, prompts = np.array(prompts.row_mask), dataclasses.replace(prompts, columns=None)
    answers: list[list[int]] = [[] for _ in going]
    for step in range(limit):
        prompts = _extend(model, prompts, temperature, step)
        tokens = np.asarray(prompts.inputs)[:, -1]
        going &= ~np.isin(tokens, list(stop_ids))
        if not going.any():
            break
        for row in np.flatnonzero(going):
            answers[row].append(int(tokens[row]))
    return answers


def generate(model: Transformer, prompt: Sequence[int], limit: int, temperature: float = 0) -> list[int]:
    """As `complete`, for one list of ids."""
    recent = np.array([prompt[-model.context_len :]], np.int32)
    parts = recent, np.ones_like(recent, bool), np.arange(recent.size, dtype=np.int32)[None]
    prompts = jl.Prompts(*(np.pad(part, ((0, 0), (model.context_len - recent.size, 0))) for part in parts))
    prompts = jax.device_put(prompts, model.tokens.embedding.sharding)  # Or the second step compiles again.
    [answer] = complete(model, prompts, limit, temperature=temperature)
    return answer


def printable(text: str) -> str:
    """`text` with its control characters escaped, since a model or a file may hold any."""
    return "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in text)

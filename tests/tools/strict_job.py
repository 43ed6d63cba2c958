"""Pre-training and fine-tuning of the example model, under the modes that JAX users debug with."""

import jax

import jaxloader as jl
from tests.released import TEXTS

CONTEXT = 32


def main():
    import optax
    from flax import nnx
    from model import Transformer, data_mesh, train_step

    tok, mesh = jl.load_tokenizer("bytes"), data_mesh()
    model = Transformer(tok.vocab_size, CONTEXT, width=16, depth=1)
    train_state = model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)  # Adam fails strict promotion.
    nnx.update(train_state, jax.device_put(nnx.state(train_state), jax.NamedSharding(mesh, jax.P())))

    # Set for the whole process, so that the loader's threads are held to them too.
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_debug_nans", True)
    jax.config.update("jax_transfer_guard", "disallow")

    corpus = jl.tokenize([{"text": text} for text in TEXTS], tok)
    chats = [{"prompt": f"{n} + 1?", "completion": str(n + 1)} for n in range(40)]
    template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    for data in (
        jl.TokenDataset(corpus, CONTEXT, isolate_documents=True),
        jl.pack(jl.ChatDataset(chats, tok, CONTEXT, template=template)),
    ):
        with iter(jl.DataLoader(data, mesh.size, shuffle=True, sharding=mesh, prefetch=4)) as batches:
            print(*(jax.device_get(train_step(*train_state, next(batches))) for _ in range(60)))


if __name__ == "__main__":
    main()

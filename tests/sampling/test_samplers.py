import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.sampling.keys import halves
from jaxloader.sampling.samplers import order_of, sample

SAMPLERS = [jl.sequential_indices, jl.shuffled_indices, jl.random_indices, jl.block_shuffle(3, 4)]
seeds = st.integers(0, 2**32 - 1)
sizes = st.integers(1, 300) | st.integers(1, 2**62) | st.integers(0, 62).map(lambda bits: 2**bits)


@given(sizes, st.integers(1, 9), seeds, st.integers(0, 2**59))
def test_samplers_follow_the_specification(spec, n, batch_size, seed, step):
    positions = range(step * batch_size, (step + 1) * batch_size)
    assert jl.sequential_indices(n, batch_size, seed, step).tolist() == [p % n for p in positions]
    assert jl.shuffled_indices(n, batch_size, seed, step).tolist() == [
        spec.shuffled(n, seed, p) for p in positions
    ]
    assert jl.random_indices(n, batch_size, seed, step).tolist() == [
        spec.random(n, seed, p) for p in positions
    ]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_step_is_a_slice_of_one_stream(sampler):
    steps = np.arange(12).reshape(3, 4)
    batches = sampler(23, 5, 9, steps)
    assert type(batches) is np.ndarray and batches.dtype == np.int64 and batches.shape == (3, 4, 5)
    assert batches.ravel().tolist() == [sampler(23, 1, 9, position)[0] for position in range(60)]
    assert sampler(23, 5, 9, steps[:0]).shape == (0, 4, 5)


@pytest.mark.parametrize("n", [1, 2, 3, 63, 64, 65, 1000, 4096, 4097, 100_003])
def test_each_epoch_holds_every_index_once(n):
    epochs = jl.shuffled_indices(n, n, 3, np.arange(3))
    assert (np.sort(epochs) == np.arange(n)).all()
    assert n < 10 or len({tuple(epoch) for epoch in epochs}) == 3


@given(sizes, seeds, st.integers(0, 2**62))
def test_the_shuffle_inverts(n, seed, position):
    index = int(jl.shuffled_indices(n, 1, seed, position)[0])
    epoch = halves(np.array([position // n]))
    assert order_of(jl.shuffled_indices).offset(np.array([index]), n, seed, epoch).tolist() == [position % n]


def test_epochs_that_differ_only_past_32_bits_differ():
    assert (jl.shuffled_indices(100, 100, 0, 5) != jl.shuffled_indices(100, 100, 0, 5 + 2**32)).any()


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("n", [1, 3, 70_000, 2**31 - 1])
def test_traced_samplers_give_the_same_numbers_without_x64(sampler, n):
    steps = np.array([0, 1, 12_345, 2**22 + 1, 2**31 - 2, 2**31 - 1], np.int32)
    traced = jax.jit(lambda seed, step: sampler(n, 1025, seed, step))(np.uint32(2**32 - 5), steps)
    assert traced.dtype == np.int32
    np.testing.assert_array_equal(traced, sampler(n, 1025, 2**32 - 5, steps))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_samplers_trace_under_vmap_and_scan(sampler):
    expected = sampler(50, 7, 4, np.arange(9))
    np.testing.assert_array_equal(jax.vmap(lambda step: sampler(50, 7, 4, step))(jnp.arange(9)), expected)
    _, scanned = jax.lax.scan(lambda _, step: (None, sampler(50, 7, 4, step)), None, jnp.arange(9))
    np.testing.assert_array_equal(scanned, expected)
    by_seed = jax.vmap(lambda seed: sampler(50, 7, seed, 2**40))(jnp.arange(3))
    np.testing.assert_array_equal(by_seed, [sampler(50, 7, seed, 2**40) for seed in range(3)])


@pytest.mark.slow
def test_a_jax_step_outside_jit_compiles_only_once():
    jl.shuffled_indices(50, 7, 4, jnp.int32(0))
    step = jnp.int32(1)
    with jax.no_tracing(True):
        indices = jl.shuffled_indices(50, 7, 5, step)
    np.testing.assert_array_equal(indices, jl.shuffled_indices(50, 7, 5, 1))


@pytest.mark.slow
def test_traced_samplers_agree_with_x64_and_far_into_the_stream():
    with jax.enable_x64(True):
        np.testing.assert_array_equal(
            jl.shuffled_indices(99, 8, 1, jnp.int64(2**45)), jl.shuffled_indices(99, 8, 1, 2**45)
        )
    traced = sample(order_of(jl.random_indices), 99, 8, 1, jnp.int32(3), skip=2**32 - 28)
    np.testing.assert_array_equal(traced, jl.random_indices(99, 1, 1, np.arange(2**32 - 4, 2**32 + 4))[:, 0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 1, 0, 0), ValueError, "n must be from 1"),
        ((2**62 + 1, 1, 0, 0), ValueError, "n must be"),
        ((5, 0, 0, 0), ValueError, "batch_size must be"),
        ((5, 2.0, 0, 0), TypeError, "batch_size must be an integer"),
        ((5, 1, -1, 0), ValueError, "seed must be from 0 to 4,294,967,295"),
        ((5, 1, 2**32, 0), ValueError, "seed must be"),
        ((5, 1, None, 0), TypeError, "seed must be an integer"),
        ((5, 1, 0, -1), ValueError, "step must be"),
        ((5, 1, 0, [3, -1]), ValueError, "step must be"),
        ((5, 1, 0, [0.5]), TypeError, "step must hold integers"),
        ((5, 1024, 0, 2**60), ValueError, "step must be"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jl.shuffled_indices(*arguments)


def test_bad_jax_arguments_are_named():
    with pytest.raises(ValueError, match=r"below 2\*\*31"):
        jl.shuffled_indices(2**31, 1, 0, jnp.int32(0))
    with pytest.raises(ValueError, match="step must be"):
        jl.shuffled_indices(5, 1, 0, jnp.int32(-1))
    with pytest.raises(TypeError, match="seed must hold integers"):
        jl.shuffled_indices(5, 1, jax.random.key(0), 0)

"""The one-call functions, against plain Python."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader import causal_lm as lm

SIZES = {"vocab_size": 50, "batch_size": 3, "context_len": 4}


def window_at(tokens, start, context_len, pad):
    return [tokens[i] if i < len(tokens) else pad for i in range(start, start + context_len + 1)]


def hot(ids, size):
    return np.eye(size, dtype=np.float32)[np.asarray(ids)]


def test_only_the_eight_functions_are_public():
    assert [name for name in dir(lm) if not name.startswith("_")] == sorted(lm.__all__)
    assert len(lm.__all__) == 8
    assert all(callable(getattr(lm, name)) for name in lm.__all__)


@pytest.mark.parametrize("shape", [(5,), (2, 5), (2, 3, 2), (0, 4)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_window_of_any_batch_shape_is_split(shape, wrap):
    window = (np.arange(np.prod(shape)).reshape(shape) * 7 % 13).astype(np.uint8)
    batch = wrap(lm.token_sample)(window)
    assert isinstance(batch, jl.Batch)
    assert batch.inputs.dtype == batch.labels.dtype == np.int32
    np.testing.assert_array_equal(batch.inputs, window[..., :-1])
    np.testing.assert_array_equal(batch.labels, window[..., 1:])
    # A vocabulary past the ids' own dtype must not wrap round to a second 1.
    x, y = wrap(lambda w: lm.one_hot_sample(w, 300))(window)
    np.testing.assert_array_equal(x, hot(window[..., :-1], 300), strict=True)
    np.testing.assert_array_equal(y, hot(window[..., 1:], 300), strict=True)
    np.testing.assert_array_equal(wrap(lambda w: lm.one_hot_inputs(w, 300))(window), hot(window, 300))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8, bool])
def test_one_hot_forms_take_a_dtype(dtype):
    arrays = [
        lm.one_hot_inputs(2, 3, dtype),
        *lm.one_hot_sample([0, 1], 3, dtype),
        *lm.one_hot_batch([0, 1], **SIZES, seed=0, step=0, dtype=dtype),
    ]
    assert {array.dtype for array in arrays} == {np.dtype(dtype)}
    assert arrays[0].tolist() == [0, 0, 1]


@settings(max_examples=40)
@given(st.lists(st.integers(0, 49), max_size=12), st.integers(0, 2**32 - 1), st.integers(0, 10**9))
def test_token_batches_are_padded_windows_at_random_indices(tokens, seed, step):
    starts = jl.random_indices(max(1, len(tokens) - 4), 3, seed, step)
    windows = np.array([window_at(tokens, start, 4, 9) for start in starts])
    x, y = lm.token_batch(tokens, **SIZES, seed=seed, step=step, pad_id=9)
    assert (x.tolist(), y.tolist()) == (windows[:, :-1].tolist(), windows[:, 1:].tolist())
    x, y = lm.one_hot_batch(tokens, **SIZES, seed=seed, step=step, pad_id=9)
    np.testing.assert_array_equal(x, hot(windows[:, :-1], 50))
    np.testing.assert_array_equal(y, hot(windows[:, 1:], 50))


@pytest.mark.parametrize("length", [0, 3, 5, 40])
@pytest.mark.parametrize("function", [lm.token_batch, lm.one_hot_batch])
def test_tracing_changes_nothing(function, length):
    tokens = np.arange(length, dtype=np.uint16)
    call = functools.partial(function, **SIZES, pad_id=49)
    expected = [part.tolist() for part in call(tokens, seed=5, step=2**31 - 1)]
    for batch in (
        jax.jit(lambda t, seed, step: call(t, seed=seed, step=step))(tokens, 5, 2**31 - 1),
        jax.jit(lambda step: call(tokens, seed=5, step=step))(2**31 - 1),
        jax.jit(lambda t: call(t, seed=5, step=2**31 - 1))(tokens),
    ):
        assert [part.tolist() for part in batch] == expected


def test_a_corpus_on_disk_gives_the_batches_of_its_array(tmp_path):
    tokens = np.arange(50, dtype=np.uint16)
    np.save(tmp_path / "ids.npy", tokens)
    corpus = jl.load_tokens(tmp_path / "ids.npy")
    expected = [lm.token_batch(tokens, **SIZES, seed=1, step=step).inputs.tolist() for step in range(3)]
    assert lm.token_batch(corpus, **SIZES, seed=1, step=np.arange(3)).inputs.tolist() == expected
    scanned = jax.lax.map(lambda step: lm.token_batch(corpus, **SIZES, seed=1, step=step), jnp.arange(3))
    assert scanned.inputs.tolist() == expected
    with pytest.raises(jl.DataError, match=r"tokens\[49\] is 49"):
        lm.token_batch(corpus, **SIZES | {"vocab_size": 49}, seed=1, step=0)


@pytest.mark.parametrize("bad", [50, -1, 2**32 + 1, 2**63, 2**70])
def test_an_id_outside_the_vocabulary_is_named_wherever_it_is(bad):
    tokens = [1] * 1000 + [bad]
    for call in (
        lambda: lm.token_batch(tokens, **SIZES, seed=0, step=0),
        lambda: lm.one_hot_batch(tokens, **SIZES, seed=0, step=0),
        lambda: jax.jit(lambda step: lm.token_batch(tokens, **SIZES, seed=0, step=step))(0),
        lambda: lm.one_hot_inputs(tokens, 50),
        lambda: lm.one_hot_sample(tokens, 50),
    ):
        with pytest.raises(jl.DataError, match=rf"\[1000\] is {bad}, outside the vocabulary of 50"):
            call()


def test_concrete_jax_arrays_are_checked_and_wide_ids_never_wrap():
    with pytest.raises(jl.DataError, match=r"tokens\[1, 0\] is 7"):
        lm.one_hot_inputs(jnp.array([[1], [7]]), 7)
    with pytest.raises(jl.DataError, match="2147483648"):
        lm.token_sample(np.array([1, 2**31]))


def test_a_batch_does_not_change_with_the_array_it_came_from():
    window = np.arange(4096, dtype=np.int32)
    x, _ = lm.token_sample(window)
    window[:] = 0
    assert x[-1] == 4094


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lm.token_sample([1]), ValueError, "at least 2"),
        (lambda: lm.token_sample(1), ValueError, "at least 2"),
        (lambda: lm.token_sample([1.0, 2.0]), TypeError, "integer ids"),
        (lambda: lm.token_sample("text"), TypeError, "not text"),
        (lambda: jax.jit(lm.token_sample)(np.ones(3)), TypeError, "integer ids"),
        (lambda: lm.one_hot_inputs([0], 0), ValueError, "vocab_size"),
        (lambda: lm.token_batch([[1, 2]], **SIZES, seed=0, step=0), ValueError, "one axis"),
        (lambda: lm.token_batch([1], **SIZES, seed=0, step=0, pad_id=50), jl.DataError, "pad_id is 50"),
        (lambda: lm.token_batch([1], **SIZES, seed=0, step=-1), ValueError, "step"),
        (lambda: lm.byte_sample("aé", context_len=1, vocab_size=128), jl.DataError, "195 at offset 1"),
        (lambda: lm.byte_sample("a", context_len=1, encode=lambda b: b - 97), jl.DataError, "padding.* -97"),
        (lambda: lm.byte_sample("a", context_len=1, encode=chr), TypeError, r"encode\(97\)"),
        (lambda: lm.byte_sample("a\ud800", context_len=1), jl.DataError, r"text\[1\]"),
        (lambda: lm.byte_sample([1], context_len=1), TypeError, "text must be"),
        (lambda: lm.byte_samples("a", context_len=1, window_count=-1), ValueError, "window_count"),
        (lambda: lm.byte_batch("a", context_len=1, batch_size=0), ValueError, "batch_size"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@given(st.text(max_size=12), st.integers(1, 6), st.integers(0, 9))
def test_byte_windows_are_evenly_spaced_and_encoded_after_padding(text, context_len, count):
    data = text.encode()
    samples = lm.byte_samples(
        text, context_len=context_len, window_count=count, vocab_size=11, encode=lambda b: b % 11, pad_id=300
    )
    assert len(samples) == len(list(samples)) == count
    for i, (x, y) in enumerate(samples):
        start = i * max(1, len(data) - context_len) // count
        ids = [byte % 11 for byte in window_at(data, start, context_len, 300)]
        np.testing.assert_array_equal(x, hot(ids[:-1], 11), strict=True)
        np.testing.assert_array_equal(y, hot(ids[1:], 11), strict=True)


def test_byte_samples_are_lazy_and_pickle_without_their_function():
    alphabet = {97: 0, 98: 1}
    samples = lm.byte_samples(
        "aaab", context_len=1, window_count=10**15, vocab_size=2, encode=lambda b: alphabet[b]
    )
    x, y = pickle.loads(pickle.dumps(samples))[-1]
    assert (x.tolist(), y.tolist()) == ([[1, 0]], [[0, 1]])
    with pytest.raises(IndexError):
        samples[10**15]


def test_a_byte_batch_repeats_the_first_window():
    x, y = lm.byte_batch("héllo", batch_size=2, context_len=3)
    np.testing.assert_array_equal(x, hot([[104, 195, 169]] * 2, 256), strict=True)
    np.testing.assert_array_equal(y, hot([[195, 169, 108]] * 2, 256), strict=True)

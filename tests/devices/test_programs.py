"""What keeps our programs safe on real accelerators: who launches them, what is in them, and what if they fail."""

import contextlib
import itertools
import re
import sys
import threading

import jax
import numpy as np
import pytest
from jax._src.interpreters import pxla

import jaxloader as jl
from jaxloader.devices import placement, programs
from jaxloader.devices.layout import for_ndim
from tests.batches import assert_same, compiling_at_once, corpus_of, layouts, numbered

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).choice([0, 1, 7, 300, 65535], 3000).astype(np.uint16)
CORPUS = corpus_of(np.array_split(TOKENS, 500), TOKENS != 1).with_columns(score=np.arange(500.0))
RECORDS = [{"instruction": "q", "chosen": "a" * n, "rejected": "b"} for n in range(1, 5)]
LAYOUTS = layouts()
KINDS = {
    "windows": lambda: numbered(99, 8),
    "isolated": lambda: jl.TokenDataset(CORPUS, 8, isolate_documents=True),
    "packed": lambda: jl.pack(jl.ExampleDataset(CORPUS, 8)),
    "pairs": lambda: jl.PreferenceDataset(RECORDS, "bytes", 8, template=lambda record: "q"),
    "prompts": lambda: jl.PromptDataset(RECORDS, "bytes", 8, template=lambda record: "q"),
    "samples": lambda: list(np.arange(99.0)),
}
COLLECTIVE = re.compile("all[-_](reduce|gather|to[-_]all)|collective[-_]|reduce[-_]scatter")


@pytest.fixture(autouse=True)
def no_program_is_compiled_yet():
    placement._program_cache.cache_clear()
    yield
    placement._program_cache.cache_clear()


def assert_portable_without_collectives(traced):
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "func.func" in text and not COLLECTIVE.search(text)
    # The partitioner could still add one, and it only runs for a platform that is present.
    assert not COLLECTIVE.search(traced.lower().compile().as_text())


def test_the_search_for_collectives_finds_one():
    array = jax.device_put(np.arange(8), LAYOUTS["tensor"])
    with pytest.raises(AssertionError):
        assert_portable_without_collectives(jax.jit(jax.numpy.sum).trace(array))


@pytest.mark.parametrize(
    ("kind", "layout", "stack"),
    [
        ("windows", "none", None),
        ("isolated", "sequence", None),
        ("packed", "both axes", 2),
        ("pairs", "mesh", None),
        ("prompts", "sequence alone", 2),
        ("samples", "device", None),
    ],
)
def test_each_program_lowers_for_tpu_and_cuda_without_a_collective(monkeypatch, kind, layout, stack):
    wanted = []
    monkeypatch.setattr(placement.Placer, "compile", lambda _, program: wanted.append(program))
    columns = None if kind == "samples" else ("key", "length")
    loader = jl.DataLoader(KINDS[kind](), 8, columns=columns, sharding=LAYOUTS[layout], prefetch=4)
    list(itertools.islice(loader.stacked(stack) if stack else loader, 4))
    assert_portable_without_collectives(wanted[0].trace())


def test_on_device_lowers_for_tpu_and_cuda_without_a_collective():
    loader = jl.DataLoader(
        KINDS["isolated"](), 8, shuffle=True, columns=("key", "score"), sharding=LAYOUTS["sequence"]
    )
    assert_portable_without_collectives(jax.jit(lambda r, step: r.batch(step)).trace(loader.on_device(), 3))


@pytest.mark.parametrize("layout", ["mesh", "tensor"], ids=["explicit axes", "automatic axes"])
def test_the_functions_of_a_batch_lower_for_tpu_and_cuda_without_a_collective(layout):
    """The rows are sharded. Only a sum over them, or a function of whole rows that are split, has to communicate."""

    def every_function(batch):
        return (
            jl.attention_mask(batch),
            jl.cross_entropy(jax.nn.one_hot(batch.inputs, 4), batch.labels, reduction="none"),
            jl.mask_repetition(batch, 2, 3),
            jl.microbatches(batch, 2),
            jl.segment_sums(batch.inputs, batch, 8),
            jl.shorten(batch, 4),
            jl.zigzag(batch, 2),
        )

    loader = jl.DataLoader(KINDS["packed"](), 16, columns=("length", "score"), sharding=LAYOUTS[layout])
    assert_portable_without_collectives(jax.jit(every_function).trace(loader.batch(0)))


@pytest.mark.parametrize(
    ("kind", "layout", "stack"),
    [("packed", "sequence", None), ("windows", "none", 2), ("samples", "none", None)],
)
def test_background_threads_compile_but_never_launch(monkeypatch, kind, layout, stack):
    threads = {"launch": [], "compile": []}

    def record(owner, method, event):
        original = getattr(owner, method)

        def recording(*args, **kwargs):
            threads[event].append(threading.current_thread())
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, method, recording)

    # Every executable's first run goes through this method, even that of a stray jnp call.
    record(pxla.ExecuteReplicated, "__call__", "launch")
    record(jax.stages.Compiled, "__call__", "launch")
    record(jax.stages.Lowered, "compile", "compile")
    loader = jl.DataLoader(KINDS[kind](), 8, sharding=LAYOUTS[layout], prefetch=4, workers=2)
    with iter(loader.stacked(stack) if stack else loader) as batches:
        for _ in itertools.islice(batches, 100_000):
            if len(threads["launch"]) > 10:
                break
    assert set(threads["launch"]) == {threading.current_thread()}
    assert threads["compile"] and threading.current_thread() not in threads["compile"]


@pytest.mark.parametrize("kind", ["windows", "samples"])
@pytest.mark.parametrize(
    ("owner", "method"), [(jax.stages.Lowered, "compile"), (jax.stages.Compiled, "__call__")]
)
def test_a_program_that_fails_gives_one_warning_and_the_host_does_its_work(monkeypatch, kind, owner, method):
    def fail(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(owner, method, fail)
    loader = jl.DataLoader(KINDS[kind](), 8, prefetch=2)
    with (
        pytest.warns(UserWarning, match="host will go on.*RESOURCE_EXHAUSTED") as caught,
        compiling_at_once(),
    ):
        batches = list(itertools.islice(loader, 20))
    assert len(caught) == 1
    assert_same(batches, [loader.host_batch(step) for step in range(20)])


@contextlib.contextmanager
def strict_modes():
    """For all threads, as if they were set in the environment."""
    strict = {
        "jax_numpy_dtype_promotion": "strict",
        "jax_numpy_rank_promotion": "raise",
        "jax_debug_nans": True,
        "jax_debug_infs": True,
        "jax_transfer_guard_host_to_device": "disallow_explicit",
        "jax_transfer_guard_device_to_device": "disallow_explicit",
    }
    before = {name: jax.config.values[name] for name in strict}
    try:
        for name, value in strict.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", ["none", "sequence"])
def test_every_way_to_a_batch_works_in_jaxs_strict_modes(layout):
    corpus = CORPUS.with_columns(odd=np.resize([np.nan, np.inf, 1], 500))
    options = {
        "shuffle": True,
        "columns": ("key", "index", "odd"),
        "sharding": LAYOUTS[layout],
        "prefetch": 4,
    }
    packed = jl.DataLoader(jl.pack(jl.ExampleDataset(corpus, 8)), 8, **options)
    windows = jl.DataLoader(jl.TokenDataset(corpus, 8, isolate_documents=True), 8, skip={1: 2}, **options)
    samples = jl.DataLoader([np.nan] * 99, 8, prefetch=2, sharding=LAYOUTS[layout])
    step = jax.device_put(np.int32(9), for_ndim(LAYOUTS[layout], 0))
    with strict_modes(), compiling_at_once():
        for loader in (packed, samples):
            assert_same(next(itertools.islice(loader, 9, None)), loader.host_batch(9))
            assert_same(loader.batch(9), loader.host_batch(9))
        assert_same(next(iter(packed.stacked(2))), packed.stacked(2).batch(0))
        resident = windows.on_device()
        assert_same(resident.batch(9), windows.host_batch(9))
        # The column "odd" would rightly stop a program of the user's that returned it.
        labels = jax.jit(lambda resident, step: resident.batch(step).labels)(resident, step)
        assert_same(labels, windows.host_batch(9).labels)


def test_a_fresh_loader_compiles_nothing_for_a_few_steps(monkeypatch):
    compiled = []
    monkeypatch.setattr(programs.Program, "compile", compiled.append)
    with compiling_at_once():
        loader = jl.DataLoader(KINDS["packed"](), 8, sharding=LAYOUTS["mesh"])
        loader.batch(0), loader.stacked(2).batch(0), list(loader.epoch(0))
    assert not compiled


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.filterwarnings("ignore:The program that prepares")
def test_the_thread_switch_interval_is_short_while_tracing_and_then_restored(fails):
    usual, seen = sys.getswitchinterval(), []

    class Watched(programs.Program):
        def trace(self):
            seen.append(sys.getswitchinterval())
            return jax.jit(lambda: 1 / (not fails)).trace()

    (program := Watched("cpu")).compile()
    assert program.ready != fails and seen[0] < usual == sys.getswitchinterval()

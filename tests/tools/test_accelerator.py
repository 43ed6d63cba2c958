from functools import partial

import accelerator
import jax
import pytest

import jaxloader as jl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launch_step():
    step, state = accelerator.matmul_step(8)
    return partial(step, state, 1)


def test_every_kind_of_batch_is_checked_shard_by_shard():
    sharding = accelerator.shardings()["data"]
    for kind, make in accelerator.loaders().items():
        loader = make(jax.device_count(), sharding=sharding)
        assert accelerator.is_same(loader.batch(1), loader.host_batch(1)), kind
        assert not accelerator.is_same(loader.batch(1), loader.host_batch(2)), kind


def test_a_batch_that_differs_from_the_hosts_is_reported(launch_step, monkeypatch):
    make = accelerator.loaders()["token windows"]
    loader = make(jax.device_count(), sharding=accelerator.shardings()["data"])
    assert accelerator.check(loader, 8, launch_step) == "ok"

    host_batch = jl.DataLoader.host_batch
    monkeypatch.setattr(jl.DataLoader, "host_batch", lambda self, step: host_batch(self, step + (step == 7)))
    assert accelerator.check(loader, 8, launch_step) == "WRONG: next at step 7"

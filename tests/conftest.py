"""Settings and fixtures for every test."""

import gc
import importlib
import os
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests.pages import ROOT, examples
from tests.s3_server import s3  # noqa: F401

# Before JAX starts. Eight CPU devices stand beside whatever accelerator the machine has.
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# No library may report usage or look for cloud credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_teardown(item, nextitem):
    """Garbage can warn as it goes, as gcsfs's buffers do, which must not fail a later test that forbids warnings."""

    def is_strict(test):
        return any("error" in mark.args for mark in test.iter_markers("filterwarnings"))

    if nextitem and is_strict(nextitem) and not is_strict(item):
        gc.collect()


@pytest.fixture(autouse=True)
def no_background_work_outlives_a_test():
    """Closes a test's iterators, and waits for their threads and for the programs that they are compiling.

    Otherwise a later test that watches the whole process, for threads, memory or warnings, would see that work.
    """
    from jaxloader.loading.iterator import LoaderIterator  # JAX must be imported after the settings above.

    before, iterators, init = set(threading.enumerate()), weakref.WeakSet(), LoaderIterator.__init__

    def record(iterator, *arguments):
        init(iterator, *arguments)
        iterators.add(iterator)

    with mock.patch.object(LoaderIterator, "__init__", record):
        yield
    for iterator in list(iterators):
        iterator.close()
    # The readers come first, because they start the others.
    for name in ("jaxloader", "jaxloader stream", "jaxloader compiler"):
        for thread in set(threading.enumerate()) - before:
            if thread.name == name:
                thread.join(60)
                assert not thread.is_alive(), f"the test left a {name!r} thread running"


@pytest.fixture(scope="session")
def unavailable():
    """Skips a test that lacks something from outside, or fails it where everything is meant to be there."""

    def give_up(reason):
        (pytest.fail if os.environ.get("JAXLOADER_TEST_EVERYTHING") else pytest.skip)(reason)

    return give_up


@pytest.fixture(scope="session")
def needs(unavailable):
    """Imports a package that only tests use, such as a peer to compare with."""

    def module(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            unavailable(f"needs the package {name}")

    return module


@pytest.fixture(scope="session")
def reference_data(unavailable):
    """The folder of real files with known answers."""
    folder = os.environ.get("JAXLOADER_REFERENCE_DATA")
    if not folder:
        unavailable("needs the reference files: set JAXLOADER_REFERENCE_DATA to their folder")
    return Path(folder)


@pytest.fixture(scope="session")
def spec():
    """The plain Python functions by which docs/reference/order.md specifies the order."""
    names = {}
    for _, code in examples(ROOT / "docs/reference/order.md"):
        exec(code, names)
    return SimpleNamespace(**names)

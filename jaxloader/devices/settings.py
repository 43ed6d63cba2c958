"""The JAX settings under which jaxloader's own transfers and programs run."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def relaxed_checks() -> Iterator[None]:
    """Turns off, for this thread, the strict modes that users enable to check their own code.

    A loader's job is to transfer data, it mixes integer dtypes on purpose, and a column may hold NaN.
    """
    with (
        jax.transfer_guard("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield

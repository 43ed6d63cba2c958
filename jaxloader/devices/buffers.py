"""Host memory that is cheap to fill and to hand to JAX."""

import functools
import math

import numpy as np

ALIGNMENT = 64
"""JAX's CPU backend uses a buffer that starts on this boundary in place, and copies any other."""
LARGE = 2**20
"""For an array of this many bytes or more, copying it costs more than the overhead of any call."""


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns a new, uninitialised array that starts on an `ALIGNMENT` boundary."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


@functools.cache
def warm_allocator() -> None:
    """Lets malloc reuse the memory of batches that were freed, instead of faulting in new pages for each.

    glibc returns free memory to the kernel once there is more than twice the largest block freed so far, counting
    blocks of up to 32 MiB. Allocating and freeing one such block raises that limit. The block is never touched, so
    it uses no memory. The benchmark's section `allocator` measures the gain.
    """
    np.empty(31 * 2**20, np.uint8)

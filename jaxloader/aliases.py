"""Type aliases for values that static types cannot describe."""

from typing import Any

Array = Any
"""A NumPy array, a JAX array or a tracer. Code that takes an `Array` works on all three."""
Tree = Any
"""A pytree of arrays, such as a `Batch`, a sample of a user's dataset, or the result of a collator."""
Dataset = Any
"""Any object that supports `len` and integer indexing."""

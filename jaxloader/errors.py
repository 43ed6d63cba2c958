"""The library's exception types."""


class DataError(ValueError):
    """Raised when a file, a record or a token id is invalid.

    The message says where the problem is, what caused it, and how to fix it.

    >>> import jaxloader as jl
    >>> try:
    ...     jl.TokenDataset([1, 2, 300], context_len=2, vocab_size=256)[0]
    ... except jl.DataError as error:
    ...     print("300" in str(error))
    True
    """


class StateError(ValueError):
    """Raised by `set_state` when a saved iterator state is damaged, or comes from a run with other batches.

    The message says which setting differs, and how to resume.

    >>> import jaxloader as jl
    >>> data = jl.TokenDataset(list(range(100)), context_len=4)
    >>> batches = iter(jl.DataLoader(data, 2, shuffle=True, seed=0))
    >>> batches.seek(10)
    >>> try:
    ...     iter(jl.DataLoader(data, 2, shuffle=True, seed=1)).set_state(batches.get_state())
    ... except jl.StateError as error:
    ...     print("seed" in str(error))
    True
    """


class RetryStep(Exception):
    """Private. Carries an `error` that is not the fault of a step's rows, so that the iterator skips no step."""

    def __init__(self, error: Exception) -> None:
        self.error = error

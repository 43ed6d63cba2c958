"""The two errors that are ours."""


class DataError(ValueError):
    """A file, record or id is not what it must be. The message names the place, cause and way out."""


class StateError(ValueError):
    """A saved iterator state is damaged, or belongs to a run whose earlier steps would differ."""

"""Pickling for the messages to and from worker processes.

cloudpickle takes lambdas, and the classes of a script or a notebook. This module adds what it would lose or change:
an exception's message and traceback, a class's registration as a pytree, and the user's own copy of a class.
"""

import contextlib
import io
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle


def dumps(value: object, *, with_tracebacks: bool = True) -> bytes:
    """Returns a pickle that `pickle.loads` reads."""
    file = io.BytesIO()
    (_Pickler if with_tracebacks else _ClassPickler)(file).dump(value)
    return file.getvalue()


_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that are pickled by value, and that this process has defined or has already received."""


class _ClassPickler(cloudpickle.Pickler):
    """Pickles a script's or a notebook's classes so that they behave the same in both processes."""

    def reducer_override(self, value: object) -> Any:
        reduced = super().reducer_override(value)
        if not isinstance(value, type) or reduced is NotImplemented or len(reduced) < 6:
            return reduced  # It is no class, or one that the receiver imports.
        make_empty_class, arguments, state, _, _, set_state = reduced
        _complete_classes.add(value)
        return (
            make_empty_class,
            arguments,
            (set_state, state, _pytree_functions(value)),
            None,
            None,
            _complete,
        )


def _complete(cls: type, parts: tuple[Callable, object, tuple[Callable, Callable] | None]) -> None:
    """Gives an unpickled class its attributes, and registers it as a pytree if the sender had."""
    # A class comes back with each result. The worker's copies of its methods have their own copies of the globals,
    # so they must not replace the user's.
    if cls in _complete_classes:
        return
    set_state, state, pytree_functions = parts
    inherited_fields = list(getattr(cls, "__dataclass_fields__", ()))
    set_state(cls, state)
    if _pytree_functions(cls):  # Its base class registered it while it was empty, and that cannot be undone.
        if list(getattr(cls, "__dataclass_fields__", ())) != inherited_fields:
            raise TypeError(
                f"The pytree class {cls.__name__} would lose its fields in a worker process, because its base class "
                "registers it. Define it at the top level of a module that you import, or register it with a "
                "decorator, such as flax.struct.dataclass."
            )
    elif pytree_functions:
        import jax

        jax.tree_util.register_pytree_node(cls, *pytree_functions)
    _complete_classes.add(cls)


def _pytree_functions(cls: type) -> tuple[Callable, Callable] | None:
    """Returns the functions that flatten and unflatten a registered pytree. JAX has no public way to get them."""
    entry = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(cls)
    return entry and (entry.to_iter, entry.from_iter)


class WorkerTraceback(Exception):
    """The `__cause__` of an exception from a worker. Its message is the traceback there."""


class _Pickler(_ClassPickler):
    """Pickles any exception, with the text of its traceback."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, BaseException):
            return super().reducer_override(value)
        trace = "".join(traceback.format_exception(value)) if value.__traceback__ else None
        return _unpickle_error, (_pickle_error(value), trace)


def _pickle_error(error: BaseException) -> bytes:
    """Pickle calls an exception's class with its `args`, which fails or changes the message for many classes."""
    kind, notes = type(error), {"__notes__": error.__notes__} if hasattr(error, "__notes__") else {}
    for candidate in (
        error,
        _ErrorParts(kind, error.args, vars(error)),
        _ErrorParts(kind, (str(error),), notes),
    ):
        with contextlib.suppress(Exception):
            if str(pickle.loads(data := dumps(candidate, with_tracebacks=False))) == str(error):
                return data
    return pickle.dumps(_ErrorParts(RuntimeError, (f"{kind.__name__}: {error}",), notes))


class _ErrorParts:
    """Unpickles as an exception whose `__init__` is not called."""

    def __init__(self, kind: type[BaseException], args: tuple, attributes: dict[str, Any]) -> None:
        self._parts = kind, args, attributes

    def __reduce__(self) -> tuple[object, ...]:
        return _make_error, self._parts


def _make_error(kind: type[BaseException], args: tuple, attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _unpickle_error(data: bytes, trace: str | None) -> BaseException:
    error = pickle.loads(data)
    if trace:
        error.__cause__ = WorkerTraceback(f"\n{trace}")
    return error

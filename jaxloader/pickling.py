"""Pickling for the messages to and from worker processes.

cloudpickle takes lambdas, and the classes of a script or a notebook. This module adds what it would lose or change:
an exception's message and traceback, a class's registration as a pytree, and the user's own copy of a class.
"""

import contextlib
import dataclasses
import io
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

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
        is_pytree = _is_pytree(value)
        parts = set_state, state, is_pytree, _data_fields(value) if is_pytree else None
        return make_empty_class, arguments, parts, None, None, _complete


def _complete(cls: type, parts: tuple[Callable, object, bool, list[str] | None]) -> None:
    """Gives an unpickled class its attributes, and registers it as a pytree if the sender had."""
    # A class comes back with each result. The worker's copies of its methods have their own copies of the globals,
    # so they must not replace the user's.
    if cls in _complete_classes:
        return
    set_state, state, is_pytree, data_fields = parts
    inherited_fields = _init_fields(cls)
    set_state(cls, state)
    if _is_pytree(cls):  # Its base class registered it while it was empty, and that cannot be undone.
        if _init_fields(cls) != inherited_fields:
            _refuse(cls, "would lose its fields in a worker process, because its base class registers it")
    elif is_pytree:
        _register(cls, data_fields)
    _complete_classes.add(cls)


def _is_pytree(cls: type) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and jax.tree_util.is_tree_node(cls)


def _init_fields(cls: type) -> list[str]:
    return (
        [field.name for field in dataclasses.fields(cls) if field.init]
        if dataclasses.is_dataclass(cls)
        else []
    )


def _data_fields(cls: type) -> list[str] | None:
    """Returns the fields of a pytree dataclass that are not static, or None for any other kind of pytree.

    JAX does not give out a class's flatten function. So this flattens an instance whose fields hold their own names.
    """
    import jax

    with contextlib.suppress(Exception):  # The user's own flatten function may need real values.
        probe: Any = object.__new__(cls)
        for name in (names := _init_fields(cls)):
            object.__setattr__(probe, name, name)
        if names and set(leaves := jax.tree.leaves(probe)) <= set(names):
            return leaves
    return None


def _register(cls: type, data_fields: list[str] | None) -> None:
    import jax

    def refuse(*_: object) -> NoReturn:
        _refuse(cls, "cannot be flattened in a worker process, because it has a flatten function of its own")

    if data_fields is None:  # The class may never be part of a sample, so the error waits until it is.
        jax.tree_util.register_pytree_node(cls, refuse, refuse)
    else:
        static_fields = [name for name in _init_fields(cls) if name not in data_fields]
        jax.tree_util.register_dataclass(cls, data_fields, static_fields)


def _refuse(cls: type, problem: str) -> NoReturn:
    raise TypeError(
        f"The pytree class {cls.__name__} {problem}. Define it at the top level of a module that you import, or "
        "make it a dataclass with jax.tree_util.register_dataclass or flax.struct.dataclass."
    )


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

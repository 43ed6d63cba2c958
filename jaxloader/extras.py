"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports `module`, or raises an error that names the extra to install. `purpose` begins the message."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs the package {module!r}, which comes with jaxloader[{extra}]. "
            f'In a checkout of jaxloader, run: pip install ".[{extra}]"',
            name=module,
        ) from error

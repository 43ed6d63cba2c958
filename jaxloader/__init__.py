"""A data loader for language models in JAX: a batch is a pure function of (data, seed, step).

The public names are listed in `__init__.pyi`. Each is imported on first use, so that a command pays only
for what it needs. Every submodule but `causal_lm` is private.
"""

import lazy_loader as _lazy

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)

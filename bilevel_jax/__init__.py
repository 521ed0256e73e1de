"""Train language-model agents with reinforcement learning, in JAX.

The names in `__init__.pyi` are imported on first use, so the command line starts without JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Text environments, in pure JAX and on the host. This package knows no model or tokenizer.

The names in `__init__.pyi` are imported on first use, so `envs_jax.common` imports no JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

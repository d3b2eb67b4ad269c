"""minillm's public API is listed in __init__.pyi. Every other name is private, and may change."""

import lazy_loader

# Each name is imported on first use, so that `minillm --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

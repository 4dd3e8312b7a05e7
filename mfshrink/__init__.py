"""Matrix-free linear shrinkage and smoothing.

The model size N and the level of expression follow Keith Knight, "Shrinkage estimation, model
averaging, and degrees of freedom".
"""

import lazy_loader

__version__ = "0.2.0"

# The names are listed in __init__.pyi, which type checkers read too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

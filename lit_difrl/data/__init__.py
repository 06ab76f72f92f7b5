"""Files, Hub data sets and benchmarks as rows, and the order in which training sees them."""

import lazy_loader

# The stub beside this file lists the names. Each is imported on demand,
# so that reading a file imports neither torch nor lightning.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""The built-in callbacks, and `StepCallback`, the base of your own."""

import lazy_loader

# The stub beside this file lists the names. Each is imported on demand,
# so that one callback does not import what all the others need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

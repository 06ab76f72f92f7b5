"""Post-training for block-diffusion language models. docs/python.md lists the public names."""

import lazy_loader

# The stub beside this file lists the names. Each is imported on demand,
# so that `--help`, `score` and grader workers start without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

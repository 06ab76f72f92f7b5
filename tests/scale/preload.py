"""What the ranks' fork server imports, once."""

import gc
import os

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

import deepspeed  # noqa: F401
import torch._dynamo  # noqa: F401

import lit_difrl.training.backend  # noqa: F401

gc.freeze()

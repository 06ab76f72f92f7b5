"""What the fork server of `tests.runs.Job` imports, once."""

import gc
import os

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

import torch._dynamo  # noqa: F401
import transformers.models.qwen3.modeling_qwen3  # noqa: F401

import lit_difrl.cli.fit  # noqa: F401
import tests.runs  # noqa: F401

gc.freeze()

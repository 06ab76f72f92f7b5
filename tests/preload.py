"""What the fork server of `tests.runs.Job` and `tests.scale.cluster` imports, once."""

import gc
import os
import tempfile
from contextlib import suppress

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (the engine's slowest import)
import peft  # noqa: F401
import pytest  # noqa: F401
import transformers.models.qwen3.modeling_qwen3  # noqa: F401

import lit_difrl.cli.fit  # noqa: F401
import tests.runs  # noqa: F401
from lit_difrl.policy import PolicyConfig, load_policy
from lit_difrl.sampling.kernels import cpu
from tests.tiny import FAMILIES, tiny_model

with tempfile.TemporaryDirectory() as folder:  # a process's first load takes much longer
    load_policy(PolicyConfig(str(tiny_model(folder))))
with suppress(RuntimeError):  # with no C compiler, each job warns for itself
    cpu.library(FAMILIES["qwen3"]["head_dim"])

gc.freeze()

"""Block-diffusion sampling, in plain PyTorch."""

from lit_difrl.sampling.config import Decoding, EngineConfig
from lit_difrl.sampling.engine import Engine
from lit_difrl.sampling.sequence import Request

__all__ = ["Decoding", "Engine", "EngineConfig", "Request"]

"""Post-training for block-diffusion language models. docs/python.md lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_difrl.data.datamodule import DataModule
    from lit_difrl.data.source import Source, Stage
    from lit_difrl.errors import UserError
    from lit_difrl.module import DiffusionRL
    from lit_difrl.policy import Drafter, Lora, PolicyConfig, save_policy
    from lit_difrl.sampling import Decoding, EngineConfig
    from lit_difrl.sampling.generation import load
    from lit_difrl.training.update import UpdateConfig

__all__ = [
    "DataModule",
    "Decoding",
    "DiffusionRL",
    "Drafter",
    "EngineConfig",
    "Lora",
    "PolicyConfig",
    "Source",
    "Stage",
    "UpdateConfig",
    "UserError",
    "load",
    "save_policy",
]

_MODULES = {
    "DataModule": ".data.datamodule",
    "Decoding": ".sampling",
    "DiffusionRL": ".module",
    "Drafter": ".policy",
    "EngineConfig": ".sampling",
    "Lora": ".policy",
    "PolicyConfig": ".policy",
    "Source": ".data.source",
    "Stage": ".data.source",
    "UpdateConfig": ".training.update",
    "UserError": ".errors",
    "load": ".sampling.generation",
    "save_policy": ".policy",
}


def __getattr__(name: str) -> Any:
    # On demand, so that `--help`, `score` and grader workers start without torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

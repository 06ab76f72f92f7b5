"""The built-in callbacks, and `StepCallback`, the base of your own."""

from importlib import import_module
from typing import Any

_MODULES = {
    "Checkpoints": ".checkpoints",
    "Comparison": ".comparison",
    "Cost": ".cost",
    "Evaluation": ".evaluation",
    "Progress": ".progress",
    "Report": ".report",
    "Samples": ".samples",
    "Schedules": ".schedules",
    "StepCallback": ".base",
    "Stopping": ".stopping",
    "TensorBoard": ".trackers",
    "Wandb": ".trackers",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # On demand, so that one callback does not import what all the others need.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)

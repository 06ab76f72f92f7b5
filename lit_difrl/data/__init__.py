"""Files, Hub data sets and benchmarks as rows, and the order in which training sees them."""

from typing import TYPE_CHECKING, Any

from lit_difrl.data.source import Demonstration, RowFormat, Source, Stage

if TYPE_CHECKING:
    from lit_difrl.data.datamodule import DataModule, EvalSet

__all__ = ["DataModule", "Demonstration", "EvalSet", "RowFormat", "Source", "Stage"]


def __getattr__(name: str) -> Any:
    # On demand, so that reading a file imports neither torch nor lightning.
    if name in ("DataModule", "EvalSet"):
        from lit_difrl.data import datamodule

        return getattr(datamodule, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The public import path of `ZeRO`."""

from lit_difrl.trainer.strategy import ZeRO

__all__ = ["ZeRO"]

"""Checks that a long run of a tiny model holds no more memory late than early.

    python -m tests.scale.flat_memory --ranks 1
    python -m tests.scale.flat_memory --config deepspeed_zero3

Other options go to `fit`. The run evaluates, saves and writes its report six times.
"""

import argparse
import gc
import tempfile
from statistics import median

import psutil
import torch
from lightning.pytorch import Callback

from tests.scale.commands import RanksRun

LIMITS = {"resident_mb": 5.0, "tensors": 10}


class Memory(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % 5:
            return
        gc.collect()
        tensors = sum(issubclass(type(found), torch.Tensor) for found in gc.get_objects())
        own = {"resident_mb": psutil.Process().memory_info().rss / 2**20, "tensors": tensors}
        for rank, figures in enumerate(module.ranks.gather(own)):
            module.record({f"memory/{rank}/{name}": value for name, value in figures.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--ranks", type=int, default=2)
    args, options = parser.parse_known_args()
    if (sixth := args.steps // 6) < 5:
        parser.error("--steps must be at least 30")
    settings = {
        "trainer.max_steps": args.steps,
        "trainer.val_check_interval": sixth,
        "trainer.callbacks": [{"class_path": "tests.scale.flat_memory.Memory"}],
        "model.update.sequences": None,
        "report.enabled": True,
    }
    with tempfile.TemporaryDirectory() as root:
        run = RanksRun(root, settings)
        run.fit_on_ranks(*options, size=args.ranks, patience=20 * args.steps)
        growing = []
        for rank in range(args.ranks):
            for name, limit in LIMITS.items():
                values = run.column(f"memory/{rank}/{name}")
                sixths = [
                    median(value for step, value in values.items() if (step - 1) // sixth == n)
                    for n in range(6)
                ]
                print(f"rank {rank} {name}, by {sixth} steps:", *(f"{v:.1f}" for v in sixths))
                # The first sixth comes before any checkpoint.
                if (growth := sixths[-1] - sixths[1]) > limit:
                    growing.append(f"rank {rank}: {name} grew by {growth:.1f}")
    if growing:
        raise SystemExit("\n".join(growing))
    print("Memory is flat.")


if __name__ == "__main__":
    main()

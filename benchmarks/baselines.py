"""Trains the quick start's student with each RL objective on several seeds, and reports on them.

python -m benchmarks.baselines
python -m benchmarks.baselines --methods gspo spg --seeds 0 --student runs/quickstart-1/best

Every run is 12 steps of quickstart_rl under a method's overlay, from one student. Without
--student, the quick start runs first. The same command goes on where it stopped. Any other
arguments go to each RL run's `lit-difrl fit`; since finished runs are kept, give other settings
another --folder.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from benchmarks.quickstart import fit
from lit_difrl.cli import report
from lit_difrl.report.sweep import TextTable
from lit_difrl.runs.files import final_step, read_metrics

METHODS = ["policy_gradient", "gspo", "espo", "spg", "diffu_grpo"]
# At the recipe's own learning rate, ESPO and SPG can collapse.
SCHEDULE = ["--trainer.max_steps=12", "--trainer.val_check_interval=4", "--model.optimizer.lr=1e-5"]
SAME_UPDATES = [
    "--model.update.passes=1",
    "--model.update.sequences=12",
    "--model.update.max_grad_norm=1",
]
HEADER = ["Method", "Before", "After, by seed", "Improved", "Clipped", "KL"]


def finish(run: Path, arguments: list[str]) -> None:
    if final_step(run) is None:
        fit([*arguments, f"--trainer.default_root_dir={run}", "--ckpt_path=last"])


def summary(runs: list[Path]) -> list[str]:
    """One method's cells. Accuracy is the last step's: a best step would be chosen on this set."""
    metrics = [read_metrics(run) for run in runs]
    before, after = ([m["eval/accuracy"][end][1] for m in metrics] for end in (0, -1))

    def mean(name: str) -> float:
        values = [value for m in metrics for _, value in m.get(name, [])]
        return statistics.fmean(values or [float("nan")])

    return [
        f"{statistics.fmean(before):.1%}",
        ", ".join(f"{value:.1%}" for value in after),
        f"{sum(a > b for a, b in zip(after, before, strict=True))} of {len(runs)}",
        f"{mean('train/clip_fraction'):.1%}",
        f"{mean('train/kl'):.2g}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--student", type=Path, help="a model folder, such as a quick start's best")
    parser.add_argument("--folder", type=Path, default=Path("runs/baselines"))
    parser.add_argument(
        "--own_updates",
        action="store_true",
        help="keep each overlay's passes, update size and gradient clip, in place of the recipe's",
    )
    options, further = parser.parse_known_args()
    folder, methods, seeds = options.folder, options.methods, options.seeds
    if options.student is None:
        finish(folder / "student", ["--config=quickstart"])
    student = options.student or folder / "student/best"

    for seed in seeds:  # so that a comparison that is cut short has every method
        for method in methods:
            recipes = ["quickstart_rl"] + [method] * (method != "policy_gradient")
            arguments = [f"--config={recipe}" for recipe in recipes]
            arguments += [f"--model.policy.name={student}", f"--seed_everything={seed}"]
            arguments += SCHEDULE if options.own_updates else SCHEDULE + SAME_UPDATES
            finish(folder / f"{method}-{seed}", arguments + further)

    runs = {method: [folder / f"{method}-{seed}" for seed in seeds] for method in methods}
    rows = [[method, *summary(own)] for method, own in runs.items()]
    print(
        TextTable("Accuracy, and the means over all steps", [HEADER, *rows]).markdown(), flush=True
    )
    files = {"out": "report.html", "csv": "table.csv", "svg": "accuracy.svg"}
    outputs = [f"--{option}={folder / name}" for option, name in files.items()]
    report.main([*(str(run) for own in runs.values() for run in own), *outputs])


if __name__ == "__main__":
    main()

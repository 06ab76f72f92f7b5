"""Runs a quick start on several seeds, as a user would, and sums each run up.

python -m benchmarks.quickstart --seeds 0 1 2
python -m benchmarks.quickstart --recipe quickstart_rl --seeds 0 1 2

quickstart_rl starts from the quick start of the same seed in the same --folder, and
quickstart_parallel from quickstart_rl. Any other arguments go to `lit-difrl fit`.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from lit_difrl.runs.files import read_metrics

STARTS_FROM = {"quickstart_rl": "quickstart", "quickstart_parallel": "quickstart_rl"}


def fit(arguments: list[str]) -> tuple[float, float]:
    """The command's seconds, and the peak gigabytes of its largest process."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "lit_difrl", "fit", *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, usage.ru_maxrss * unit / 1e9


def overhead(metrics: dict[str, dict[float, float]]) -> float:
    """The median share of a step that is not sampling, grading or the update."""
    hours, shares = metrics["cost/device_hours"], []
    for step in list(metrics["time/update"])[1:]:
        inside = sum(metrics[f"time/{phase}"][step] for phase in ("rollout", "grade", "update"))
        shares.append(1 - inside / (3600 * (hours[step] - hours[step - 1])))
    return statistics.median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--recipe", choices=["quickstart", *STARTS_FROM], default="quickstart")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--folder", type=Path, default=Path("runs/seeds"))
    options, further = parser.parse_known_args()
    for seed in options.seeds:
        run = options.folder / f"{options.recipe}-{seed}"
        arguments = [f"--config={options.recipe}", f"--seed_everything={seed}"]
        if earlier := STARTS_FROM.get(options.recipe):
            arguments += [f"--model.policy.name={options.folder}/{earlier}-{seed}/best"]
        seconds, peak = fit([*arguments, f"--trainer.default_root_dir={run}", *further])
        metrics = {name: dict(points) for name, points in read_metrics(run).items()}
        print(
            f"seed {seed}: {seconds:.0f} s, {peak:.2f} GB, overhead {overhead(metrics):.2%}, "
            f"largest logprob_gap {max(metrics['train/logprob_gap'].values()):.1e}"
        )
        for name, values in metrics.items():
            if name.count("/") == 3 and name.endswith(("/accuracy", "/tokens_per_round")):
                curve = ", ".join(f"{value:.3f} at step {step}" for step, value in values.items())
                print(f"  {name}: {curve}", flush=True)


if __name__ == "__main__":
    main()

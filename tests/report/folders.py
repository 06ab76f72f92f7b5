"""Run folders with chosen contents. Their sample lines come from the code that a run uses."""

import csv
import json
from dataclasses import replace
from functools import cache

from lit_difrl.evaluation import SetScore
from lit_difrl.evaluation.result import score_records
from lit_difrl.runs.files import write_whole
from lit_difrl.runs.samples import json_line, samples_path
from lit_difrl.types import Grade, Row, Sample, Trajectory
from tests.tiny import tiny_tokenizer

tokenizer = cache(tiny_tokenizer)


def write_metrics(folder, metrics):
    """`metrics` holds each name's values by step."""
    folder.mkdir(parents=True, exist_ok=True)
    steps = sorted({step for values in metrics.values() for step in values})
    with (folder / "metrics.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["step", *metrics], *([s, *(v.get(s, "") for v in metrics.values())] for s in steps)]
        )
    return folder


def sample(response, rounds=None, prompt="Who?", correct=True, answer="Lee", prompt_tokens=8):
    ids = tokenizer().encode(response)
    rounds = rounds or list(range(len(ids)))
    trajectory = Trajectory([0] * prompt_tokens, ids, rounds, [], len(ids), "stop_token", response)
    row = Row(prompt, [{"role": "user", "content": prompt}], answer=answer)
    return Sample(row, 0, 0, trajectory, Grade(float(correct), correct, answer))


def drafted(*parts):
    """An ungraded response, with a forward for each part."""
    made = sample("".join(parts), [n for n, part in enumerate(parts) for _ in part], answer=None)
    return replace(made, trajectory=replace(made.trajectory, forwards=len(parts)), grade=Grade())


def write_samples(folder, step, by_decoding, set_name="lookup", block_size=4):
    scores = [
        SetScore(set_name, decoding, {"block_size": block_size}, "policy", {}, samples)
        for decoding, samples in by_decoding.items()
    ]
    lines = map(json_line, score_records(scores, tokenizer()))
    write_whole(samples_path(folder, "eval", step), lines)


def finished_run(folder, accuracies=(0.0, 0.9, 0.8), gpus=8):
    """Four steps, evaluated at 0, 2 and 4 under two decodings."""
    steps, greedy = range(1, 5), dict(zip((0, 2, 4), accuracies, strict=True))
    metrics = {
        "train/loss": {step: 8 / step for step in steps},
        "train/lr": {step: 1e-5 * step for step in steps},
        "train/logprob_gap": dict.fromkeys(steps, 0.0),
        "rollout/reward": {step: step / 5 for step in steps},
        "schedule/rollout.temperature": {step: 1 / step for step in steps},
        "schedule/length": {step: 4 * step for step in steps},
        "rollout/max_new_tokens": {step: 4 * step for step in steps},
        "rollout/tokens": dict.fromkeys(steps, 90),
        "time/rollout": dict.fromkeys(steps, 6.0),
        "time/grade": dict.fromkeys(steps, 1.0),
        "time/update": dict.fromkeys(steps, 3.0),
        "cost/gpu_hours": {step: gpus * step / 4 for step in steps},
        "cost/device_hours": {step: max(1, gpus) * step / 4 for step in steps},
        "eval/accuracy": greedy,
        "eval/lookup/greedy/accuracy": greedy,
        "eval/lookup/greedy/tokens_per_round": dict.fromkeys(greedy, 1.0),
        "eval/lookup/fast/accuracy": {step: value / 2 for step, value in greedy.items()},
        "eval/lookup/fast/tokens_per_round": dict.fromkeys(greedy, 2.5),
    }
    write_metrics(folder, metrics)
    write_samples(folder, 0, {"greedy": [sample("the the", correct=False)]})
    last = {
        # Two tokens finish the prompt's last block.
        "greedy": [sample("abcdef", [1, 0, 2, 4, 2, 3], prompt_tokens=6)],
        "fast": [sample("wxyz", [0, 0, 0, 0])],
    }
    write_samples(folder, 4, last)
    return folder


def drafter_run(folder):
    """Four steps on rows with no answers, evaluated at 0, 2 and 4."""
    steps, speed = range(1, 5), {0: 1.0, 2: 1.8, 4: 1.7}
    metrics = {
        "train/loss": {step: 8 / step for step in steps},
        **{f"train/acceptance/{n}": {s: s / 10 / n for s in steps} for n in (1, 2, 10)},
        "rollout/tokens_per_round": dict.fromkeys(steps, 1.5),
        "rollout/tokens_per_forward": dict.fromkeys(steps, 1.5),
        "eval/tokens_per_forward": speed,
        "eval/chat/greedy/tokens_per_round": speed,
        "eval/chat/greedy/tokens_per_forward": speed,
    }
    write_samples(folder, 4, {"greedy": [drafted("a", "bc", "de", "fghij")]}, "chat", block_size=1)
    return write_metrics(folder, metrics)


def validation(folder, model, accuracy=0.5, speed=2.0):
    figures = {"accuracy": accuracy, "tokens_per_round": 3.0, "tokens_per_forward": speed}
    metrics = {f"eval/lookup/greedy/{name}": value for name, value in figures.items()}
    metrics |= {"eval/accuracy": accuracy, "eval/tokens_per_forward": speed}
    write_samples(folder, 0, {"greedy": [sample("scored")]})
    samples_path(folder, "eval", 0).rename(folder / "samples.jsonl")
    saved = {"version": 1, "model": model, "metrics": metrics}
    (folder / "results.json").write_text(json.dumps(saved))
    return folder

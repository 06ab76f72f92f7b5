"""What `validate` and `test` leave behind: a table, the same as JSON, and every row."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from lit_difrl.display.commands import short_path
from lit_difrl.display.tables import print_table
from lit_difrl.display.text import printable
from lit_difrl.evaluation.result import EvaluationResult, SetScore, saved_scores, score_records
from lit_difrl.evaluation.summary import HELD_OUT
from lit_difrl.runs.files import RESULTS_JSON, VALIDATION_SAMPLES
from lit_difrl.runs.journal import Journal

log = logging.getLogger(__name__)

_ALWAYS = {
    "tokens_per_round": ("tokens/round", ".2f"),
    "tokens_per_forward": ("tokens/forward", ".2f"),
    "length": ("length", ".1f"),
    "truncated": ("cut off", ".0%"),
    "samples": ("samples", "d"),
    "seconds": ("seconds", ".2f"),
    "tokens_per_second": ("tokens/s", ".1f"),
}
_IF_ANY = {"ungraded": "ungraded", "grader_failures": "failures", "overlong": "overlong"}


def report_validation(
    result: EvaluationResult, journal: Journal, tokenizer: Any, source: str
) -> None:
    """`source` names the model that was scored."""
    scores = [score for score in result.scores if score.model == "policy"]
    _print_scores(source, scores)
    metrics = {name.partition("/")[2]: value for name, value in result.metrics.items()}
    _print_held_out(metrics)
    if metrics.get("margin") == 0:
        log.warning(
            "Every margin is 0, because the reference is the model itself. Name the model that "
            "training started from with --model.objective.init_args.reference, or give the "
            "trained one with --ckpt_path."
        )

    samples = {
        model: score_records(own, tokenizer)
        for model in VALIDATION_SAMPLES
        if (own := [score for score in result.scores if score.model == model])
    }
    journal.finish(samples, model=source, scores=saved_scores(result), metrics=result.metrics)
    print(printable(f"Scores: {short_path(journal.folder / RESULTS_JSON.name)}"))
    if scores:
        print(printable(f"Rows:   {short_path(journal.folder / VALIDATION_SAMPLES['policy'])}"))


def _print_scores(source: str, scores: Sequence[SetScore]) -> None:
    if not scores:
        return
    sizes = sorted({score.settings["samples_per_prompt"] for score in scores} - {1})
    columns = {f"pass@{k}": (f"pass@{k}", ".3f") for k in sizes} | _ALWAYS
    for name, heading in _IF_ANY.items():
        if any(score.summary[name] for score in scores):
            columns[name] = heading, "d"
    rows = []
    for score in scores:
        own = score.summary
        figures = [format(own[k], form) if k in own else "-" for k, (_, form) in columns.items()]
        rows.append([score.set, score.decoding, _accuracy(own), *figures])
        for name in sorted(own):
            if name.startswith("accuracy/"):
                domain = name.removeprefix("accuracy/")
                rows.append([f"  {domain}", "", _accuracy(own, f"/{domain}")])
    headings = ["set", "decoding", "accuracy", *(heading for heading, _ in columns.values())]
    print_table(source, headings, rows, labels=2)


def _accuracy(summary: dict[str, float], suffix: str = "") -> str:
    accuracy, error = summary.get(f"accuracy{suffix}"), summary.get(f"standard_error{suffix}")
    if accuracy is None:
        return "-"
    return f"{accuracy:.3f}" if error is None else f"{accuracy:.3f} ± {error:.3f}"


def _print_held_out(metrics: dict[str, float]) -> None:
    """The names lack their `eval/` or `test/`."""
    if figures := [figure for figure in HELD_OUT if figure in metrics]:
        rows = []
        for name in dict.fromkeys(key.partition("/")[0] for key in metrics if "/" in key):
            values = [metrics.get(f"{name}/{figure}") for figure in figures]
            rows.append([name, *("-" if value is None else f"{value:.4g}" for value in values)])
        print_table("On the sets' reference responses", ["set", *figures], rows)

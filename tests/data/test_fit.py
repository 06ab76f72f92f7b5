"""The configs of docs/data.md, through `lit-difrl fit`."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.data.helpers import load, write
from tests.runs import Run, lit_difrl

MANUAL = (Path(__file__).parents[2] / "docs/data.md").read_text()
THREE_SETS, DOMAINS = (
    yaml.safe_load(block)["data"] for block in re.findall("```yaml\n(data:.*?)```", MANUAL, re.S)
)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_one_config_evaluates_maths_choice_and_code_and_score_regrades_them(tmp_path):
    length = {"trainer.max_steps": -1, "trainer.max_epochs": 1, "trainer.val_check_interval": 0.5}
    run = Run(tmp_path, {"data": THREE_SETS | {"grader_workers": 1}} | length)
    run.fit()
    assert list(run.column("train/loss")) == [1, 2]
    for name, count in {"math": 8, "quiz": 4, "code": 2}.items():
        assert run.column(f"eval/{name}/greedy/samples") == dict.fromkeys([0, 1, 2], count)
        assert run.column(f"eval/{name}/greedy/ungraded") == dict.fromkeys([0, 1, 2], 0)
    assert run.column("eval/math/greedy/pass@2")

    # A random model is always wrong, so put right answers in its place.
    samples = lines(max(run.folder.glob("samples/eval*.jsonl")))
    solutions = {row.id: row.columns["canonical_solution"] for row in load("samples/humaneval")}
    for sample in samples:
        sample["response"] = solutions.get(sample["id"]) or f"\\boxed{{{sample['answer']}}}"
    code, output = lit_difrl("score", write(samples), "--workers", 1)
    correct = {name: figures["correct"] for name, figures in json.loads(output)["sets"].items()}
    assert (code, correct) == (0, {"math/greedy": 8, "quiz/greedy": 4, "code/greedy": 2})


@pytest.mark.filterwarnings("error:Total length")
def test_a_mixed_file_trains_with_its_code_ungraded_and_no_evaluation_set(tmp_path):
    data = DOMAINS | {"prompts_per_step": 8, "grader_workers": 1}
    run = Run(tmp_path, {"data": data, "trainer.max_steps": 1, "samples.rollouts": 8})
    run.fit()
    (samples,) = map(lines, run.folder.glob("samples/*.jsonl"))
    graded = Counter(sample["domain"] for sample in samples if sample["correct"] is not None)
    assert (len(samples), graded) == (8, {"math": 2, "science": 1})

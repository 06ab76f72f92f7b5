import json
import re
from pathlib import Path

import pytest
from jsonargparse import ArgumentParser

from lit_difrl.data import Source
from lit_difrl.data.loading import load_rows
from lit_difrl.rewards import Response

ROOT = Path(__file__).parents[2]


def test_the_manuals_own_reward_runs_from_its_yaml(pool, tmp_path, monkeypatch):
    manual = (ROOT / "docs/graders.md").read_text()
    example = (ROOT / "examples/own_reward.py").read_text()
    assert example in manual
    (config,) = [
        each for each in re.findall("```yaml\n(.*?)```", manual, re.S) if "Concise" in each
    ]
    monkeypatch.chdir(tmp_path)
    records = [{"question": "Q", "answer": 4}, {"question": "R", "answer": 4, "word_budget": 100}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--data.train", type=list[Source])
    (source,) = parser.instantiate(parser.parse_string(config)).data.train
    usual, generous = load_rows(source)

    long = Response("so " * 29 + r"\boxed{4}")
    grades = pool.grade([usual, usual, generous], [Response("5"), long, long])
    assert [grade.reward for grade in grades] == pytest.approx([0.2, 1.1, 1.2])
    assert [grade.correct for grade in grades] == [False, True, True]

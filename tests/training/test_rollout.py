import json

import pytest

from lit_difrl.callbacks import StepCallback
from lit_difrl.health import response_shape
from lit_difrl.objectives import Example, Objective
from lit_difrl.types import Trajectory
from tests.runs import Run

SEEN = []


class Keep(StepCallback):
    def on_grading_end(self, trainer, module, samples):
        SEEN[:] = samples


class Imitate(Objective):
    offline = True

    def prepare(self, samples, step):
        return [Example(sample, step.blocks(sample).states("random")) for sample in samples]

    def loss(self, tokens, step):
        return -tokens.logprob()


def one_step(tmp_path, objective, **settings):
    run = Run(
        tmp_path,
        {
            "model.objective": objective,
            "data.eval": {},
            "data.prompts_per_step": 2,
            "trainer.max_steps": 1,
            "trainer.callbacks": [{"class_path": f"{__name__}.Keep"}],
            **settings,
        },
    )
    rows = [
        {"question": q, "answer": "42", "response": "The answer is 42"} for q in ("?", "?" * 99)
    ]
    run.train.write_text("\n".join(map(json.dumps, rows)))
    run.fit()
    return run


def named(name, **settings):
    return {"class_path": f"lit_difrl.objectives.{name}", "init_args": settings}


@pytest.mark.parametrize(
    ("objective", "text"),
    [
        (named("Distill", off_policy_share=1.0), "The answ"),
        (
            named("WeightedSum", objectives={"a": named("Distill"), "b": named("SFT")}),
            "The answer is 42",
        ),
        ({"class_path": f"{__name__}.Imitate"}, "The answer is 42"),
    ],
)
def test_the_length_limit_cuts_only_a_reference_that_stands_in_for_a_rollout(
    tmp_path, objective, text
):
    one_step(tmp_path, objective)
    assert [s.trajectory.text for s in SEEN if s.origin == "response"] == [text] * 2


def test_an_overlong_prompt_is_dropped_and_counted(tmp_path):
    run = one_step(tmp_path, named("Distill"), **{"data.max_prompt_tokens": 50})
    assert run.column("rollout/overlong") == {1: 1}
    assert sorted((s.dropped, len(s.trajectory.prompt_ids) > 99) for s in SEEN) == [
        (False, False),
        (True, True),
    ]
    assert run.column("train/grad_norm")[1] > 0


def test_the_signs_of_a_collapse():
    looping = Trajectory([0], [1, 2] * 6, list(range(12)), [], 12, "length", "abab")
    varied = Trajectory([0], list(range(8)), [0] * 4 + [1] * 4, [], 8, "stop_token", "words")
    blank = Trajectory([0], [5, 9, 9, 9], [0, 1, 2, 3], [], 1, "stop_token", " ")
    assert response_shape([looping, varied, blank]) == pytest.approx(
        {"tokens": 21, "length": 7, "tokens_per_round": 21 / 15}
        | dict.fromkeys(["truncated", "empty", "repetitive"], 1 / 3)
    )

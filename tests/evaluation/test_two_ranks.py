"""Evaluation, cost and the hooks on two CPU ranks, against one process."""

import pytest

from lit_difrl.callbacks import Cost, Evaluation, StepCallback
from lit_difrl.errors import Interrupted
from lit_difrl.sampling import EngineConfig
from tests.evaluation.helpers import SAMPLED, Interrupt, Lab, read_lines, write_lines
from tests.scale.cluster import on_ranks

TWO = {"devices": 2, "strategy": "ddp"}


class LastRankStops(StepCallback):
    def on_rollout_end(self, trainer, module, samples):
        if trainer.global_rank == trainer.world_size - 1 and trainer.global_step == 1:
            trainer.should_stop = True


def fit(model, folder, data, limits):
    callbacks = Cost(), Evaluation(), LastRankStops()
    run = Lab(model, folder).fit(*callbacks, data=data, max_steps=9, **limits)
    return run.trainer.global_step, run.module.metrics


def validate(model, folder, data, limits, *callbacks):
    settings = {"evaluation": {"sampled": SAMPLED}, "engine": EngineConfig(max_active=1)}
    run = Lab(model, folder).validate(Evaluation(), *callbacks, model=settings, data=data, **limits)
    return run.module.work["sampled"], run.module.metrics["eval/a/sampled/seconds"]


def test_no_row_counts_twice_costs_add_up_and_one_rank_stops_both(lab):
    # The first rank gets only maths, and the second only science.
    answers = [("right", "math"), ("wrong", "math"), *[("wrong", "science")] * 3]
    rows = lab.source([{"answer": a, "domain": domain} for a, domain in answers], "as_told")
    arguments = lab.model, lab.folder, {"eval": {"a": rows}}
    _, alone = fit(*arguments, {})
    for step, metrics in on_ranks(fit, *arguments, TWO):
        accuracies = [metrics[f"eval/a/greedy/accuracy{of}"] for of in ("", "/math", "/science")]
        assert (step, accuracies) == (2, [0.2, 0.5, 0])
        for name in ("cost/sampled_tokens", "cost/eval_sampled_tokens", "eval/a/greedy/samples"):
            assert metrics[name] == alone[name]


def test_two_ranks_finish_the_validate_that_one_process_began(lab):
    data = {"eval": {"a": lab.source(7, "even_bytes")}}
    whole, _ = validate(lab.model, lab.folder / "whole", data, {})
    with pytest.raises(Interrupted):
        validate(lab.model, lab.folder, data, {}, Interrupt())
    (file,) = lab.folder.glob("run/validate/*/*")
    kept = sum(line["tokens"] for line in read_lines(file))
    write_lines(file, [line | {"clock": 1e6} for line in read_lines(file)])

    tokens, seconds = zip(*on_ranks(validate, lab.model, lab.folder, data, TWO), strict=True)
    assert sum(tokens) == whole - kept
    assert 1e6 < seconds[0] == seconds[1] < 2e6  # The earlier attempt counts once.
    expected = next(lab.folder.glob("whole/run/validate/*/samples.jsonl"))
    assert read_lines(file.with_name("samples.jsonl")) == read_lines(expected)
    assert not list(file.parent.glob("unfinished-*"))

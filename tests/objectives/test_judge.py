import pytest
import torch

from lit_difrl.errors import UserError
from lit_difrl.objectives import PolicyGradient, ProcessReward
from lit_difrl.objectives.judge import Case, ModelJudge
from tests.training.helpers import Bench, graded, row

CPU = torch.device("cpu")


def judge(folder, batch_size, max_new_tokens=6):
    made = ModelJudge(str(folder), max_new_tokens, 1.0, batch_size, {}, offload=True)
    made.load(torch.float32)
    return made


def test_a_verdict_depends_on_its_key_and_not_on_the_batch(folders):
    cases = [Case(row("1 + {1}?", answer="2"), "so " * (key // 2), key) for key in range(4)]
    replies = judge(folders["llama"], 4).replies(cases, CPU)
    assert replies == judge(folders["llama"], 1).replies(cases, CPU)
    assert len(set(replies)) == 4


def test_a_model_that_gives_no_verdict_leaves_the_outcome(folders):
    reward = ProcessReward(str(folders["llama"]), every=2, max_new_tokens=2)
    bench = Bench(folders["qwen3"], PolicyGradient(process_reward=reward, truncated="keep"))
    metrics = bench.train(graded(bench.sample([4], 2, max_new_tokens=4)))
    assert (metrics["train/judge_agreement"], metrics["train/process_reward"]) == (0, 0)
    assert metrics["train/grad_norm"] > 0


def test_a_prefix_beyond_the_judges_context_is_refused(folders):
    with pytest.raises(UserError, match="exceed the judge's context"):
        judge(folders["llama"], 1, 2000).replies([Case(row(), "so", 0)], CPU)


def test_a_missing_judge_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot load the judge"):
        judge(tmp_path, 1)

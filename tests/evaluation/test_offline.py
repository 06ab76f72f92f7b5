"""The evaluation of objectives that train on the rows' own responses."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_difrl.callbacks import Evaluation
from lit_difrl.data.encoding import encode_prompt
from lit_difrl.objectives import DPO, SFT
from lit_difrl.policy import Lora, PolicyConfig
from tests.evaluation.helpers import SaveAt, untimed
from tests.tiny import TURN_END

PAIRS = [{"chosen": "aaaa", "rejected": "bbbbb"}] * 4


def test_sft_is_judged_by_its_loss_and_answers_a_few_rows(lab):
    rows = [{"response": "aaaa"}] * 4
    sets = {"held": lab.source(rows), "graded": lab.source([{"answer": "right"}] * 3, "as_told")}
    data = {"train": [lab.source(rows)], "eval": sets}
    run = lab.fit(Evaluation(offline_samples=2), model={"objective": SFT()}, data=data, max_steps=3)
    before, *_, after = (result.metrics for result in run.results)
    assert after["eval/loss"] == after["eval/held/loss"] < before["eval/loss"] - 1
    assert after["eval/perplexity"] < before["eval/perplexity"] / 2
    assert run.results[-1].monitored == ("eval/loss", after["eval/loss"], "min")
    assert [after[f"eval/{name}/greedy/samples"] for name in sets] == [2, 3]
    assert (after["eval/accuracy"], "eval/graded/loss" in after) == (1, False)


def test_with_blocks_of_one_the_bound_is_the_autoregressive_perplexity(lab):
    rows = [{"response": "a short one"}, {"response": "and a much longer response"}]
    policy = PolicyConfig(str(lab.model), block_size=1, shift=True)
    model = {"policy": policy, "objective": SFT(), "evaluation": {}}
    run = lab.validate(Evaluation(), model=model, data={"eval": {"a": lab.source(rows)}})

    plain, losses = AutoModelForCausalLM.from_pretrained(lab.model), []
    tokenizer, mask_id = run.module.policy.tokenizer, run.module.policy.mask_id
    for row in run.module.data.eval_sets[0].rows:
        prompt = encode_prompt(tokenizer, row)
        response = [*tokenizer.encode(row.response), TURN_END]
        logits = plain(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].detach()
        logits[:, mask_id] = -math.inf
        losses += (-logits.log_softmax(-1)[range(len(response)), response]).tolist()
    metrics, mean = run.results[0].metrics, sum(losses) / len(losses)
    assert metrics["eval/loss"] == pytest.approx(mean, rel=1e-4)
    assert metrics["eval/perplexity"] == pytest.approx(math.exp(mean), rel=1e-4)


@pytest.mark.parametrize("lora", [None, Lora(rank=4)])
def test_dpo_reports_preferences_and_samples_of_both_models(lab, lora):
    model = {"objective": DPO(), "policy": PolicyConfig(str(lab.model), lora=lora)}
    data = {"train": [lab.source(PAIRS)], "eval": {"a": lab.source(PAIRS)}}
    run = lab.fit(Evaluation(offline_samples=3), model=model, data=data, max_steps=2)
    before, after = run.results
    names = ["eval/loss", "eval/preference_accuracy", "eval/margin"]
    assert [before.metrics[name] for name in names] == pytest.approx([math.log(2), 0.5, 0])
    loss, accuracy, margin = (after.metrics[name] for name in names)
    assert (loss < 0.6, accuracy, margin > 0.2) == (True, 1, True)

    def ids(result):
        return {
            s.model: [sample.trajectory.token_ids for sample in s.samples] for s in result.scores
        }

    assert len(ids(after)["reference"]) == 3
    assert ids(before)["policy"] == ids(after)["reference"] != ids(after)["policy"]


def test_validate_compares_a_checkpoint_with_the_starting_model(lab, caplog, capsys):
    path = lab.folder / "two.ckpt"
    data = {"train": [lab.source(PAIRS)], "eval": {"a": lab.source(PAIRS)}}
    run = lab.fit(
        Evaluation(False), SaveAt(2, path), model={"objective": DPO()}, data=data, max_steps=2
    )
    again = lab.validate(Evaluation(), model={"objective": DPO()}, data=data, ckpt_path=path)
    assert untimed(again.results[0].metrics) == untimed(run.results[0].metrics)
    assert "preference_accuracy" in capsys.readouterr().out
    assert len(list(lab.folder.glob("run/validate/*/reference_samples.jsonl"))) == 1

    assert "the model itself" not in caplog.text
    lab.validate(Evaluation(), model={"objective": DPO()}, data=data)
    assert "the model itself" in caplog.text

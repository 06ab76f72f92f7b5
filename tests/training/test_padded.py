import pytest

from benchmarks import update
from benchmarks.padded import PaddedUpdate


@pytest.mark.parametrize("work", ["distill", "policy-gradient"])
def test_the_benchmarks_baseline_has_our_loss_and_gradient(folders, capsys, monkeypatch, work):
    monkeypatch.setattr(update, "RESPONSES", (4, 8, 16, 12))
    update.WORK[work](str(folders["qwen3"]), 1)
    assert "padded" in capsys.readouterr().out

    monkeypatch.setattr(PaddedUpdate, "_logprobs", lambda _, logits: (2 * logits).log_softmax(-1))
    with pytest.raises(SystemExit, match="differ"):
        update.WORK[work](str(folders["qwen3"]), 1)

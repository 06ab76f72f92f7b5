import pytest
import torch
from peft import AutoPeftModelForCausalLM

from lit_difrl.errors import UserError
from lit_difrl.policy import Drafter, save_policy
from lit_difrl.policy.attention import TiledAttention
from tests.policy.helpers import load, logits
from tests.runs import lit_difrl
from tests.spans import block_causal_spans
from tests.tiny import tiny_drafter


def test_stock_peft_drafts_as_we_do(folders, tmp_path):
    source = tiny_drafter(tmp_path / "a", folders["qwen3"], noise="uniform", alpha=6.0)
    assert lit_difrl("export", source, tmp_path / "b", "--format", "peft")[0] == 0
    policy, model = load(source), AutoPeftModelForCausalLM.from_pretrained(tmp_path / "b")
    ids, depths = torch.tensor([5, 77, 13, 200, 9, 31, 4]), torch.tensor([0, 0, 0, 0, 1, 2, 3])
    attention = TiledAttention(block_causal_spans(7, 1), policy.device)
    ours = policy.head(policy(ids, torch.arange(7), attention, depths))

    with model.disable_adapter():
        clean = model(ids[None, :4], use_cache=True)
    drafts = model(ids[None, 4:], past_key_values=clean.past_key_values).logits
    torch.testing.assert_close(torch.cat([clean.logits, drafts], 1)[0], ours, atol=1e-4, rtol=0)
    assert not torch.allclose(ours[4:], logits(policy, ids.tolist(), 1)[4:], atol=0.1)
    assert "--speculative-num-draft-tokens 4" in (tmp_path / "b/README.md").read_text()


@pytest.mark.parametrize(("drafter", "message"), [(None, "has none"), (Drafter(), "noise uniform")])
def test_only_a_uniform_drafter_is_an_adapter(folders, tmp_path, drafter, message):
    with pytest.raises(UserError, match=message):
        save_policy(load(folders["qwen3"], drafter=drafter), tmp_path / "b", format="peft")
    assert not (tmp_path / "b").exists()


def test_targets_that_sglang_cannot_fuse_get_a_warning(folders, tmp_path):
    policy = load(folders["qwen3"], drafter=Drafter(noise="uniform", targets=["q_proj"]))
    with pytest.warns(match="SGLang fuses"):
        save_policy(policy, tmp_path / "b", format="peft")

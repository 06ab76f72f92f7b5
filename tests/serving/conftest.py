import pytest
from safetensors.torch import load_file, save_file

from lit_difrl.policy import PolicyConfig, load_policy, save_policy
from tests.tiny import CHAT_TEMPLATE, tiny_drafter, tiny_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A model of each kind."""
    root = tmp_path_factory.mktemp("served")
    plain = tiny_model(root / "plain")
    save_policy(load_policy(PolicyConfig(str(plain), block_size=4)), root / "diffusion")
    tiny_drafter(root / "drafted", plain)
    return {name: str(root / name) for name in ("plain", "diffusion", "drafted")}


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """All its logits are equal, so greedy decoding never stops."""
    folder = tiny_model(tmp_path_factory.mktemp("endless"), "qwen2", max_position_embeddings=2**17)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"].zero_()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "chat_template.jinja").write_text("{{ greeting }}" + CHAT_TEMPLATE)
    return folder

import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from lit_difrl.policy import save_policy
from tests.policy.helpers import load
from tests.tiny import tiny_drafter, tiny_model


def card_of(source, folder, **settings):
    save_policy(load(source), folder, **settings)
    return ModelCard.load(folder / "README.md")


def test_the_source_and_its_licence_outlast_later_saves(tmp_path, monkeypatch):
    repo = tmp_path / "hub/models--someone--licensed"
    snapshot = tiny_model(repo / "snapshots" / ("0" * 40))
    (snapshot / "README.md").write_text("---\nlicense: mit\nbase_model: its/parent\n---\n")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for source, folder in (("someone/licensed", "a"), (tmp_path / "a", "b")):
        card = card_of(source, tmp_path / folder)
        assert (card.data.base_model, card.data.license) == ("someone/licensed", "mit")
        assert "`someone/licensed`, whose licence is `mit`" in card.text
    save_policy(load("someone/licensed", block_size=1, shift=True), tmp_path / "tuned")
    drafter = ModelCard.load(tiny_drafter(tmp_path / "d", tmp_path / "tuned") / "README.md")
    assert drafter.data.base_model is None and "`tuned`, whose licence is `mit`" in drafter.text
    cloned = card_of(snapshot, tmp_path / "c")
    assert (cloned.data.base_model, cloned.data.license) == (None, "mit")


@pytest.mark.parametrize("text", ["No metadata.", "---\n[: not yaml\n---\n", "---\n- a\n---\n"])
def test_a_licence_that_cannot_be_read_is_not_guessed(tmp_path, text):
    (tiny_model(tmp_path / "source") / "README.md").write_text(text)
    card = card_of(tmp_path / "source", tmp_path / "out")
    assert card.data.license is None and "`source`, whose licence was not found" in card.text


def test_a_users_text_stays_text(tmp_path):
    text = "`<img src=x> | [a](b) {0}\n---\n# b\x1b"
    scores = [{"set": text, "accuracy": 0.5, "settings": {"stop": [text], "top_k": None}}]
    card = card_of(tiny_model(tmp_path / text), tmp_path / "out", scores=scores)
    page = MarkdownIt().enable("table").render(card.text)
    assert page.count("&lt;img src=x&gt;") == 3 and "<td>50.0%</td>" in page
    assert page.count("<h1>") == 1 and not any(x in page for x in ("<img", "<a ", "\x1b"))
    assert card.data["source_folder"] == text

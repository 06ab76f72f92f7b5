"""A drafter's run, and its folder as a model for every command."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_difrl import Drafter, PolicyConfig, save_policy
from lit_difrl.policy import load_policy
from tests.runs import DRAFTING, Run, assert_same_run, lit_difrl
from tests.tiny import tiny_drafter, tiny_model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("drafter"), DRAFTING)
    run.fit()
    return run


def answer(model, *options):
    code, output = lit_difrl("generate", model, "Hi", "--max_new_tokens", 20, "--json", *options)
    assert code == 0, output
    return json.loads(output[output.index("{") :])


def refusal(model, *options):
    code, output = lit_difrl("generate", model, "Hi", *options)
    assert code == 2 and "Traceback" not in output, output
    return output


def test_the_folder_holds_the_drafter_alone_and_answers_as_its_source(run):
    assert all("draft_" in name for name in run.weights())
    assert str(run.model) in (run.folder / "final/config.json").read_text()
    plain = answer(run.model)
    assert plain["forwards"] == len(plain["token_ids"])
    for draft in ("none", "model", "lookup", "both"):
        assert answer(run.folder / "final", "--draft", draft)["text"] == plain["text"]


def test_the_best_is_the_one_with_most_tokens_a_forward(run):
    scores = run.column("eval/tokens_per_forward")
    best = json.loads((run.folder / "best/best.json").read_text())["step"]
    assert list(scores) == [0, 2, 4] and scores[best] == max(scores.values())


def test_its_score_does_not_depend_on_the_batch(run, tmp_path):
    elsewhere = "--trainer.default_root_dir", tmp_path
    run.fit(*elsewhere, "--model.engine.max_active", 1, "--model.engine.draft_rows", 1)
    name = "eval/tokens_per_forward"
    assert run.column(name, tmp_path) == run.column(name)
    assert max(run.column(name).values()) > 1


def test_the_folder_keeps_the_chat_template(run, tmp_path):
    template = "Q: {{ messages[-1].content }} A:"
    config = PolicyConfig(str(run.model), chat_template=template, drafter=Drafter(rank=2))
    save_policy(load_policy(config), tmp_path)
    assert load_policy(PolicyConfig(str(tmp_path))).tokenizer.chat_template == template


def test_its_config_may_be_saved_by_a_windows_editor(run, tmp_path):
    folder = shutil.copytree(run.folder / "final", tmp_path / "edited")
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert answer(folder) == answer(run.folder / "final")


def test_it_resumes_bit_for_bit(run, tmp_path):
    elsewhere = "--trainer.default_root_dir", tmp_path
    run.fit(*elsewhere, "--stopping.at_step", 2)
    run.fit(*elsewhere, "--ckpt_path", "last")
    assert_same_run(run, tmp_path, run.folder)


def test_a_checkpoint_is_exported_and_validated(run, tmp_path):
    checkpoint = run.folder / "checkpoints" / run.checkpoints()[-1]
    assert lit_difrl("export", checkpoint, tmp_path / "exported")[0] == 0
    torch.testing.assert_close(run.weights(tmp_path / "exported"), run.weights(), rtol=0, atol=0)
    assert answer(tmp_path / "exported") == answer(run.folder / "final")
    output = run.validate("--ckpt_path", checkpoint, "--trainer.default_root_dir", tmp_path / "v")
    assert "forward" in output


def test_training_goes_on_from_a_drafters_folder(run, tmp_path):
    start = "--model.policy.name", run.folder / "final", "--model.optimizer.init_args.lr", 1e-7
    run.fit(*start, "--trainer.default_root_dir", tmp_path, "--trainer.max_steps", 1)
    torch.testing.assert_close(run.weights(tmp_path / "final"), run.weights(), rtol=0, atol=1e-6)
    assert str(run.model) in (tmp_path / "final/config.json").read_text()


def test_a_drafter_is_refused_on_another_model(tmp_path):
    source = tiny_model(tmp_path / "source")
    drafter = tiny_drafter(tmp_path / "drafter", source)
    weights = load_file(source / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] += 0.5
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    assert "was trained for another model" in refusal(drafter)


def test_a_source_that_has_moved_is_named_and_can_be_pointed_to(tmp_path):
    drafter = tiny_drafter(tmp_path / "drafter", tiny_model(tmp_path / "here"))
    expected = answer(drafter)
    shutil.move(tmp_path / "here", tmp_path / "there")
    message = refusal(drafter)
    assert str(tmp_path / "here") in message and "`source`" in message
    config = drafter / "config.json"
    config.write_text(config.read_text().replace('/here"', '/there"'))
    assert answer(drafter) == expected


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("drafter.safetensors", lambda data: data[:-100], "copy or download them again"),
        ("config.json", lambda data: data.replace(b'"rank": 4', b'"rank": 8'), "wrong shape"),
        ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 9'), "Upgrade"),
        ("config.json", lambda data: data.replace(b"source_digest", b"x"), "lacks 'source_digest'"),
    ],
)
def test_a_damaged_folder_is_refused(folders, tmp_path, name, damage, message):
    path = tiny_drafter(tmp_path, folders["qwen3"]) / name
    path.write_bytes(damage(path.read_bytes()))
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    "options, message",
    [
        (["--model.policy.drafter", "null"], "model.policy.drafter"),
        (["--model.objective", "lit_difrl.objectives.Distill"], "Draft"),
        (["--model.policy.block_size", 4], "block_size"),
        (["--model.policy.lora", '{"rank": 2}'], "lora"),
        (["--schedules.block_size", '{"start": 1, "end": 4}'], "no blocks to widen"),
    ],
)
def test_settings_that_cannot_train_a_drafter_are_refused(run, tmp_path, options, message):
    assert message in run.refused("fit", "--trainer.default_root_dir", tmp_path, *options)

"""`validate` and `export` on what a run has saved."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from lit_difrl import load
from tests.policy.stand_in_hub import serving
from tests.runs import lit_difrl


def test_validate_scores_a_checkpoint_and_best_as_the_run_did(finished):
    def responses(path):
        return [json.loads(line)["response"] for line in path.read_text().splitlines()]

    during = responses(finished.folder / "samples/eval-000002.jsonl")
    assert during != responses(finished.folder / "samples/eval-000000.jsonl")
    metrics = (finished.folder / "metrics.csv").read_bytes()
    best = ["--model.policy.name", finished.folder / "best", "--model.policy.lora=null"]
    for model in (["--ckpt_path=last"], best):
        finished.validate(*model, "--data.train=[{source: never-read.jsonl}]")
        (samples,) = finished.folder.glob("validate/*/samples.jsonl")
        assert responses(samples) == during
        shutil.rmtree(finished.folder / "validate")
    assert (finished.folder / "metrics.csv").read_bytes() == metrics


def test_export_gives_the_runs_final_model_and_overwrites_nothing(finished, tmp_path):
    checkpoint = finished.folder / "checkpoints/step-000002.ckpt"
    assert lit_difrl("export", checkpoint, tmp_path / "out")[0] == 0
    exported, final = finished.weights(tmp_path / "out"), finished.weights()
    assert exported.keys() == final.keys() and all(exported[n].equal(final[n]) for n in final)
    for name in ("config.json", "tokenizer.json"):
        assert (tmp_path / "out" / name).read_text() == (
            finished.folder / "final" / name
        ).read_text()

    code, output = lit_difrl("export", checkpoint, tmp_path / "out")
    assert code == 2 and "already exists" in output


def test_the_cards_give_the_measured_scores_and_export_keeps_them(finished, tmp_path):
    for name in ("best", "final"):
        (score,) = json.loads((finished.folder / name / f"{name}.json").read_text())["scores"]
        card = (finished.folder / name / "README.md").read_text()
        assert f"| `sums` | {score['accuracy']:.1%} |" in card and "block_size 4" in card
        assert lit_difrl("export", finished.folder / name, tmp_path / name)[0] == 0
        assert (tmp_path / name / "README.md").read_text() == card


_PUSHES = """
import sys
from lit_difrl.cli import main
source, root = sys.argv[1:]
pushes = ["me/new", "me/open", "me/open --public", "me/shown --public", "you/x", "me/drafter"]
for i, push in enumerate(pushes):
    try:
        main(["export", source, f"{root}/{i}", "--push", *push.split()])
    except SystemExit as exit:
        print(push, "exits with", exit.code)
"""


def test_push_uploads_privately_unless_told_otherwise(finished, tmp_path):
    stale = {"model-00001-of-00002.safetensors": b"", "NOTES.md": b"mine"}
    drafter = {"private": True, "files": {"drafter.safetensors": b""}}
    with serving({"me/open": {"private": False, "files": stale}, "me/drafter": drafter}) as hub:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "made-up"}
        command = [sys.executable, "-c", _PUSHES, finished.folder / "final", tmp_path]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert {name: repo["private"] for name, repo in hub.repos.items()} == {
        "me/new": True,
        "me/drafter": True,
        "me/open": False,
        "me/shown": False,
    }, done.stderr
    for name, folder, kept in (("me/new", "0", {}), ("me/open", "2", {"NOTES.md": b"mine"})):
        paths = filter(lambda path: path.is_file(), (tmp_path / folder).rglob("*"))
        written = {str(path.relative_to(tmp_path / folder)): path.read_bytes() for path in paths}
        assert hub.repos[name]["files"] == written | kept
        assert f"name = '{name}'".encode() in written["README.md"]
    assert "me/open exits with 2" in done.stdout and "exists and is public" in done.stderr
    assert "you/x exits with 2" in done.stdout and "Cannot push to you/x: " in done.stderr
    assert f"`hf upload you/x {tmp_path}/4 --private`" in done.stderr
    assert hub.repos["me/drafter"]["files"].keys() == {"drafter.safetensors"}
    assert "me/drafter exits with 2" in done.stdout and "another kind (drafter)" in done.stderr
    assert f"Pushed to {hub.url}/me/new" in done.stdout and "Traceback" not in done.stderr


@pytest.mark.parametrize("arguments", [["--push", "name"], ["--push", ""], ["--public"]])
def test_a_push_that_cannot_work_is_refused_before_any_work(tmp_path, arguments):
    code, output = lit_difrl("export", "never-read", tmp_path / "out", *arguments)
    assert code == 2 and "--push" in output


def test_export_writes_sdars_layout_from_a_run_or_a_model(finished, tmp_path):
    for name, source in {"run": finished.folder, "model": finished.folder / "final"}.items():
        assert lit_difrl("export", source, tmp_path / name, "--format", "sdar")[0] == 0
        assert json.loads((tmp_path / name / "config.json").read_text())["model_type"] == "sdar"
        weights = finished.weights(tmp_path / name)
        assert all(weights[n].equal(w.bfloat16()) for n, w in finished.weights().items())


def test_an_autoregressive_folder_stays_one(finished, tmp_path):
    code, output = lit_difrl("export", finished.model, tmp_path / "out", "--model", "other")
    assert code == 0 and "--model is ignored" in output
    source, exported = (
        load(folder).generate("Hi", temperature=0, max_new_tokens=12)[0].token_ids
        for folder in (finished.model, tmp_path / "out")
    )
    assert exported == source


def test_export_finds_a_moved_starting_model_by_an_option(finished, tmp_path):
    checkpoint = torch.load(finished.folder / "checkpoints/step-000002.ckpt")
    checkpoint["lit_difrl"]["policy"]["name"] = str(tmp_path / "gone")
    torch.save(checkpoint, tmp_path / "a.ckpt")
    arguments = ("export", tmp_path / "a.ckpt", tmp_path / "out")
    code, output = lit_difrl(*arguments)
    assert code == 2 and "give it as --model" in output
    assert lit_difrl(*arguments, "--model", finished.model)[0] == 0


def test_export_refuses_what_is_not_our_checkpoint_and_runs_none_of_its_code(tmp_path):
    for content, cause in (({"a": 1}, "not a checkpoint of lit-difrl"), (tmp_path, "can run code")):
        torch.save(content, tmp_path / "other.ckpt")
        code, output = lit_difrl("export", tmp_path / "other.ckpt", tmp_path / "out")
        assert code == 2 and cause in output

"""`validate` and `export` on what a run has saved."""

import json
import shutil

import torch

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


def test_export_writes_sdars_layout_from_a_run_or_a_model(finished, tmp_path):
    for name, source in {"run": finished.folder, "model": finished.folder / "final"}.items():
        assert lit_difrl("export", source, tmp_path / name, "--format", "sdar")[0] == 0
        assert json.loads((tmp_path / name / "config.json").read_text())["model_type"] == "sdar"
        weights = finished.weights(tmp_path / name)
        assert all(weights[n].equal(w.bfloat16()) for n, w in finished.weights().items())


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

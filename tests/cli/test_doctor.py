"""`lit-difrl doctor`, and the memory that each shipped recipe would need."""

import json
import subprocess
import sys

import pytest

from benchmarks.shapes import qwen3_config
from lit_difrl.cli.planning import planned
from lit_difrl.doctor.sizes import Sizes
from lit_difrl.policy import Lora, PolicyConfig, load_policy
from lit_difrl.sampling.kernels import cpu
from tests.runs import Run, lit_difrl
from tests.sampling.test_fallbacks import miscompiled
from tests.test_recipes import ROOT, TESTED_ELSEWHERE
from tests.tiny import tiny_model

HOST_GB = 512
# A stack, its model's shape, and the 80 GB GPUs that docs/many-gpus.md states for it.
STATED = [
    ("opdlm", "0.6B", 1),
    ("opdlm widen", "0.6B", 1),
    ("opdlm opdlm_1.7b", "1.7B", 1),
    ("opdlm opdlm_4b lossless", "4B", 1),
    ("opdlm opdlm_4b lora", "4B", 1),
    ("opdlm opdlm_4b deepspeed_zero3", "4B", 8),
    ("opdlm opdlm_8b opdlm_math opdlm_thinking deepspeed_zero3", "8B", 8),
    ("tracerl tracerl_8b tracerl_code deepspeed_zero3", "8B", 8),
    ("tracerl tracerl_value tracerl_process deepspeed_zero3", "4B", 8),
    ("tracerl continual deepspeed_zero2", "4B", 8),
    *((f"tracerl {x} deepspeed_zero3", "4B", 8) for x in ("gspo", "espo", "spg", "diffu_grpo")),
    ("d1 d1_sudoku", "8B", 8),
    ("sft", "1.7B", 1),
    ("dpo", "1.7B", 1),
]


def verdict(folder, stack, shape, gpus):
    """The published model's config stands in for it, since no weight is read."""
    qwen3_config(shape).save_pretrained(folder)
    options = [f"--config={name}" for name in stack.split()]
    options += [f"--model.policy.name={folder}", f"--trainer.devices={gpus}"]
    if "tracerl_process" in stack:
        options += [f"--model.objective.init_args.process_reward.init_args.model={folder}"]
    return planned(options, 79, HOST_GB)


@pytest.mark.parametrize("stack, shape, gpus", STATED)
def test_each_recipe_fits_its_stated_hardware(tmp_path, stack, shape, gpus):
    found = verdict(tmp_path, stack, shape, gpus)
    assert found.fits, found.sentence


def test_every_recipe_for_gpus_states_its_hardware():
    names = {path.stem for path in ROOT.glob("configs/*.yaml")}
    on_gpus = {x for x in names if not TESTED_ELSEWHERE.fullmatch(x) and "quickstart" not in x}
    stated = {name for stack, *_ in STATED for name in stack.split()}
    assert on_gpus - stated == {"speedup"}


def test_a_run_that_does_not_fit_is_told_what_would(tmp_path):
    assert (
        "not fit. It would with --config deepspeed_zero3."
        in verdict(tmp_path, "tracerl", "4B", 8).sentence
    )
    assert "deepspeed_offload" in verdict(tmp_path, "tracerl", "8B", 1).sentence


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt2"])
def test_the_sizes_are_those_of_the_loaded_model(tmp_path, family):
    folder, lora = str(tiny_model(tmp_path, family, vocab_size=264)), Lora(rank=3)
    sizes, policy = Sizes(folder, None, lora), load_policy(PolicyConfig(folder, lora=lora))
    weights = list(policy.model.parameters())
    assert sizes.weights == sum(x.numel() for x in weights)
    assert sizes.trainable == sum(x.numel() for x in weights if x.requires_grad)
    assert 4 * sizes.cached == policy.architecture.cache_bytes(policy.dtype)


def test_it_passes_here_and_prints_the_plan_that_fit_goes_by(tmp_path):
    run = Run(tmp_path, {"trainer.max_steps": 1})
    code, output = lit_difrl("doctor", "--config", run.config)
    lines = {line[8:33].strip(): line for line in output.splitlines()}
    assert code == 0 and "FAILED" not in output, output
    for name in "versions", "fused layers", "sampler against trainer", "collective", "sandbox":
        assert lines[name].startswith("ok")
    assert all(part in output for part in ("weights", "optimizer", "teacher", "sampling copy"))
    assert lines["memory"][33:] in run.fit()


def test_a_broken_fast_path_is_named_and_fails_it(monkeypatch):
    monkeypatch.setattr(cpu, "library", miscompiled)
    code, output = lit_difrl("doctor", "--json")
    report = json.loads(output)
    (failed,) = [check for check in report["checks"] if not check["ok"]]
    assert (code, report["ok"], failed["name"]) == (1, False, "fused layers")
    assert "relative error" in failed["detail"]


@pytest.mark.parametrize(
    "options, message",
    [
        (["--gpu_gb", "nan", "--config", "sft"], "must be above 0"),
        (["--gpu_gb", "80"], "need a --config"),
        (["--jsn"], "no option --jsn"),
    ],
)
def test_a_mistake_is_named(options, message):
    code, output = lit_difrl("doctor", *options)
    assert code == 2 and message in output


def test_the_gpu_tests_are_collected_without_the_optional_packages():
    absent = "jsonargparse datasets math_verify deepspeed wandb fastapi"
    program = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent.split()}))\n"
    program += "sys.exit(pytest.main('-m gpu -q --collect-only'.split()))"
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "test_decoding" in done.stdout, done.stdout + done.stderr

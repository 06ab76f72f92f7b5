"""Any value of any numeric setting trains, or is refused by name before a model loads."""

import math
import random
from contextlib import chdir
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from lit_difrl import DataModule, EngineConfig, PolicyConfig, Source, Stage
from lit_difrl.callbacks import Checkpoints, Comparison, Evaluation
from lit_difrl.errors import UserError, declared, require_types
from lit_difrl.objectives import GSPO, SFT, Distill, Objective, PolicyGradient
from lit_difrl.schedules import Cosine
from lit_difrl.trainer.strategy import ZeRO
from lit_difrl.training.update import UpdateConfig
from tests.runs import Run, lit_difrl
from tests.settings import sweep

CASES = sweep.cases()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    sweep.prepare(root := tmp_path_factory.mktemp("sweep"))
    return root


@pytest.fixture
def inside(root):
    with chdir(root):
        yield


def case(setting, value):
    (found,) = (c for c in CASES if c.setting == setting and repr(c.value) == repr(value))
    return found


def test_every_refusal_names_its_setting(inside):
    assert len({each.setting for each in CASES}) > 190
    for each in CASES:
        refusal = sweep.refusal(each)
        if refusal is not None:
            assert each.is_named_in(refusal), f"{each}: {refusal}"
        elif not each.setting.startswith("trainer."):  # some of Lightning's are never read
            assert each.value > -math.inf, f"{each} is accepted"


@pytest.mark.parametrize(("attempt", "count"), [(sweep.from_python, 24), (sweep.from_config, 6)])
def test_a_seeded_sample_of_the_rest_trains_or_is_refused_by_name(inside, attempt, count):
    shuffled = random.Random(count).sample(CASES, len(CASES))
    accepted = (each for each in shuffled if sweep.refusal(each) is None)
    outcomes = {str(each): attempt(each) for _, each in zip(range(count), accepted, strict=False)}
    assert "trains" in outcomes.values()
    assert set(outcomes.values()) <= {"trains", "refused", "refused late"}, outcomes


@pytest.mark.parametrize(
    ("setting", "value", "outcome"),
    [
        ("data.train.repeat", 10**12, "refused"),
        ("trainer.limit_val_batches", 0.5, "refused"),
        ("trainer.max_epochs", math.inf, "refused"),
        ("trainer.max_epochs", 0.5, "trains"),
        ("trainer.max_steps", math.inf, "trains"),
        ("model.rollout.temperature", 1e-45, "trains"),
        ("model.objective[PolicyGradient].clip_high", math.inf, "trains"),
        ("model.objective[PolicyGradient].clip_high", 1e300, "trains"),
        ("model.update.max_grad_norm", math.inf, "trains"),
        ("model.engine.cache_gb", 10**12, "trains"),
        ("model.engine.resident_gb", math.inf, "trains"),
        ("model.samples_per_prompt", 2.0, "trains"),
        ("samples.rollouts", math.inf, "trains"),
        ("schedules.block_size.ramp_steps", 10**12, "trains"),
    ],
)
def test_outcomes(inside, setting, value, outcome):
    assert sweep.from_python(case(setting, value)) == outcome


RL = {"model.objective": {"class_path": "PolicyGradient"}, "model.samples_per_prompt": 2}
JUDGE = {"class_path": "ProcessReward", "init_args": {"model": "unread"}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (RL | {"model.rollout.temperature": 1e-45}, "model.rollout.temperature must be"),
        (RL | {"model.objective.init_args.kl_weight": math.nan}, "kl_weight must be 0 or more"),
        ({"model.engine.cache_gb": math.inf}, "cache_gb must be at most"),
        ({"model.update.passes": 4.0}, "passes: Expected a whole number"),
        ({"trainer.max_steps": -2}, "max_steps must be at least -1"),
        (
            RL
            | {"model.objective.init_args.process_reward": JUDGE}
            | {"schedules.settings": {"objective.process_reward.every": {"start": 4, "end": 0}}},
            "every must be at least 1 (schedules give",
        ),
    ],
)
def test_a_config_is_refused_before_the_model_loads(tmp_path, settings, message):
    run = Run(tmp_path, deepcopy(settings) | {"data.eval": {}})
    (run.model / "model.safetensors").write_text("reading this would be another error")
    assert message in run.refused("fit")


@pytest.mark.parametrize(
    "command",
    [
        "generate absent hi --temperature .inf",
        "generate absent hi --block_size 1000000000000",
        "chat absent --entropy_bound .nan",
        "serve absent --engine.cache_gb .inf",
        "serve absent --limits.body_seconds .nan",
        "compare absent --batch 0",
        "score absent.jsonl --workers -1",
        "doctor --config sft --host_gb 1e300",
    ],
)
def test_other_commands_refuse_a_flag_before_they_look_for_their_input(command):
    code, output = lit_difrl(*command.split())
    name = command.split()[-2].lstrip("-").rpartition(".")[2]
    assert code == 2 and f"{name} must be" in output, output


def test_a_whole_float_becomes_an_int():
    made = (
        UpdateConfig(passes=4.0).passes,
        DataModule(prompts_per_step=np.float32(4)).prompts_per_step,
        Source("a", limit=4.0).limit,
        Checkpoints(keep=4.0).keep,
        PolicyGradient(shrink=4.0).shrink,
    )
    assert [repr(number) for number in made] == ["4"] * 5
    assert Cosine(warmup_steps=0.03 * 50)(1, 50) == pytest.approx(1 / 1.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: EngineConfig(max_active=4.5), "max_active must be a whole number"),
        (lambda: SFT(mask_rate=(0.5,)), "mask_rate must hold 2 values"),
        (lambda: Evaluation(thresholds=np.array([0.5, 90])), "thresholds must be between 0 and 1"),
        (
            lambda: EngineConfig(fallback="raise"),
            "fallback must be one of warn, error, not 'raise'",
        ),
        (lambda: Evaluation(mode="most"), "mode must be one of max, min, or null, not 'most'"),
        (lambda: Evaluation(mode=max), "mode must be 'max' or 'min' or None"),
        (lambda: DataModule(order="sorted"), "order must be one of shuffled, random"),
        (lambda: SFT(states="all"), "states must be one of random, coupled"),
        (lambda: SFT(mean="batch"), "mean must be one of sequence, token"),
        (lambda: GSPO(truncated="cut"), "truncated must be one of wrong, drop, keep"),
        (lambda: Source("a", where={2020: 1}), "where must be a dict of Any by name"),
        (lambda: Source("a", system=Path("system.txt")), "system must be a string"),
        (lambda: ZeRO(timeout_minutes=math.inf), "timeout_minutes must be at most"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(UserError, match=message):
        build()


def test_a_path_becomes_text_where_a_setting_names_a_file_or_folder():
    source = Source(Path("a"), path=Path("b"), file=Path("c"))
    reference = PolicyGradient(reference=Path("d")).reference.name
    made = source.source, source.path, source.file, reference, PolicyConfig(Path("e")).name
    assert made == tuple("abcde")


def test_any_iterable_serves_as_a_list_and_its_items_are_checked():
    assert Source("a", graders=(name for name in ["math"])).graders == ["math"]
    assert Stage("s", map(Source, "ab"), steps=1).train == [Source("a"), Source("b")]
    assert Comparison(against=[Path("a")]).against == ["a"]
    with pytest.raises(UserError, match="train must be a list of Source"):
        Stage("s", iter([{"question": "Why?"}]), steps=1)


def test_a_subclass_with_its_own_check_may_add_a_choice():
    class Plain(Distill):
        pass

    class Own(Distill):
        def check(self, setting):
            pass

    assert Own(divergence="tv").divergence == "tv"
    assert "divergence" in declared(Distill).keys() - declared(Plain).keys()
    for kind, settings in (Plain, {"divergence": "tv"}), (Own, {"mean": "batch"}):
        with pytest.raises(UserError, match="must be one of"):
            kind(**settings)


def test_a_setting_with_no_declared_bounds_must_be_finite():
    @dataclass
    class New:
        share: float | None = None
        size: int = 1

    require_types("new", New, vars(New(-1e9, -3)))
    with pytest.raises(UserError, match="share must be a finite .*; size must be a whole number"):
        require_types("new", New, vars(New(math.inf, 1.5)))


def test_a_users_own_settings_have_no_bounds():
    class Own(Objective):
        def __init__(self, min_reward: float = 0.0):
            super().__init__()
            self.min_reward = min_reward

    assert Own(-math.inf).min_reward == -math.inf

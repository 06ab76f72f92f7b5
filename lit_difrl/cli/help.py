"""The `--help` of `fit` and `validate`, with the options inside lists and plug-ins too."""

from __future__ import annotations

import argparse
import inspect
import json
import re
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

from jsonargparse import ArgumentParser

from lit_difrl import objectives, schedules
from lit_difrl.data.source import Source, Stage
from lit_difrl.policy import Lora
from lit_difrl.rewards.spec import GraderSpec
from lit_difrl.sampling import Decoding
from lit_difrl.trainer.strategy import ZeRO

_UNUSED = "Not used."
_OWN_WORDS = {
    "config": "A YAML file, or the name of a bundled one. Later ones override earlier ones.",
    "print_config": "Print the resolved config and exit.",
    "seed_everything": "Decides the order of the data and every random draw.",
    "trainer.max_steps": "The run's length. A step is a rollout and its updates. -1: no limit.",
    "trainer.max_epochs": "The run's length in passes over the training data.",
    "trainer.val_check_interval": "Evaluate every n steps, or with a decimal point every so many "
    "epochs. null: every epoch.",
    "trainer.default_root_dir": "The run folder. null: a new one in runs/.",
    "trainer.precision": "bf16-mixed or 32-true; under ZeRO also bf16-true. null: 32-true.",
    "trainer.strategy": "auto, ddp, or ZeRO by an overlay such as --config deepspeed_zero2.",
    "trainer.callbacks": "Your own callbacks, beside the built-in ones. `callbacks+` appends.",
    "trainer.logger": "Loggers beside metrics.csv, which is always written.",
    "trainer.enable_checkpointing": "With false, no checkpoint, best/ or final/ is written.",
    "trainer.accumulate_grad_batches": "Refused: set model.update.sequences.",
    "trainer.gradient_clip_val": "Refused: set model.update.max_grad_norm.",
    "trainer.limit_train_batches": "Refused: set trainer.max_steps, or a source's limit.",
    "trainer.overfit_batches": "Refused: set a source's limit.",
    "trainer.limit_val_batches": "0 turns evaluation off. To shorten it, set a source's limit.",
    "trainer.gradient_clip_algorithm": _UNUSED,
    "trainer.num_sanity_val_steps": _UNUSED,
    "trainer.limit_test_batches": _UNUSED,
    "trainer.limit_predict_batches": _UNUSED,
    "trainer.inference_mode": _UNUSED,
    "trainer.use_distributed_sampler": _UNUSED,
}


def options(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """By dotted name, without those that only load a group's file or show a class's help."""
    actions = {
        action.dest: action
        for action in parser._actions
        if action.option_strings
        and action.help != argparse.SUPPRESS
        and action.dest.rpartition(".")[2] != "help"
    }
    groups = {name[: dot.start()] for name in actions for dot in re.finditer(r"\.", name)}
    return {name: action for name, action in actions.items() if name not in groups}


def nested_options(message: str) -> list[str]:
    """The options of every nested class that `message` names."""
    named = (kind for kind in _nested().values() if re.search(rf"\b{kind.__name__}\b", message))
    return [name for kind in named for name in inspect.signature(kind).parameters]


def format_help(parser: argparse.ArgumentParser) -> str:
    sections: dict[str, list[str]] = {}
    for name, action in options(parser).items():
        group = name.partition(".")[0] if "." in name else "options"
        flag = "--dry-run" if name == "dry_run" else f"--{name}"
        sections.setdefault(group, []).extend(_entry(flag, action, _OWN_WORDS.get(name)))
    sections["trainer (Lightning's)"] = sections.pop("trainer")
    for title, kind in _nested().items():
        inner = ArgumentParser(add_help=False)
        inner.add_class_arguments(kind, fail_untyped=False)
        entries = [line for name, action in options(inner).items() for line in _entry(name, action)]
        sections[title] = [*_wrap((inspect.getdoc(kind) or "").split("\n\n")[0], 2), *entries]
    parts = [parser.format_usage().strip(), "\n".join(_wrap(parser.description or "", 0))]
    parts += ["\n".join([f"{title}:", *lines]) for title, lines in sections.items()]
    return "\n\n".join(parts) + "\n"


def _nested() -> dict[str, type]:
    found: dict[str, type] = {
        "model.policy.lora": Lora,
        "each decoding of model.evaluation": Decoding,
        "each source of data.train and data.eval": Source,
        "each of a source's graders": GraderSpec,
        "each stage of data.stages": Stage,
        "each schedule of schedules": schedules.Ramp,
    }
    public = {name: getattr(objectives, name) for name in objectives.__all__}
    base = public.pop("Objective")
    kinds = {n: k for n, k in public.items() if inspect.isclass(k) and issubclass(k, base)}
    for name, kind in kinds.items():
        found[f"model.objective, init_args of lit_difrl.objectives.{name}"] = kind
        for argument, hint in get_type_hints(kind.__init__).items():
            for part in (hint, *get_args(hint)):
                if inspect.isclass(part) and part.__module__.startswith(objectives.__name__):
                    found[f"{argument} of {name}"] = part
    for name, kind in inspect.getmembers(schedules, inspect.isclass):
        if issubclass(kind, schedules.LRSchedule) and kind is not schedules.LRSchedule:
            found[f"model.lr_schedule, init_args of lit_difrl.schedules.{name}"] = kind
    return found | {"trainer.strategy, init_args of lit_difrl.training.strategy.ZeRO": ZeRO}


def _entry(name: str, action: Any, text: str | None = None) -> Iterator[str]:
    default = action.default
    if isinstance(default, dict) or hasattr(default, "class_path"):
        default = default.get("class_path", default)
    has_default = action.nargs != 0 and default != argparse.SUPPRESS
    shown = f"  [{json.dumps(default, default=str)}]" if has_default else ""
    choices = re.fullmatch(r"typing\.Literal\[(.*)\]", str(getattr(action, "_typehint", "")))
    yield f"  {name}{'  (required)' if action.required else shown}"
    text = re.sub(r":\w+:`~?(?:[\w.]+\.)?(\w+)`", r"\1", text or action.help or "")
    text = re.sub(r"\s*Default: \S+$|_EMPTY_HELP_", "", text).replace("``", "`")
    yield from _wrap(text + (f" One of {choices[1]}.".replace("'", "") if choices else ""), 6)


def _wrap(text: str, indent: int) -> list[str]:
    width, margin = min(100, shutil.get_terminal_size((100, 24)).columns), " " * indent
    text = " ".join(text.split())
    return textwrap.wrap(text, width, initial_indent=margin, subsequent_indent=margin)

"""Real `Trainer` runs of a tiny model, with only the callbacks that a test names."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.loggers import Logger

from lit_difrl.callbacks import StepCallback
from lit_difrl.data.datamodule import DataModule
from lit_difrl.data.source import Source
from lit_difrl.errors import Interrupted
from lit_difrl.module import DiffusionRL
from lit_difrl.policy import PolicyConfig
from lit_difrl.sampling import Decoding

GRADERS = "tests.evaluation.graders"
GREEDY = Decoding(4, 0.0, "static")
SAMPLED = Decoding(4, 1.0, "static")


class History(Logger):
    """Every logged value, as (step, value) by name."""

    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.logged = defaultdict(list)

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.logged[name].append((step, value))

    def log_hyperparams(self, *_):
        pass


class Results(StepCallback):
    def __init__(self):
        self.all = []

    def on_evaluation_end(self, trainer, module, result):
        self.all.append(result)


class SaveAt(StepCallback):
    """Saves at that step's end: `after_evaluation`, or before any."""

    def __init__(self, step, path, after_evaluation=False):
        self.step, self.path, self.after_evaluation = step, path, after_evaluation

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and not self.after_evaluation:
            trainer.save_checkpoint(self.path)

    def on_validation_end(self, trainer, module):
        if trainer.global_step == self.step and self.after_evaluation:
            trainer.save_checkpoint(self.path)


class Interrupt(StepCallback):
    """Ends the evaluation once three responses are on the disk."""

    def on_evaluation_start(self, trainer, module, options):
        self.options = options

    def on_poll(self, trainer, module):
        if len(read_lines(self.options.journal.folder / "unfinished-0.jsonl")) > 2:
            raise Interrupted


@dataclass
class Run:
    trainer: Trainer
    module: DiffusionRL
    logged: dict
    results: list

    def values(self, name):
        return [value for _, value in self.logged.get(name, [])]

    def steps(self, name):
        return [step for step, _ in self.logged.get(name, [])]

    def has_weights_of(self, other):
        pairs = zip(self.module.parameters(), other.module.parameters(), strict=True)
        return all(torch.equal(own, others) for own, others in pairs)


class Lab:
    """A tiny model, and a folder for rows and runs."""

    def __init__(self, model: Path, folder: Path):
        self.model, self.folder, self._files = model, folder, count()

    def source(self, rows, grader=None, **settings):
        """`rows` is a list of records, or how many bare prompts to make."""
        number = next(self._files)
        records = [{}] * rows if isinstance(rows, int) else rows
        path = self.folder / f"rows-{number}.jsonl"
        lines = [json.dumps({"question": f"{number}-{i}?"} | r) for i, r in enumerate(records)]
        path.write_text("\n".join(lines))
        graders = grader and [f"{GRADERS}.{grader}"]
        return Source(str(path), graders=graders, template="{question}", **settings)

    def fit(self, *callbacks, **settings):
        return self._run("fit", callbacks, **settings)

    def validate(self, *callbacks, **settings):
        return self._run("validate", callbacks, **settings)

    def _run(self, stage, callbacks, model=(), data=(), ckpt_path=None, lr=1e-2, seed=0, **limits):
        seed_everything(seed, verbose=False)
        model = {
            "policy": PolicyConfig(str(self.model)),
            "rollout": Decoding(4),
            "optimizer": partial(torch.optim.Adam, lr=lr),
        } | dict(model)
        data = {"prompts_per_step": 2, "grader_workers": 1} | dict(data)
        if not {"train", "stages"} & data.keys():
            data["train"] = [Source("lookup", limit=6, graders=[], template="{name}?")]
        module, history, results = DiffusionRL(**model), History(), Results()
        trainer = Trainer(
            accelerator="cpu",
            logger=history,
            callbacks=[*callbacks, results],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"default_root_dir": self.folder / "run"} | limits,
        )
        options = {"verbose": False} if stage == "validate" else {}
        getattr(trainer, stage)(
            module, datamodule=DataModule(**data), ckpt_path=ckpt_path, **options
        )
        return Run(trainer, module, dict(history.logged), results.all)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def untimed(value):
    """Metrics, or a file's JSON, without the figures that differ from one attempt to the next."""
    if isinstance(value, dict):
        return {name: untimed(item) for name, item in value.items() if "second" not in name}
    return list(map(untimed, value)) if isinstance(value, list) else value


def write_lines(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))

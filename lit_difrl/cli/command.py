"""The LightningCLI that `fit`, `validate` and `test` share: one config serves all."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Any

from jsonargparse import set_parsing_settings
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_difrl import callbacks
from lit_difrl.cli.config_files import find_configs
from lit_difrl.cli.overrides import DEFAULT_CLASSES
from lit_difrl.cli.parser import Parser
from lit_difrl.data.datamodule import DataModule
from lit_difrl.errors import UserError, require, require_bounds
from lit_difrl.module import DiffusionRL
from lit_difrl.policy.allocator import reuse_freed_memory
from lit_difrl.trainer.backends import backend_class
from lit_difrl.trainer.loop import TRAINER_BOUNDS
from lit_difrl.trainer.strategy import adopt_lightning_names

BEFORE_USERS = ("Wandb", "TensorBoard", "Schedules", "Cost", "Evaluation", "Samples")
AFTER_USERS = ("Stopping", "Report", "Progress", "Checkpoints")
"""The built-in callbacks, in order. Each is a group of the config, under its name in lower case."""

_TRAINER_DEFAULTS = {"enable_model_summary": False, "log_every_n_steps": 1}
_HELP = {
    "config": "A YAML file, or the name of a bundled one. Later ones override earlier ones.",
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
    "trainer.limit_test_batches": "0 keeps `fit` from scoring data.test when it ends.",
    "trainer.gradient_clip_algorithm": "Not used.",
    "trainer.num_sanity_val_steps": "Not used.",
    "trainer.limit_predict_batches": "Not used.",
    "trainer.inference_mode": "Not used.",
    "trainer.use_distributed_sampler": "Not used.",
}
"""Where Lightning's own help would be untrue here."""
_EPILOG = (
    "A list's items and a class's arguments have a help of their own, as in `--data.train.help` "
    "and `--model.objective.help Distill`. Chain them to go deeper: `--data.train.help Source "
    "--data.train.graders.help`."
)


class Command(LightningCLI):
    """Parses the arguments and builds the module and the data. A command adds its Trainer."""

    parser: Parser
    name: str
    description: str
    ckpt_path_help: str

    def __init__(self, argv: list[str]) -> None:
        arguments, self.config_files = find_configs(argv)
        adopt_lightning_names()
        # Reading the dataclasses' docstrings takes a second, so only when they are shown.
        helps = any(word == "-h" or "help" in word for word in arguments)
        set_parsing_settings(docstring_parse_attribute_docstrings=helps)
        super().__init__(
            DiffusionRL,
            DataModule,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"lit-difrl {self.name}",
                "usage": "%(prog)s --config CONFIG [--config OVERLAY] [--dotted.key VALUE]",
                "description": self.description,
                "epilog": _EPILOG,
                "dump_header": None,
                "allow_abbrev": False,
            },
            args=arguments,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help=self.ckpt_path_help)
        parser.set_defaults({key: {"class_path": path} for key, path in DEFAULT_CLASSES.items()})
        for name in (*BEFORE_USERS, *AFTER_USERS):
            parser.add_lightning_class_args(getattr(callbacks, name), name.lower())
        for name, text in _HELP.items():
            self.parser.options[name].help = text
        self.parser.show_last("trainer")  # it fills half of the help

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        self.parser.refuse_blanks(self.config)
        self.config.model.policy.name = _newest_match(self.config.model.policy.name)
        require_bounds("trainer", TRAINER_BOUNDS, self.config.trainer.as_dict())
        seed, folder = self.config.seed_everything, self.config.trainer.default_root_dir
        require(
            self.name,
            (0 <= seed < 2**32, "seed_everything must be between 0 and 4294967295"),
            ("://" not in str(folder), "trainer.default_root_dir must be on a mounted file system"),
        )

    def instantiate_classes(self) -> None:
        try:
            self.config_init = self.parser.instantiate(self.config)
        except UserError:
            raise
        except (ValueError, TypeError, ImportError, MisconfigurationException) as error:
            raise UserError(self.parser.explain(str(error))) from error
        self.model, self.datamodule = self.config_init.model, self.config_init.data
        for callback in self.users("callbacks"):
            if (name := type(callback).__name__) in (*BEFORE_USERS, *AFTER_USERS):
                twice = type(callback) is getattr(callbacks, name)
                advice = f"{name} is always there. Set its options under `{name.lower()}:` instead"
                require("trainer.callbacks", (not twice, advice))

    @property
    def given_folder(self) -> Path | None:
        given = self.config.trainer.default_root_dir
        return Path(os.path.abspath(Path(given).expanduser())) if given else None

    def built_in(self, *names: str) -> list[Callback]:
        settings = self.config_init.trainer
        omitted = {
            **dict.fromkeys(("Wandb", "TensorBoard", "Report"), settings.fast_dev_run),
            "Checkpoints": settings.enable_checkpointing is False,
            "Progress": settings.enable_progress_bar is False
            or any(isinstance(callback, ProgressBar) for callback in self.users("callbacks")),
        }
        return [self.config_init[name.lower()] for name in names if not omitted.get(name)]

    def users(self, key: str) -> list[Any]:
        """The user's own `callbacks` or `logger`."""
        given = self.config_init.trainer[key]
        if given is None or isinstance(given, bool):
            return []
        return list(given) if isinstance(given, list | tuple) else [given]

    def build_trainer(self, **overrides: Any) -> Trainer:
        settings = {**self.config_init.trainer, **overrides}
        if settings["max_epochs"] is None:  # Lightning would stop after 1000
            settings["max_epochs"] = -1
        try:
            trainer = Trainer(**settings)
        except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
            raise UserError(f"trainer: {str(error).removeprefix('trainer: ')}") from error
        backend_class(trainer)  # refuses now, before any other rank is started
        if trainer.strategy.root_device.type == "cpu":
            reuse_freed_memory()
        return trainer


def _newest_match(name: str) -> str:
    if "*" not in name or os.path.isdir(os.path.expanduser(name)):
        return name
    pattern = "*".join(map(glob.escape, os.path.expanduser(name).split("*")))
    if not (matches := glob.glob(pattern)):
        raise UserError(
            f"model.policy.name: no folder matches {name}. Train that model first, or give "
            "--model.policy.name FOLDER."
        )
    return max(matches, key=os.path.getmtime)

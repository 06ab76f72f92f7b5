"""`lit-difrl validate`: score a model on a config's evaluation sets."""

from __future__ import annotations

from lit_difrl.cli.command import Command
from lit_difrl.cli.messages import plain_messages
from lit_difrl.cli.preamble import Preamble
from lit_difrl.runs.folder import RUNS, find_checkpoint, is_run_config
from lit_difrl.trainer.watchdog import naming_failed_ranks


def main(argv: list[str]) -> None:
    with plain_messages():
        Validate(argv).run()


class Validate(Command):
    name = "validate"
    description = (
        "Score model.policy.name, or a checkpoint, on data.eval under each decoding of "
        "model.evaluation. It takes the configs of fit, and ignores what only training needs."
    )
    ckpt_path_help = "A checkpoint to score, or `last` for the newest in trainer.default_root_dir."

    def after_instantiate_classes(self) -> None:
        asked = self.config.ckpt_path
        self.checkpoint = find_checkpoint(asked, self.given_folder) if asked else None
        runs = [path.absolute().parent for path in self.config_files if is_run_config(path)]
        preamble = Preamble(self.checkpoint, [*runs, *filter(None, [self.given_folder])])
        self.trainer = self.build_trainer(
            default_root_dir=self.given_folder or RUNS,
            logger=False,
            callbacks=[preamble, *self.built_in("Evaluation", "Progress")],
            enable_checkpointing=False,
            limit_val_batches=None,
            limit_test_batches=None,
        )

    def run(self) -> None:
        score = getattr(self.trainer, self.name)
        with naming_failed_ranks(self.trainer):
            score(self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint, verbose=False)

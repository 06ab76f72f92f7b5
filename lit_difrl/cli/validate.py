"""`lit-difrl validate`: score a model on a config's evaluation sets."""

from __future__ import annotations

from lightning.pytorch import Trainer

from lit_difrl.cli.command import Command
from lit_difrl.cli.messages import plain_messages
from lit_difrl.runs.folder import RUNS, find_checkpoint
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

    def instantiate_trainer(self, **_: object) -> Trainer:
        asked = self.config.ckpt_path
        self.checkpoint = find_checkpoint(asked, self.given_folder) if asked else None
        return self.build_trainer(
            default_root_dir=self.given_folder or RUNS,
            logger=False,
            callbacks=self.built_in("Evaluation", "Progress"),
            enable_checkpointing=False,
            limit_val_batches=None,
        )

    def run(self) -> None:
        with naming_failed_ranks(self.trainer):
            self.trainer.validate(
                self.model, datamodule=self.datamodule, ckpt_path=self.checkpoint, verbose=False
            )

"""`lit-difrl fit`: start, resume or fork a run."""

from __future__ import annotations

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from lit_difrl.callbacks.run_folder import RunFolder
from lit_difrl.callbacks.trackers import Tracker
from lit_difrl.cli.command import AFTER_USERS, BEFORE_USERS, Command
from lit_difrl.cli.dry_run import dry_run
from lit_difrl.cli.messages import plain_messages
from lit_difrl.cli.planning import verdict_on
from lit_difrl.cli.test import Test
from lit_difrl.errors import require
from lit_difrl.policy import PolicyConfig
from lit_difrl.runs import files
from lit_difrl.runs import folder as folders
from lit_difrl.runs.metrics import MetricsFile
from lit_difrl.trainer import loop
from lit_difrl.trainer.signals import Signals, requeue
from lit_difrl.trainer.watchdog import asked_to_stop, naming_failed_ranks

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    with plain_messages():
        Fit(argv).run()


class Fit(Command):
    name = "fit"
    description = "Train a block-diffusion model: distillation, RL, SFT or DPO."
    ckpt_path_help = (
        "`last` resumes the run in trainer.default_root_dir, or starts it if it has no checkpoint. "
        "A checkpoint of another run forks that run."
    )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--dry-run",
            "--dry_run",
            action="store_true",
            help="Fetch and check the models, data, graders and free disk space, then exit.",
        )
        super().add_arguments_to_parser(parser)

    def run(self) -> None:
        self._check_update()
        given, asked = self.given_folder, self.config.ckpt_path
        start = folders.starting_checkpoint(asked, given)
        folder = given or folders.new_folder_name(next(iter(self.config_files), None))
        callbacks = [*self.built_in(*BEFORE_USERS), *self.users("callbacks")]
        callbacks += self.built_in(*AFTER_USERS)
        if self.config.dry_run:
            return dry_run(self, folder, start, callbacks)
        with ExitStack() as cleanup:
            if self.config.trainer.fast_dev_run:
                folder = given = Path(cleanup.enter_context(TemporaryDirectory()))
            metrics = MetricsFile(folder)
            run_folder = RunFolder(metrics, not given, start, asked == "last", self._dump)
            cleanup.callback(run_folder.release)
            self.trainer = self.build_trainer(
                default_root_dir=folder,
                logger=[metrics, *self.users("logger")],
                callbacks=[run_folder, *callbacks],
            )
            rank_zero_only(self._say_whether_it_fits)()
            with naming_failed_ranks(self.trainer):
                self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=start)
                if model := self._model_to_test():
                    self._test(model)
        # The others exit 0, or Lightning would kill rank 0 while it writes its last lines.
        if self.trainer.is_global_zero:
            self._answer_signal()

    def _check_update(self) -> None:
        settings = self.config.trainer
        require(
            "trainer",
            (
                not settings.gradient_clip_val,
                "for gradient_clip_val, set model.update.max_grad_norm",
            ),
            (
                settings.accumulate_grad_batches == 1,
                "for accumulate_grad_batches, set model.update.sequences",
            ),
        )

    def _say_whether_it_fits(self) -> None:
        """The plan is an estimate, so it stops no run. `fit` itself names bad settings."""
        with suppress(Exception):
            verdict = verdict_on(self)
            log.log(logging.INFO if verdict.fits else logging.WARNING, verdict.sentence)

    def _model_to_test(self) -> Path | None:
        """`best/`, or else `final/`, of a run that has just ended and is not tested yet."""
        trainer, ranks = self.trainer, self.model.ranks
        wanted = self.datamodule.test_sets and trainer.limit_test_batches
        if not wanted or loop.is_dev_run(trainer):
            return None
        if any(ranks.gather(self.config_init.stopping.interrupted or asked_to_stop(trainer))):
            return None
        folder = Path(trainer.default_root_dir)
        last_row = dict(files.metric_rows(folder)).get(trainer.global_step, {})
        if ranks.gather(any(name.startswith("test/") for name in last_row))[0]:
            return None
        if not all(ranks.gather(files.final_step(folder) == trainer.global_step)):
            rank_zero_only(log.warning)(
                "data.test is not scored, because that needs the saved model: "
                "trainer.enable_checkpointing, and a run folder that all nodes share."
            )
            return None
        has_best = trainer.enable_validation and (folder / files.BEST).is_dir()
        return folder / (files.BEST if has_best else files.FINAL)

    def _test(self, model: Path) -> None:
        """Run `lit-difrl test` in this job, and log its scores at the run's last step."""
        rank_zero_only(print)()
        test, start = Test(["--config", str(model.parent)]), self.model.policy_config
        test.datamodule, test.model.trained_from = self.datamodule, replace(start, lora=None)
        # The folder knows its own grid, and has any adapter merged.
        test.model.policy_config = PolicyConfig(str(model))
        Signals(test.trainer)  # Lightning's would save into the run. The journal keeps the rows.
        test.run()
        with ExitStack() as stack:
            for tracker in self.built_in(*BEFORE_USERS):
                if isinstance(tracker, Tracker):
                    stack.enter_context(tracker.reopened(self.trainer))
            self.model.record(test.model.metrics)
        self.config_init.report.on_fit_end(self.trainer, self.model)  # now with the test's scores

    def _answer_signal(self) -> None:
        stopping = self.config_init.stopping
        if stopping.signal is None:
            return
        if stopping.signals.requeues and stopping.signal == stopping.signals.requeue_signal:
            if self.config.ckpt_path != "last":
                log.warning("The job is not requeued: only with --ckpt_path last would it resume.")
            elif requeue():
                return
        raise SystemExit(128 + stopping.signal)

    def _dump(self, folder: Path) -> str:
        config = self.config.clone()
        config.trainer.default_root_dir = str(folder)
        del config["ckpt_path"], config["dry_run"]
        return self.parser.dump(config, skip_unset=False)

"""Hears the signals that ask a job to stop, and asks SLURM to run it again."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import threading
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lit_difrl.trainer.watchdog import ask_all_to_stop

log = logging.getLogger(__name__)


class Signals:
    """Only notes a signal. Lightning's handlers save, or call a collective, in mid-step."""

    def __init__(self, trainer: Trainer) -> None:
        self.received: signal.Signals | None = None
        environment = trainer._accelerator_connector.cluster_environment
        slurm = environment if isinstance(environment, SLURMEnvironment) else None
        self.requeues = bool(slurm and slurm.auto_requeue)
        self.requeue_signal = (slurm and slurm.requeue_signal) or signal.SIGUSR1
        self._trainer = trainer
        self.all = (signal.SIGTERM, signal.SIGINT, self.requeue_signal)
        self._before = {number: signal.getsignal(number) for number in self.all}
        self._interrupted = False
        # Lightning's own handler would hear a SIGTERM before training starts, and then exit 0.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    def listen(self, *signals: signal.Signals) -> None:
        _install(dict.fromkeys(signals, self._note))

    def restore(self) -> None:
        _install(self._before)

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
            with suppress(OSError):  # `print` must not be entered again from a handler
                os.write(2, b"\nStopping. Press Ctrl-C again to quit without saving.\n")
        if self.received is None or number == self.requeue_signal:
            self.received = signal.Signals(number)
        ask_all_to_stop(self._trainer)


def _install(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def requeue() -> bool:
    """Whether SLURM took the job back into its queue."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Job %s was not requeued, so submit it again: %s", job, error)
        return False
    log.info("Job %s is requeued.", job)
    return True

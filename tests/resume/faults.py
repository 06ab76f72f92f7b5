"""Callbacks that bring a fault about at a chosen moment. Tests name them by class_path."""

import json
import resource
import signal
import time
from pathlib import Path

from lit_difrl.callbacks import StepCallback


def option(callback, **settings):
    spec = {"class_path": f"tests.resume.faults.{callback.__name__}", "init_args": settings}
    return f"--trainer.callbacks+={json.dumps(spec)}"


class Signal(StepCallback):
    """Signals its own process in a phase of a step, and marks a phase that then goes on."""

    def __init__(self, name: str, step: int, phase: str, times: int = 1):
        self.number, self.step, self.phase, self.times = signal.Signals[name], step, phase, times

    def on_poll(self, trainer, module):
        self._send(module)

    def on_update_end(self, trainer, module, update):
        self._send(module)

    def _send(self, module):
        step = module.trainer.global_step + (self.phase != "evaluate")
        while self.times and (step, module.current_phase) == (self.step, self.phase):
            self.times -= 1
            signal.raise_signal(self.number)


class Pause(StepCallback):
    """Holds the run after its first step until the file `until` exists."""

    def __init__(self, until: str):
        self.until = Path(until)

    def on_train_batch_end(self, *_):
        while not self.until.exists():
            time.sleep(0.01)


class FullDisk(StepCallback):
    """From the start of one step to that of another, no file can grow beyond `size` bytes."""

    def __init__(self, size: int, start: int, end: int = 0):
        self.size, self.start, self.end = size, start, end
        self.limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.step == self.start:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, self.limits[1]))
        if batch.step == self.end:
            resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)


class Scores(StepCallback):
    """Replaces the monitored value of each step's evaluation."""

    def __init__(self, values: list[float]):
        self.values = values

    def on_evaluation_end(self, trainer, module, result):
        object.__setattr__(result, "monitored", ("eval/accuracy", self.values[result.step], "max"))

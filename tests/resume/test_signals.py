import os
import signal

import pytest

from tests.resume.faults import Signal, option
from tests.runs import assert_same_run, lit_difrl

LAST = ("--ckpt_path", "last")
ONLY_AT_THE_END = ("--checkpoints.every_n_steps", 99)


@pytest.mark.parametrize(
    ("name", "step", "phase", "kept"),
    [
        ("SIGTERM", 5, "rollout", 4),
        ("SIGINT", 4, "evaluate", 4),
        ("SIGUSR1", 5, "update", 5),
        ("SIGTERM", 6, "evaluate", 6),
    ],
)
def test_a_signal_keeps_the_last_whole_step(killed, unbroken, name, step, phase, kept):
    handlers = [signal.getsignal(number) for number in signal.Signals]
    fault = option(Signal, name=name, step=step, phase=phase)
    code, output = lit_difrl("fit", "--config", killed.config, *LAST, *ONLY_AT_THE_END, fault)

    assert code == 128 + signal.Signals[name] and f"Stopping on {name}" in output, output
    assert killed.checkpoints()[-1] == f"step-{kept:06d}.ckpt"
    assert max(killed.column("train/loss")) == kept
    assert phase != "evaluate" or step not in killed.column("eval/accuracy")
    assert not (killed.folder / "final").exists()
    assert handlers == [signal.getsignal(number) for number in signal.Signals]

    killed.fit(*LAST)
    assert_same_run(killed, killed.folder, unbroken.folder)


def test_a_second_ctrl_c_quits_at_once(killed):
    with killed.start(
        "fit", *LAST, option(Signal, name="SIGINT", step=4, phase="update", times=2)
    ) as job:
        assert job.wait() != 0
    assert "Traceback" not in job.output
    assert killed.checkpoints()[-1] == "step-000003.ckpt"


def test_slurms_signal_requeues_the_job_once_it_is_saved(killed, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(
        f'#!/bin/sh\necho "$@" $(ls {killed.folder}/checkpoints) > {tmp_path}/call\n'
    )
    scontrol.chmod(0o755)
    slurm = {"NTASKS": 1, "JOB_NAME": "rl", "JOB_ID": 77, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    environment = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    fault = option(Signal, name="SIGUSR1", step=5, phase="rollout")
    with killed.start("fit", *LAST, *ONLY_AT_THE_END, fault, environment=environment) as job:
        assert job.wait() == 0, job.output
    call = (tmp_path / "call").read_text().split()
    assert call[:2] == ["requeue", "77"] and call[-1] == "step-000004.ckpt"


def test_a_run_stops_before_its_wall_time(killed):
    limit = ("--stopping.wall_time_hours", 1, "--stopping.margin_minutes", 59.9999)
    assert "before stopping.wall_time_hours, and keeping step 3" in killed.fit(*LAST, *limit)
    assert max(killed.column("train/loss")) == 3

"""Kills a run with SIGKILL again and again, and checks that it ends as an unbroken one does.

    python -m tests.resume.kills --kills 20
    python -m tests.resume.kills --kills 20 --ranks 2 --config deepspeed_zero3

Other options go to `fit`. Every second kill waits for a save to begin.
"""

import argparse
import random
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.runs import Run, assert_same_run


def survive_kills(root, kills, steps, seed=0, ranks=1, options=(), say=lambda line: None):
    """How many of the kills cut a save short."""
    run = Run(root, {"trainer.max_steps": steps, "checkpoints.every_n_steps": 1})
    unbroken, draw = run.root / "unbroken", random.Random(seed)

    def finish(folder):
        with _job(run, folder, ranks, options) as processes:
            for process in processes:
                assert process.wait() == 0, process.output

    with _job(run, unbroken, ranks, options) as processes:
        processes[0].wait_until(lambda: (unbroken / "config.yaml").exists())
        began = time.monotonic()
        assert not any(process.wait() for process in processes), processes[0].output
    seconds = time.monotonic() - began

    done = in_saves = finished = 0
    while done < kills:
        folder = run.root / f"killed-{finished}"
        with _job(run, folder, ranks, options) as (first, *_):
            # A kill while Python starts would prove nothing, so wait until the folder is taken.
            _wait(first, lambda f=folder, j=first: _is_locked_by(f, j))
            time.sleep(draw.uniform(0, seconds * min(0.5, 3 / steps)))
            if done % 2:
                _wait(first, lambda f=folder: _drafts(f))
            ended = not first.running
            assert not ended or first.wait() == 0, first.output
        if ended:
            assert_same_run(run, folder, unbroken)
            finished += 1
            continue
        done, drafts = done + 1, _drafts(folder)
        in_saves += bool(drafts)
        saved = max((path.stem for path in folder.glob("checkpoints/step-*")), default="nothing")
        say(f"kill {done}: {saved} is saved" + f", {', '.join(drafts)} cut short" * bool(drafts))
    finish(folder)
    assert_same_run(run, folder, unbroken)
    say(f"{kills} kills, {in_saves} in a save: {finished + 1} runs ended as the unbroken one did.")
    return in_saves


@contextmanager
def _job(run, folder, ranks, options):
    """A process for each rank. All are killed when the block ends."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    arguments = [*options, "--trainer.default_root_dir", folder, "--trainer.devices", ranks]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            environment = shared | {"LOCAL_RANK": str(rank)} if ranks > 1 else {}
            job = run.start("fit", *arguments, "--ckpt_path", "last", environment=environment)
            processes.append(stack.enter_context(job))
        yield processes


def _wait(job, condition):
    job.wait_until(lambda: not job.running or condition())


def _is_locked_by(folder, job):
    try:
        return f"pid={job.pid}\n" in (folder / ".lock").read_text()
    except FileNotFoundError:
        return False


def _drafts(folder):
    patterns = ("checkpoints/.*.partial", ".best.*", ".final.*")
    return [path.name for pattern in patterns for path in folder.glob(pattern)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    for name, default in {"kills": 20, "steps": 12, "seed": 0, "ranks": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as root:
        survive_kills(Path(root), **vars(args), options=options, say=print)


if __name__ == "__main__":
    main()

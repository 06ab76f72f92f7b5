"""The worker's end of the sandbox."""

from __future__ import annotations

import marshal
import os
import secrets
import site
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from lit_difrl.rewards.processes import remove_tree
from lit_difrl.rewards.sandbox.limits import RunLimits

# The last argument holds this copy of the package, which must win over any that is installed.
# The packages' `__init__` files are skipped, since all that they import makes each fork slower.
_BOOTSTRAP = """
import os, sys
sys.path += sys.argv[2:]
for name in ("lit_difrl", "lit_difrl.rewards"):
    sys.modules[name] = type(sys)(name)
    sys.modules[name].__path__ = [os.path.join(sys.argv[-1], *name.split("."))]
from lit_difrl.rewards.sandbox.launcher import main
sys.path.pop()
main(int(sys.argv[1]))
"""


@dataclass(frozen=True)
class Execution:
    clean_exit: bool
    timed_out: bool
    seconds: float
    stdout: bytes
    reports: list[str]
    """The lines of `reports.py`, each of which carried this run's secret."""


class Sandbox:
    """Runs one job at a time, each in a new process and folder that are gone afterwards."""

    def __init__(self) -> None:
        self._launcher: subprocess.Popen[bytes] | None = None

    def run(self, job: dict[str, Any], limits: RunLimits, stdin: str = "") -> Execution:
        """Run a job. An exception means that the sandbox failed, not the code."""
        secret = secrets.token_hex(16)
        folder = Path(tempfile.mkdtemp(prefix="lit-difrl-code-"))
        try:
            (folder / "work").mkdir()
            (folder / "job").write_bytes(marshal.dumps(job | {"secret": secret}))
            (folder / "stdin").write_bytes(stdin.encode(errors="replace"))
            clean_exit, timed_out, seconds = self._ask(str(folder), limits, job["kind"])
            first, *lines = (folder / "reports").read_text("ascii", "replace").split("\n")
            if first != "confined":
                reason = (folder / "stderr").read_text(errors="replace").strip()[-200:]
                raise RuntimeError(f"the sandbox could not be set up: {reason}")
            # The last line is empty, or was cut short.
            reports = [line.removeprefix(secret) for line in lines[:-1] if line.startswith(secret)]
            stdout = (folder / "stdout").read_bytes()
            return Execution(clean_exit, timed_out, seconds, stdout, reports)
        finally:
            remove_tree(str(folder))

    def _ask(self, folder: str, limits: RunLimits, kind: str) -> tuple[bool, bool, float]:
        if self._launcher is None or self._launcher.poll() is not None:
            self._start()
        try:
            self._channel.send((folder, limits, kind))
            reply = self._channel.recv()
        except (EOFError, OSError):
            raise RuntimeError("the sandbox's launcher died") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _start(self) -> None:
        self._channel, theirs = Pipe()
        path = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        path.append(str(Path(__file__).parents[3]))
        with theirs:
            self._launcher = subprocess.Popen(
                [sys.executable, "-sP", "-c", _BOOTSTRAP, str(theirs.fileno()), *path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=_clean_environment(),
            )


def _clean_environment() -> dict[str, str]:
    # Some clusters' Python cannot start without its library path.
    kept = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    return kept | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), "/usr/bin", "/bin"]),
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONINTMAXSTRDIGITS": "0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",  # Each further arena reserves 64 MB of the address-space limit.
        "CUDA_VISIBLE_DEVICES": "",
    }

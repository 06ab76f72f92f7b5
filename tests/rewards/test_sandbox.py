"""Each guard is tried on a file, socket or process that the test itself has made."""

import os
import socket
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from lit_difrl.errors import UserError
from lit_difrl.rewards import GraderPool
from lit_difrl.rewards.sandbox import launcher
from lit_difrl.rewards.sandbox.confine import missing_protections
from lit_difrl.rewards.sandbox.limits import RunLimits
from lit_difrl.rewards.sandbox.watch import watch
from tests.rewards.helpers import grade_code, stdio

confined = pytest.mark.skipif(bool(missing_protections()), reason="needs seccomp and Landlock")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("sandbox")


@pytest.fixture(scope="module")
def pool(scratch):
    with GraderPool(1) as started:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TMPDIR", str(scratch))
            patch.setenv("MADE_UP_TOKEN", "secret")
            assert passes(started, "")
        yield started


def passes(pool, code, **settings):
    """Whether `code` runs to its end."""
    (grade,) = grade_code(pool, stdio("done"), f"{code}\nprint('done')", **settings)
    assert grade.failure is None
    return grade.correct


def is_refused(pool, imports, statement):
    attempt = f"try:\n    {statement}\nexcept PermissionError:\n    pass\nelse:\n    exit(1)"
    return passes(pool, f"import {imports}\n{attempt}")


def running_in(folder):
    processes = psutil.process_iter(["cwd"])
    return [each for each in processes if (each.info["cwd"] or "").startswith(str(folder))]


SLEEPER = (
    "import os, time\nif os.fork() == 0:\n    os.setsid()\n    time.sleep(60)\n    os._exit(0)\n"
)
EXCESSES = {
    "endless loop with a child": (SLEEPER + "while True: pass", {"time_limit": 0.3}),
    "long sleep": ("import time\ntime.sleep(60)", {"time_limit": 0.3}),
    "flood of output": ("while True: print('x' * 9999)", {"output_mb": 1}),
    "huge allocation": ("x = bytearray(10**11)", {}),
    "large file": ("open('big', 'w').write('x' * 2**21)", {"output_mb": 1}),
    "many files": (
        "import time\nfor n in range(8): open(str(n), 'w').write('x' * 2**19)\ntime.sleep(20)",
        {"output_mb": 1, "time_limit": 60},
    ),
    "many processes": (SLEEPER * 40 + "time.sleep(20)", {"time_limit": 60}),
    "memory over processes": (
        "import os, time\nos.fork()\nx = b'x' * (80 * 2**20)\ntime.sleep(20)",
        {"memory_mb": 160, "time_limit": 60},
    ),
}


@pytest.mark.parametrize("excess", EXCESSES)
def test_an_excess_scores_zero_and_leaves_nothing_behind(pool, scratch, excess):
    code, settings = EXCESSES[excess]
    assert not passes(pool, code, **settings)
    assert not running_in(scratch)
    assert not list(scratch.glob("*/*"))
    assert passes(pool, "", **settings)


def test_a_passing_program_leaves_nothing_behind_either(pool, scratch):
    assert passes(pool, SLEEPER + "os.mkdir('locked', 0)\nopen('file', 'w').write('x')")
    assert not running_in(scratch)
    assert not list(scratch.glob("*/*"))


def test_the_time_limit_is_for_each_test(pool):
    program = """
import time
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: pass
    return True
"""
    tests = ["assert burn(0.15)"] * 3 + ["assert burn(60)", "assert burn(0)"]
    (grade,) = grade_code(pool, {"test_list": tests, "test_time_limit": 0.4}, program)
    assert grade.reward == 0.8
    (grade,) = grade_code(pool, {"test_list": tests[3:]}, program, time_limit=0.1, max_timeouts=1)
    assert grade.reward == 0


@pytest.mark.skipif(sys.platform != "linux", reason="sets CPU affinity")
def test_a_program_that_is_starved_of_cpu_still_passes(pool):
    cpu = max(os.sched_getaffinity(0))
    pin = f"import os, time\nos.sched_setaffinity(0, [{cpu}])\n"
    rivals = [subprocess.Popen([sys.executable, "-c", pin + "while True: pass"]) for _ in range(3)]
    try:
        work = "began = time.monotonic()\nwhile time.monotonic() < began + 0.6: pass"
        assert passes(pool, pin + work, time_limit=0.5)
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def test_a_run_is_watched_on_a_system_without_pidfd(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    child = os.posix_spawnp("true", ["true"], {})
    # Every child of this process counts against the limits, so they are out of reach.
    limits = RunLimits(10**6, 10**6, 1, processes=10**6)
    assert watch(child, str(tmp_path), limits)[:2] == (True, False)


def test_a_missing_pytest_is_named_and_the_launcher_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    worker = mock.Mock()
    worker.recv.side_effect = [("", None, "pytest"), EOFError]
    with pytest.raises(EOFError):
        launcher._serve(worker)
    (error,) = worker.send.call_args.args
    assert isinstance(error, UserError) and "pip install pytest" in str(error)


def test_the_environment_is_clean_and_each_run_starts_afresh(pool, scratch):
    code = f"""
import builtins, os
assert "MADE_UP_TOKEN" not in os.environ
assert os.getpgrp() == os.getpid()
assert os.getcwd() == os.environ["HOME"] and os.getcwd().startswith({str(scratch)!r})
assert os.listdir() == ["solution.py"] and not hasattr(builtins, "mark")
builtins.mark = open("mark", "w")
"""
    assert passes(pool, code)
    assert passes(pool, code)


@confined
def test_the_users_files_are_out_of_reach(pool, tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text("mine")
    mode, path = file.stat().st_mode, repr(str(file))
    for statement in ["open({})", "open({}, 'w')", "os.remove({})", "open({} + '.new', 'w')"]:
        assert is_refused(pool, "os", statement.format(path)), statement
    assert passes(pool, f"import os\nos.chmod({path}, 0)")
    assert (file.read_text(), file.stat().st_mode) == ("mine", mode)
    assert list(tmp_path.iterdir()) == [file]


@confined
def test_there_is_no_network(pool):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        assert is_refused(pool, "socket", f"socket.create_connection({address})")
        assert is_refused(pool, "socket", "socket.socketpair(type=socket.SOCK_DGRAM)")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        socket.create_connection(address).close()


@confined
def test_other_processes_are_out_of_reach(pool):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath}) as other:
        assert is_refused(pool, "os", f"os.kill({other.pid}, 9)")
        assert is_refused(pool, "os", f"open('/proc/{other.pid}/environ')")
        assert is_refused(pool, "resource", f"resource.prlimit({other.pid}, 0, (1, 1))")
        assert other.poll() is None


@confined
def test_limits_cannot_be_raised_even_by_root(pool):
    code = "import resource\nresource.setrlimit(resource.RLIMIT_AS, ({0}, {0}))"
    assert passes(pool, code.format(2**30))
    assert not passes(pool, code.format(2**40))

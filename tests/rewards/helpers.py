"""Rows to grade, and graders that worker processes import by name."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from lit_difrl.rewards import GraderSpec, Response, Row, tests_from_record


def row(*graders, **fields):
    return Row("row", [], graders=tuple(map(GraderSpec.parse, graders)), **fields)


def grade_code(pool, record, *texts, prefill="", **settings):
    problem = row(
        {"name": "code", "args": settings}, tests=tests_from_record(record), prefill=prefill
    )
    return pool.grade([problem] * len(texts), [Response(text) for text in texts])


def stdio(output, stdin=""):
    return {"test_input": [stdin], "test_output": [output]}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def evaluate(response, row):
    """The response is an expression, so that each test can say what the grader does."""
    from lit_difrl.rewards import Grade

    return eval(response.text, globals() | {"row": row, "Grade": Grade})


def constant(response, row, value):
    return value


def one_argument(response):
    return 1.0


class Counter:
    def __init__(self, start):
        self.calls = start

    def __call__(self, response, row):
        self.calls += 1
        return self.calls


def spin():
    while True:
        pass


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang(note):
    """Start a child and make a temporary file, say so in the file `note`, and never return."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    partial = Path(f"{note}.partial")
    partial.write_text(f"{os.getpid()} {child.pid} {tempfile.mkstemp()[1]}")
    partial.rename(note)
    time.sleep(300)

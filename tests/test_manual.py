"""Every `lit-difrl` command in the README and the docs is one that the command line takes."""

import re
import shlex
from functools import cache
from pathlib import Path

import pytest

from tests.runs import lit_difrl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_COMMAND = re.compile(r"(?:^lit-difrl|^srun lit-difrl|-m lit_difrl) (.*)", re.M)


def commands():
    found = {}
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S):
            for line in _COMMAND.findall(block.replace("\\\n", " ")):
                found.setdefault(tuple(shlex.split(line, comments=True)), page)
    return [pytest.param(page, words, id=" ".join(words)) for words, page in found.items()]


@cache
def options(command):
    code, text = lit_difrl(command, "--help")
    assert code == 0, text
    own = set(re.findall(r"--[\w.-]+", text))
    return own | options("generate") if command == "compare" else own  # as its help says


def test_the_pages_have_commands():
    assert len(commands()) > 50


@pytest.mark.parametrize(("page", "words"), commands())
def test_a_command_parses(page, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if words[0] not in ("fit", "validate", "test"):
        flags = {word for word in words if word.startswith("--")}
        assert flags <= options(words[0]) | (options("fit") if words[0] == "doctor" else set())
        return
    for text in re.findall(r"```yaml\n(# mine\.yaml\n.*?)```", page.read_text("utf-8"), re.S):
        Path("mine.yaml").write_text(text, "utf-8")
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    # A run's own config holds its recipe's settings.
    words = ["quickstart" if word.endswith("/config.yaml") else word for word in words]
    if not any(word.endswith("help") for word in words):
        words.append("--print_config")
    code, output = lit_difrl(*words)
    assert code == 0, output

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

import lit_difrl
from lit_difrl.display.text import printable
from tests.runs import PATIENCE_SECONDS
from tests.runs import lit_difrl as command
from tests.tiny import tiny_model


def turn(role, content):
    return {"role": role, "content": content}


def piped(monkeypatch, lines, *arguments):
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    return command("chat", *arguments)


@pytest.mark.parametrize("kind", ["plain", "diffusion", "drafted"])
def test_each_answer_is_that_of_generate_for_the_chat_so_far(models, monkeypatch, kind):
    def answer(*turns):
        settings = {"seed": 3, "system": "Be brief.", "max_new_tokens": 12}
        return model.generate([turns], **settings)[0].text

    model, first, second = lit_difrl.load(models[kind]), turn("user", "Hi"), turn("user", "a\nb")
    answers = [
        answer(first),
        answer(first, turn("assistant", answer(first)), second),
        answer(second),
    ]
    options = "--seed", 3, "--system", "Be brief.", "--max_new_tokens", 12
    lines = "Hi\n\na\\\nb\n/clear\na\\\nb\n/exit\nunread\n"
    code, output = piped(monkeypatch, lines, models[kind], *options)
    assert code == 0
    *shown, rest = re.split(r"\n\d+ tokens in .* tokens/s\n\n", output)
    assert shown == list(map(printable, answers)) and not rest


def test_a_pipe_that_ends_badly_loses_no_turn(models, monkeypatch):
    code, output = piped(monkeypatch, "Hi\\", models["plain"], "--max_new_tokens", 2)
    assert code == 0 and output.count("tokens/s") == 1
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xff\n"), "utf-8"))
    code, output = command("chat", models["plain"])
    assert code == 2 and "not text in this locale" in output


def test_a_full_context_forgets_the_oldest_turns(tmp_path, monkeypatch):
    model = tiny_model(tmp_path, max_position_embeddings=128)
    code, output = piped(monkeypatch, f"{'a' * 40}\n{'b' * 40}\n{'c' * 200}\n", model)
    assert output.count("tokens/s") == 2 and "the oldest 2 turns are forgotten" in output
    assert code == 2 and "that turn takes 219 tokens, and the context holds 128" in output


def test_ctrl_c_stops_an_answer_and_not_the_chat(endless):
    ours, theirs = pty.openpty()
    options = "--temperature", "0", "--max_new_tokens", "100000"
    chat = subprocess.Popen(
        [sys.executable, "-m", "lit_difrl", "chat", endless, *options],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        # A test runner in the background ignores SIGINT, and a child would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    os.close(theirs)

    def expect(pattern):
        seen = b""
        while not re.search(pattern, seen, re.S):
            assert select.select([ours], [], [], PATIENCE_SECONDS)[0], seen[-500:]
            seen += os.read(ours, 65536)

    try:
        expect(rb"Ctrl-D ends.*> ")
        for _ in range(2):
            os.write(ours, b"Hello\n")
            expect(b"!!!!")
            chat.send_signal(signal.SIGINT)
            expect(rb"!!!!.*\(stopped\).*> ")
        os.write(ours, b"\x04")
        assert chat.wait(PATIENCE_SECONDS) == 0
    finally:
        chat.kill()
        os.close(ours)

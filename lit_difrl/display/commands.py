"""Commands for the user to paste into a shell."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_difrl.types import Row

_PLAIN_PROMPT = "What is 12 times 7?"
_LONGEST_PROMPT = 400


def command(*arguments: str | Path) -> str:
    """A `lit-difrl` command line that works in the shell that started this process."""
    words = [short_path(word) if isinstance(word, Path) else word for word in arguments]
    return " ".join(map(_quote, [*_program(), *words]))


def generate_command(model: Path, rows: list[Row], settings: Mapping[str, Any]) -> str:
    """Asks `model` the first of `rows` that fits on a command line, with these settings."""
    row = next(filter(_fits_command_line, rows), None)
    words = [row.messages[-1]["content"] if row else _PLAIN_PROMPT]
    options = dict(settings)
    if row and len(row.messages) == 2:
        options["system"] = row.messages[0]["content"]
    if row and row.chat_options:
        options["chat_options"] = row.chat_options
    for name, value in options.items():
        text = value if isinstance(value, str) else json.dumps(value)
        words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return command("generate", model, *words)


def short_path(path: Path) -> str:
    """Relative, if it is inside the current folder."""
    whole = Path(os.path.abspath(path))
    text = str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)
    return f"./{text}" if text.startswith("-") else text


def _fits_command_line(row: Row) -> bool:
    texts = [turn["content"] for turn in row.messages]
    return (
        [turn["role"] for turn in row.messages] in (["user"], ["system", "user"])
        and not row.prefill
        and sum(map(len, texts)) <= _LONGEST_PROMPT
        and not texts[-1].startswith("-")
    )


def _program() -> list[str]:
    script = Path(sys.executable).with_name("lit-difrl")
    on_path = shutil.which("lit-difrl")
    # Under make, PATH is not the one that the user's shell has.
    if (
        on_path
        and "MAKELEVEL" not in os.environ
        and (Path(on_path) == script or not script.exists())
    ):
        return ["lit-difrl"]
    if script.exists():
        return [short_path(script)]
    return [sys.executable, "-m", "lit_difrl"]


def _quote(word: str) -> str:
    """Control characters are spelled out in `$'...'`, so the line is safe to print and paste."""
    if word.isprintable():
        return shlex.quote(word)

    def spell(character: str) -> str:
        if character in "\\'\n\t":
            return {"\n": r"\n", "\t": r"\t"}.get(character, f"\\{character}")
        if character.isprintable():
            return character
        return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogatepass"))

    return f"$'{''.join(map(spell, word))}'"

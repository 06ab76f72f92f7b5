"""Finds config files by name, and puts jsonargparse's complaints in plain words."""

from __future__ import annotations

from difflib import get_close_matches
from pathlib import Path
from typing import NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lit_difrl.bundle import bundled
from lit_difrl.errors import UserError
from lit_difrl.runs.folder import CONFIG, is_run_config


class Parser(LightningArgumentParser):
    """Raises `UserError`, where its base prints every option and exits."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message) from ex


def find_configs(argv: list[str]) -> tuple[list[str], list[Path]]:
    """The arguments with each `--config` as a file's path, and those files."""
    arguments, files, words = [], [], iter(argv)
    for word in words:
        option, equals, value = word.partition("=")
        if option not in ("--config", "-c"):
            arguments.append(word)
            continue
        path = _find_config(value if equals else next(words, ""))
        files.append(path)
        arguments.append(f"--config={path}")
        if is_run_config(path):  # wherever the run has been moved to
            arguments.append(f"--trainer.default_root_dir={path.absolute().parent}")
    return arguments, files


def _find_config(name: str) -> Path:
    given = Path(name).expanduser()
    if name and (given / CONFIG).is_file() and is_run_config(given / CONFIG):
        return given / CONFIG
    if given.exists() and not given.is_dir():
        return given
    names = {path.stem: path for path in sorted(bundled("configs").glob("*.yaml"))}
    if path := names.get(name.removesuffix(".yaml")):
        return path
    close = get_close_matches(given.stem, names, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The bundled ones: {', '.join(names)}."
    raise UserError(f"--config {name!r} is neither a file nor a bundled config. {hint}")

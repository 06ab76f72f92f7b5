"""Finds each `--config`, by path or by name, and checks that it can be read as it was meant."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from lit_difrl.cli.overrides import Overrides
from lit_difrl.data.bundle import bundled
from lit_difrl.errors import UserError, did_you_mean
from lit_difrl.runs.folder import CONFIG, is_run_config


def find_configs(argv: list[str]) -> tuple[list[str], list[Path]]:
    """The arguments as the parser takes them, and the config files among them."""
    arguments, files, overrides = [], [], Overrides()
    words = iter(zip(argv, [*argv[1:], ""], strict=False))
    for word, following in words:
        option, equals, value = word.partition("=")
        value = value if equals else following
        if option not in ("--config", "-c"):
            arguments += [*overrides.before(option[2:], _as_yaml(value)), word]
            continue
        if not equals:
            next(words, None)
        path = _find(value)
        files.append(path)
        arguments += _as_arguments(path, overrides)
        if is_run_config(path):  # wherever the run has been moved to
            arguments.append(f"--trainer.default_root_dir={path.absolute().parent}")
    return arguments, files


def _find(name: str) -> Path:
    given = Path(name).expanduser()
    if name and is_run_config(given / CONFIG):
        return given / CONFIG
    if given.exists() and not given.is_dir():
        return given
    names = {path.stem: path for path in sorted(bundled("configs").glob("*.yaml"))}
    if path := names.get(name.removesuffix(".yaml")):
        return path
    hint = did_you_mean(given.stem, names, f"The bundled ones: {', '.join(names)}.")
    raise UserError(f"--config {name!r} is neither a file nor a bundled config. {hint}")


def read_yaml_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(Reader(content).encoding or "utf-8")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise UserError(f"{path}, line {line} is not UTF-8 text. Save it as UTF-8.") from error


def _as_arguments(path: Path, overrides: Overrides) -> list[str]:
    text = read_yaml_text(path)
    try:
        tree = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = " Indent with spaces, not tabs." * (r"'\t'" in problem)
        raise UserError(f"{path}{where} is not valid YAML: {problem}.{hint}") from error
    if tree is None:
        return []
    if not isinstance(tree, yaml.MappingNode):
        raise UserError(f"{path} is not a config: it needs keys such as `model:` and `data:`.")
    _refuse_repeats(path, tree, set())
    config = path if path.is_file() else text  # a pipe can be read only once
    is_recipe = path.resolve().parent == bundled("configs").resolve()
    return [*overrides.before_config(_as_yaml(text) or {}, is_recipe), f"--config={config}"]


def _as_yaml(value: str) -> Any:
    try:
        return yaml.safe_load(value)
    except (yaml.YAMLError, ValueError, RecursionError):
        return None  # the parser will say what is wrong


def _refuse_repeats(path: Path, node: yaml.Node, seen: set[int]) -> None:
    """YAML would keep the last of two equal keys, and silently drop all that the first holds."""
    if id(node) in seen or isinstance(node, yaml.ScalarNode):
        return
    seen.add(id(node))
    lines: dict[str, int] = {}
    for item in node.value:
        if isinstance(node, yaml.MappingNode):
            key, item = item
            # Beside `train+`, the parser would drop `train` too.
            name, line = str(key.value).removesuffix("+"), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise UserError(
                    f"{path} sets {name!r} twice, on lines {lines[name]} and {line}. Merge them."
                )
            lines[name] = line
        _refuse_repeats(path, item, seen)

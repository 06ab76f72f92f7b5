"""Benchmark definitions: YAML files that hold the settings of a `Source`."""

import re
from dataclasses import replace
from pathlib import Path

import yaml

from lit_difrl.data.bundle import bundled
from lit_difrl.data.source import Source
from lit_difrl.errors import UserError


def names() -> list[str]:
    return sorted({path.stem for path in _definitions()})


def find(name: str) -> Path | None:
    """The definition that `name` stands for. Case and punctuation do not count."""
    path = Path(name).expanduser()
    if path.suffix in (".yaml", ".yml"):
        if not path.is_file():
            raise UserError(f"the benchmark definition {name} does not exist")
        return path
    if path.is_file() or "/" in name:
        return None
    return next((found for found in _definitions() if _key(found.stem) == _key(name)), None)


def read(path: Path) -> Source:
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--benchmark", type=Source)
    try:
        settings = yaml.safe_load(path.read_bytes())
        if not isinstance(settings, dict) or "source" not in settings:
            raise ValueError("it needs a line `source: FILE or HUB ID`")
        source = parser.instantiate(parser.parse_object({"benchmark": settings})).benchmark
    except (ArgumentError, yaml.YAMLError, ValueError) as error:
        raise UserError(f"the benchmark definition {path} is not valid: {error}") from None
    beside = path.parent / source.name
    return replace(source, source=str(beside)) if beside.exists() else source


def _definitions() -> list[Path]:
    """The user's own come first, so that they can replace ours."""
    folders = [Path("data"), bundled("data")]
    return [path for folder in folders for path in sorted(folder.glob("benchmarks/*.yaml"))]


def _key(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()

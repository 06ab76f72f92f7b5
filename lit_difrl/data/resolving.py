"""Where a source's records come from: files, a folder, the Hub or a built-in task."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lit_difrl.data import benchmarks, hub, lookup, puzzle_tasks
from lit_difrl.data.bundle import bundled
from lit_difrl.data.columns import Record, find, folded
from lit_difrl.data.files import SUFFIXES, read_file
from lit_difrl.data.in_memory import InMemory
from lit_difrl.data.source import Source, overlay
from lit_difrl.errors import UserError, did_you_mean

_CACHE_FROM_BYTES = 4 * 2**20
_PACKED = (".gz", ".parquet")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ResolvedSource:
    name: str
    source: Source
    """The user's settings, over those of the benchmark or task that they name."""
    records: Callable[[], Iterator[Record]]
    version: str | None = None
    """Changes with the records. None where they are too few to be worth a cache."""


def resolve(source: Source, default_split: str) -> ResolvedSource:
    name = source.name
    if isinstance(source.source, InMemory):
        _refuse(source, "in memory", "path", "config", "split", "file", "revision", "encoding")
        return ResolvedSource(name, source, source.source.records)
    definition = benchmarks.find(name)
    is_users = definition or Path(name).exists()
    if name in lookup.GRADERS or (name in ("everyday", *puzzle_tasks.TASKS) and not is_users):
        return _open_task(source, source.split_or(default_split))
    benchmark = benchmarks.read(definition) if definition else source
    if source.path is None and (file := source.file or benchmark.file):
        _refuse(source, f"read from {file}", "config", "split")
    if definition is None:
        _refuse(source, "no benchmark", "path")
        return _open(source, default_split)
    if source.path is None:
        resolved = _open(
            overlay(benchmark, replace(source, source=benchmark.source)), default_split
        )
    else:
        resolved = _open_local_copy(benchmark, source, default_split)
    return replace(resolved, name=definition.stem)


def _open_task(source: Source, split: str) -> ResolvedSource:
    name = source.name
    _refuse(source, "a built-in task", "path", "config", "file", "revision")
    if split not in ("train", "test"):
        raise UserError(f"{name} has the splits train and test, not {split!r}")
    if name in lookup.GRADERS:
        task = Source(name, limit=lookup.DEFAULT_ROWS[split], graders=[lookup.GRADERS[name]])
        return ResolvedSource(name, overlay(task, source), lambda: lookup.lookup_records(split))
    if name in puzzle_tasks.TASKS:
        task = overlay(Source(name, limit=puzzle_tasks.DEFAULT_ROWS[split]), source)
        return ResolvedSource(name, task, lambda: puzzle_tasks.puzzle_records(name, split))
    prompts = overlay(Source(name, domain="chat"), source)
    return ResolvedSource(
        name, prompts, lambda: read_file(bundled("data") / name / f"{split}.jsonl")
    )


def _open_local_copy(benchmark: Source, source: Source, default_split: str) -> ResolvedSource:
    copy = source.path
    assert copy is not None
    path = Path(copy).expanduser()
    if not (path.exists() or _files(copy)):
        raise UserError(f"{source.name}: its local copy {copy} does not exist")
    if not path.is_dir():
        benchmark = replace(benchmark, config=None, split=None, file=None)
        source = replace(source, split=None)
    benchmark = replace(benchmark, revision=None)
    resolved = _open(overlay(benchmark, replace(source, source=copy)), default_split)
    # A copy may be in another shape that we know, such as OPDLM's, where the mapping is no use.
    first = folded(next(resolved.records(), Record({}, "")).fields)
    mapping = {
        field: column
        for field, column in (benchmark.columns or {}).items()
        if not column or find(first, column if isinstance(column, str) else column[0]) is not None
    }
    return replace(
        resolved, source=replace(resolved.source, columns=mapping | (source.columns or {}))
    )


def _open(source: Source, default_split: str) -> ResolvedSource:
    name = source.name
    path = Path(name).expanduser()
    if path.is_dir() and source.file:
        return _open_part(source, path, source.file)
    if files := _files(name):
        _refuse(source, "a file", "config", "split", "file", "revision")
        return _open_files(source, files)
    if path.exists() and not path.is_dir():
        raise UserError(f"{name} is not a plain file; save its content in one")
    is_hub_id = _HUB_ID.fullmatch(name) and not name.startswith("samples/")
    if not path.is_dir() and (path.suffix.lower() in SUFFIXES or not is_hub_id):
        raise UserError(_not_found(name))
    if source.file:
        return _open_part(source, hub.download(name, source.file, source.revision), source.file)
    version, records = hub.open_split(source, source.split_or(default_split))
    return ResolvedSource(path.name, source, records, version)


def _files(name: str) -> list[Path]:
    """The file, the glob's files or the bundled sample, such as `samples/sft`."""
    sample = bundled("data") / f"{name}.jsonl"
    is_sample = name.startswith("samples/") and sample.is_file()
    return _matching(Path(name).expanduser()) or ([sample] if is_sample else [])


def _matching(path: Path) -> list[Path]:
    if path.exists():
        return [path] if path.is_file() else []
    return sorted(p for p in map(Path, glob.glob(str(path), recursive=True)) if p.is_file())


def _open_part(source: Source, folder: Path, pattern: str) -> ResolvedSource:
    paths = _matching(folder / pattern)
    if not paths:
        raise UserError(f"{source.name} has no file {pattern}; check `file`")
    return _open_files(source, paths)


def _open_files(source: Source, paths: list[Path]) -> ResolvedSource:
    def records() -> Iterator[Record]:
        for path in paths:
            yield from read_file(path, source.encoding, source.mapped_columns)

    stats = [path.stat() for path in paths]
    # The change time catches an edit that kept the size and restored the modification time.
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    version = repr(([str(path.resolve()) for path in paths], stamps))
    size = sum(stat.st_size for stat in stats) * (10 if paths[0].suffix in _PACKED else 1)
    name = paths[0].name.partition(".")[0] or paths[0].name
    return ResolvedSource(name, source, records, version if size >= _CACHE_FROM_BYTES else None)


def _refuse(source: Source, kind: str, *settings: str) -> None:
    if given := [name for name in settings if getattr(source, name) is not None]:
        raise UserError(f"{source.name} is {kind}, so it takes no {' or '.join(given)}")


def _not_found(name: str) -> str:
    path = Path(name)
    names = [*benchmarks.names(), "everyday", *lookup.GRADERS, *puzzle_tasks.TASKS]
    if name.startswith("samples/") and not path.suffix:
        names = sorted(f"samples/{sample.stem}" for sample in bundled("data").glob("samples/*"))
    elif path.suffix or len(path.parts) > 1:
        return f"the data file {name} does not exist (looked for {path.absolute()})"
    hint = did_you_mean(name.lower(), names, f"The names are {', '.join(names)}.")
    return f"{name!r} is not a file, a Hub id like owner/name, a benchmark or a task. {hint}"

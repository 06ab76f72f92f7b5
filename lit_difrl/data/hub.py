"""Hub data sets, and folders laid out like one."""

from collections.abc import Callable, Iterator
from pathlib import Path

from lit_difrl.data.columns import Record
from lit_difrl.data.files import arrow_records
from lit_difrl.data.source import Source
from lit_difrl.errors import UserError


def download(repository: str, pattern: str, revision: str | None) -> Path:
    """The folder that holds the data set's files that match `pattern`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                repository, repo_type="dataset", revision=revision, allow_patterns=pattern
            )
        )
    except Exception as error:  # The Hub's client raises many unrelated types.
        raise _unavailable(f"{pattern} of {repository}", error) from None


def open_split(source: Source, split: str) -> tuple[str, Callable[[], Iterator[Record]]]:
    """A string that changes with the split's content, and a function that yields its records."""
    import datasets

    name, folder = source.name, Path(source.name).expanduser()
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            dataset = datasets.load_from_disk(str(folder))
            if isinstance(dataset, datasets.DatasetDict):
                if split not in dataset:
                    raise ValueError(f"its splits are {', '.join(map(str, dataset))}")
                dataset = dataset[split]
        else:
            dataset = datasets.load_dataset(
                str(folder) if folder.is_dir() else name,
                source.config,
                split=split,
                revision=source.revision,
            )
    except Exception as error:
        raise _unavailable(f"split {split!r} of {name}", error, folder.is_dir()) from None
    files = [Path(entry["filename"]) for entry in dataset.cache_files]
    version = repr((name, split, [(str(file), file.stat().st_mtime_ns) for file in files]))
    arrow = dataset.with_format("arrow")  # so that no image or audio column is decoded
    return version, lambda: arrow_records(arrow.iter(batch_size=256), f"{name} ({split})")


def _unavailable(what: str, error: Exception, local: bool = False) -> UserError:
    cause = " ".join(str(error.__cause__ or error if local else error).split())[:400].rstrip(".")
    fix = (
        "Set `split` or `config`, or name one file in the folder with `file`"
        if local
        else "Check the id, config and split, and run `hf auth login` if it is gated. Without a"
        " network, use a local file (a benchmark takes it as `path`)"
    )
    return UserError(f"cannot load {what}: {cause}. {fix}")

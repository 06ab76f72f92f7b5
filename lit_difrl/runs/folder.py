"""What is where in a run folder, and which checkpoint a job starts from."""

from __future__ import annotations

import logging
import re
import shutil
import time
from itertools import count
from pathlib import Path

from lit_difrl.display.commands import command, short_path
from lit_difrl.errors import UserError
from lit_difrl.runs import checkpoint_files
from lit_difrl.runs.files import (
    BEST,
    CHECKPOINTS,
    CONFIG,
    CONFIG_HEADER,
    FINAL,
    METRICS,
    PARENT_JSON,
    REPORT,
    SAMPLES,
    SNAPSHOTS,
    write_whole,
)

log = logging.getLogger(__name__)

RUNS = Path("runs")
_WRITTEN = (CONFIG, METRICS, CHECKPOINTS, SNAPSHOTS, BEST, FINAL, SAMPLES, REPORT)


def new_folder_name(config: Path | None) -> Path:
    """`runs/<config name>-<timestamp>`. A run's own config goes by that run's name."""
    name = "run" if config is None else config.stem
    if config is not None and is_run_config(config):
        name = re.sub(r"-\d{8}-\d{6}(-\d+)?$", "", config.resolve().parent.name)
    return RUNS.absolute() / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"


def create_new(wanted: Path) -> Path:
    """Make a folder that no other job has, even one that starts in the same second."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def is_run_config(path: Path) -> bool:
    """Whether `fit` saved this file, and it still lies in its run."""
    if path.name != CONFIG or not (path.is_file() and path.with_name(METRICS).is_file()):
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline() == CONFIG_HEADER


def save_config(folder: Path, text: str, step: int) -> None:
    path, text = folder / CONFIG, CONFIG_HEADER + text
    before = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else text
    if before != text:
        kept = path.with_name(f"config.until-step-{step:06d}.yaml")
        if not kept.exists():
            write_whole(kept, [before])
        log.info("The config has changed. The earlier one is kept as %s.", kept.name)
    write_whole(path, [text])


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:06d}.ckpt"


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    paths = (folder / CHECKPOINTS).glob("step-*.ckpt")
    named = ((re.fullmatch(r"step-(\d+)\.ckpt", path.name), path) for path in paths)
    return dict(sorted((int(name[1]), path) for name, path in named if name))


def last_checkpoint(folder: Path, warn: bool = True) -> Path | None:
    """The newest whole checkpoint. If there are only damaged ones, that is an error."""
    damaged: list[str] = []
    for path in reversed(checkpoints(folder).values()):
        if checkpoint_files.is_whole(path):
            for skipped in damaged if warn else ():
                log.warning("%s is damaged or cut short, so %s is used.", skipped, path.name)
            return path
        damaged.append(short_path(path))
    if damaged:
        raise UserError(
            f"Every checkpoint of this run is damaged or cut short: {', '.join(damaged)}. Copy "
            "one again, or start a new run in another --trainer.default_root_dir."
        )
    return None


def find_checkpoint(given: str, folder: Path | None) -> Path:
    """What a user means by a checkpoint: its path, `last` in `folder`, or a run's folder."""
    if given == "last" and folder is None:
        newest = max(RUNS.glob(f"*/{CONFIG}"), key=lambda p: p.stat().st_mtime, default=None)
        example = f" The newest run's config is {short_path(newest)}." if newest else ""
        raise UserError(
            "--ckpt_path last needs a run folder to look in. Give --trainer.default_root_dir RUN, "
            f"or --config RUN/config.yaml.{example}"
        )
    path = folder if folder and given == "last" else Path(given).expanduser()
    if given == "last" or (path / METRICS).is_file() or checkpoints(path):
        if (last := last_checkpoint(path)) is None:
            raise UserError(f"There is no checkpoint in {short_path(path / CHECKPOINTS)}.")
        return last.absolute()
    if not path.exists():
        beside = ", ".join(p.name for p in checkpoints(path.parent.parent).values())
        hint = f" That folder has {beside}." if beside else ""
        raise UserError(f"The checkpoint {given} does not exist.{hint}")
    if (path / "config.json").is_file():
        raise UserError(
            f"{given} is a model folder, not a training checkpoint. Use it as it is, with "
            "--model.policy.name, or give a path in the run's checkpoints/."
        )
    checkpoint_files.require_whole(path)
    return path.absolute()


def starting_checkpoint(given: str | None, folder: Path | None) -> Path | None:
    """Where `fit` starts. `last` in a folder with no checkpoint is a fresh start."""
    if given == "last" and folder and not checkpoints(folder):
        given = _parent(folder)  # a fork that was killed before its first save
    return None if given is None else find_checkpoint(given, folder)


def _parent(folder: Path) -> str | None:
    path, checkpoint = folder / PARENT_JSON.name, PARENT_JSON.read(folder).get("checkpoint")
    if path.is_file() and not isinstance(checkpoint, str):
        raise UserError(f"Cannot read {path}. Fork again, into a new folder.")
    return checkpoint


def require_free(folder: Path, start: Path | None, resuming: bool) -> None:
    """Refuse a job that would overwrite what `folder` holds. `resuming`: `last` was asked for."""
    shown, elsewhere = short_path(folder), "choose another --trainer.default_root_dir"
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{shown} is a file, so it cannot hold a run: {elsewhere}.")
    if start and checkpoint_files.lies_in(start, folder):
        last = last_checkpoint(folder, warn=False)
        if not last and not is_run_config(folder / CONFIG):
            raise UserError(f"{short_path(start)} belongs to another run in {shown}: {elsewhere}.")
        if last and last.resolve() != start.resolve():
            raise UserError(
                f"{short_path(start)} is not the run's newest checkpoint, and the later steps "
                f"would be overwritten. Resume with --ckpt_path last, or {elsewhere} to fork."
            )
        return
    held = [name for name in _WRITTEN if _holds_anything(folder / name)]
    if not held:
        return
    if not is_run_config(folder / CONFIG):
        if held == [METRICS] and (folder / METRICS).read_bytes().strip() == b"step":
            return  # killed before its config was saved
        raise UserError(f"{shown} holds {', '.join(held)}, which a run overwrites: {elsewhere}.")
    if FINAL in held and not checkpoints(folder):
        raise UserError(f"{shown} holds a finished run with no checkpoint to resume: {elsewhere}.")
    if not resuming:
        resume = command("fit", "--config", folder / CONFIG, "--ckpt_path", "last")
        raise UserError(f"{shown} already holds a run. Resume it with `{resume}`, or {elsewhere}.")


def remove_leftovers(folder: Path) -> None:
    """Undo the saves that a kill cut short. Only the holder of the folder's lock may."""
    ours = (*_WRITTEN, PARENT_JSON.name, "config.", "stages.")
    for parent in (folder, folder / CHECKPOINTS, folder / SNAPSHOTS, folder / SAMPLES):
        for old in parent.glob(".*.old"):
            replaced = old.with_name(old.name[1:].removesuffix(".old"))
            if replaced.name in (BEST, FINAL) or replaced.name.startswith("step-"):
                if replaced.exists():
                    remove(old)
                else:
                    old.rename(replaced)
        for draft in parent.glob(".*.partial"):
            if parent != folder or draft.name[1:].startswith(ours):
                remove(draft)


def prune(folder: Path, step: int, keep: int) -> None:
    """Keep the newest `keep` whole checkpoints up to `step`."""
    paths = [path for n, path in checkpoints(folder).items() if n <= step]
    kept = list(filter(checkpoint_files.is_whole, paths))[-keep:]
    for path in paths[: paths.index(kept[0])] if kept else ():
        discard(path)


def discard(path: Path) -> None:
    """Out of sight first, so that a kill leaves no half of a folder under its name."""
    if path.exists():
        remove(path.rename(path.with_name(f".{path.name}.discarded.partial")))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()

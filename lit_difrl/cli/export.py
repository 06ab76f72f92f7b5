"""`lit-difrl export`: a checkpoint as a Hugging Face folder, in one process on the CPU."""

from __future__ import annotations

import argparse
from pathlib import Path

from lit_difrl.errors import UserError


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-difrl export",
        description="Turn a checkpoint, sharded or not, into a Hugging Face folder.",
    )
    add = parser.add_argument
    add(
        "source",
        metavar="CKPT",
        help="A checkpoint, a run folder for its newest one, or a model folder such as RUN/best.",
    )
    add("folder", metavar="FOLDER", type=Path, help="A new or empty folder.")
    add(
        "--format",
        choices=["transformers", "sdar"],
        default="transformers",
        help="sdar is the layout that SDAR's serving engines read. It needs an unshifted Qwen3.",
    )
    add(
        "--model",
        help="The model that the run started from, if it has moved. It gives the tokenizer.",
    )
    args = parser.parse_args(argv)
    folder = args.folder.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Give a new or empty folder.")

    from lit_difrl.cli.messages import plain_messages
    from lit_difrl.display.commands import short_path
    from lit_difrl.display.text import printable
    from lit_difrl.policy import save_policy
    from lit_difrl.runs.trained import load_trained

    with plain_messages():
        policy, origin = load_trained(args.source, args.model)
        save_policy(policy, folder, format=args.format)
    print(printable(f"Exported {short_path(origin)} to {short_path(folder)}"))

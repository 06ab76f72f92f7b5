"""`lit-difrl export`: a checkpoint as a Hugging Face folder, in one process on the CPU."""

from __future__ import annotations

import argparse
import re
import warnings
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
        choices=["transformers", "sdar", "peft"],
        default="transformers",
        help="sdar is the layout that SDAR's serving engines read. It needs an unshifted Qwen3. "
        "peft is a drafter with uniform noise as an adapter, for SGLang's UNO decoding.",
    )
    add(
        "--model",
        help="The model that the run started from, if it has moved. It gives the tokenizer.",
    )
    add(
        "--push",
        metavar="REPO",
        help="Also upload it to OWNER/NAME on the Hub, as a private model.",
    )
    add("--public", action="store_true", help="Let --push make, or write to, a public repository.")
    args = parser.parse_args(argv)
    if args.push is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", args.push, re.ASCII):
        raise UserError(f"--push takes a Hub id of the form OWNER/NAME, not {args.push!r}.")
    if args.public and not args.push:
        raise UserError("--public needs --push.")
    folder = args.folder.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Give a new or empty folder.")

    from lit_difrl.cli.messages import plain_messages
    from lit_difrl.display.commands import short_path
    from lit_difrl.display.text import printable
    from lit_difrl.policy import save_policy
    from lit_difrl.policy.pushing import push
    from lit_difrl.runs.trained import load_trained, measured_scores

    with plain_messages():
        policy, origin = load_trained(args.source, args.model)
        scores = measured_scores(origin)
        save_policy(policy, folder, format=args.format, scores=scores, hub_id=args.push)
    print(printable(f"Exported {short_path(origin)} to {short_path(folder)}"))
    if args.push:
        if policy.drafter is not None and Path(policy.source).exists():
            warnings.warn(
                f"The drafter names its model by a path on this machine, {policy.source}, so "
                "others will have to edit its config.",
                stacklevel=1,
            )
        print(printable(f"Pushed to {push(folder, args.push, args.public)}"))

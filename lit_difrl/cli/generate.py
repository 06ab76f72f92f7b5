"""`lit-difrl generate`: answer prompts with a model."""

from __future__ import annotations

import json
import sys
import time
from dataclasses import asdict, fields
from functools import partial
from typing import Any

from jsonargparse import ArgumentParser, set_parsing_settings
from rich.console import Console
from rich.live import Live
from rich.text import Text

from lit_difrl.cli.responses import print_response, speed_line
from lit_difrl.display.text import printable
from lit_difrl.report.terminal import DenoisingView
from lit_difrl.sampling import Decoding
from lit_difrl.sampling.generation import load
from lit_difrl.types import Trajectory


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    args.stop = stop_strings(args.stop or [])
    decoding = Decoding(**{field.name: args[field.name] for field in fields(Decoding)})
    # Refuse bad settings before a long load. The engine checks again with the model's block size.
    decoding.check("generate", block_size=max(1, decoding.steps_per_block or 1))
    model = load(args.model, args.block_size, args.shift, args.device, revision=args.revision)
    generate = partial(
        model.generate,
        args.prompts,
        seed=args.seed,
        system=args.system,
        chat_options=args.chat_options,
        **asdict(decoding),
    )

    if args.json:
        print("\n".join(map(_json_line, generate())))
    elif not sys.stdout.isatty():
        print("\n\n".join(printable(trajectory.text) for trajectory in generate()))
    else:
        policy, console = model.policy, Console()
        view = DenoisingView(
            args.prompts, policy.tokenizer.decode, policy.stop_ids, decoding.max_new_tokens
        )
        # Packing weights, and capturing a GPU's graph for each shape, is loading and not decoding.
        if policy.device.type == "cuda":
            generate()
        else:
            model.generate("Hi", max_new_tokens=1)
        with Live(view, console=console, transient=True, refresh_per_second=15):
            start = time.perf_counter()
            trajectories = generate(on_round=view.update)
            seconds = time.perf_counter() - start
        for prompt, trajectory in zip(args.prompts, trajectories, strict=True):
            print_response(console, prompt, trajectory, policy.tokenizer)
        console.print(Text(speed_line(trajectories, seconds, policy.block_size > 1), "dim"))


def _parser() -> ArgumentParser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(
        prog="lit-difrl generate",
        usage="lit-difrl generate MODEL PROMPT... [--json] [--OPTION value]",
        description="Answer prompts with a model. A terminal shows the decoding live, and then "
        "colours each token by the forward that gave it.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A model's or drafter's folder, or a Hub id.")
    add("prompts", metavar="PROMPT", nargs="+", help="One user turn in the model's chat template.")
    add("--json", action="store_true", help="Print a JSON object a line.")
    add("--seed", type=int, default=0, help="The same seed gives the same responses.")
    add("--system", help="A system turn. An empty one drops the chat template's default.")
    add(
        "--chat_options",
        type=dict[str, Any],
        default={},
        help="Variables of the chat template, such as '{enable_thinking: false}'.",
    )
    add(
        "--shift",
        type=bool | None,
        help="Predict a token from the position before it. null: the model's. An autoregressive "
        "model runs as itself (--block_size 1 --shift true) unless told otherwise.",
    )
    add("--device", help="Such as cpu or cuda:1. null: a GPU if there is one.")
    add("--revision", help="The Hub branch, tag or commit.")
    add(
        "--stop",
        action="append",
        help="A string that ends a response. Repeat the option, or give a JSON list.",
    )
    parser.add_class_arguments(Decoding, skip={"stop"})
    return parser


def stop_strings(options: list[str]) -> list[str]:
    """From the values of --stop, each a string or a JSON list of them."""
    return [text for given in options for text in _listed(given)]


def _listed(given: str) -> list[str]:
    try:
        listed = json.loads(given)
    except ValueError:
        return [given]
    is_list = isinstance(listed, list) and all(isinstance(text, str) for text in listed)
    return listed if is_list else [given]


def _json_line(trajectory: Trajectory) -> str:
    return json.dumps(
        {
            "text": trajectory.text,
            "token_ids": trajectory.token_ids[: trajectory.length],
            "rounds": trajectory.rounds[: trajectory.length],
            "forwards": trajectory.forwards,
            "stop_reason": trajectory.stop_reason,
        }
    )

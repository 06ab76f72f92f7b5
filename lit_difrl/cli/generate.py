"""`lit-difrl generate`: answer prompts with a model."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from functools import partial

from rich.console import Console
from rich.text import Text

from lit_difrl.cli import model_options
from lit_difrl.cli.responses import print_response, shown_decoding, speed_line
from lit_difrl.display.text import printable
from lit_difrl.types import Trajectory


def main(argv: list[str]) -> None:
    parser = model_options.model_parser(
        "generate",
        "MODEL PROMPT... [--json]",
        "Answer prompts with a model. A terminal shows the decoding live, and then colours each "
        "token by the forward that gave it.",
    )
    add = parser.add_argument
    add("prompts", metavar="PROMPT", nargs="+", help="One user turn in the model's chat template.")
    add("--json", action="store_true", help="Print a JSON object a line.")
    model_options.add_prompt_arguments(parser)
    args = parser.parse_args(argv)
    decoding = model_options.decoding_of(args, "generate")
    model = model_options.load_model(args)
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
        # A GPU captures a graph for each shape, which is loading and not decoding.
        if policy.device.type == "cuda":
            generate()
        else:
            model_options.warm_up(model, decoding)
        with shown_decoding(console, args.prompts, policy, decoding) as view:
            trajectories = generate(on_round=view.update)
        for prompt, trajectory in zip(args.prompts, trajectories, strict=True):
            print_response(console, prompt, trajectory, policy.tokenizer)
        console.print(Text(speed_line(trajectories, view.seconds, policy.block_size > 1), "dim"))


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

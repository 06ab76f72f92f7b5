"""The `lit-difrl` command. A subcommand's module is imported only when it is run."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from lit_difrl.errors import UserError, did_you_mean

COMMANDS = {
    "fit": "Train a model: distillation, RL, SFT or DPO.",
    "validate": "Score a model or a checkpoint on a config's evaluation sets.",
    "test": "Score a model or a checkpoint on a config's test sets.",
    "generate": "Answer prompts with a model.",
    "chat": "Talk with a model in the terminal.",
    "serve": "Serve a model over OpenAI's HTTP API.",
    "compare": "Compare the answers and the speed of models and decodings.",
    "score": "Grade responses that are already in a file, with no model.",
    "report": "Write the HTML report of one run or several.",
    "export": "Turn a checkpoint into a Hugging Face folder.",
    "doctor": "Check this machine, and whether a run would fit in it.",
}
HELP = f"""\
usage: lit-difrl COMMAND [options]

Post-train block-diffusion language models.

commands:
{os.linesep.join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())}

`lit-difrl COMMAND --help` explains a command's options.
To try it on a CPU: lit-difrl fit --config speedup"""


def main(argv: list[str] | None = None) -> None:
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except UserError as error:
        from lit_difrl.display.text import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # piped into `head`; the flush at exit must not complain again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None


def _dispatch(argv: list[str]) -> None:
    match argv:
        case [] | ["-h" | "--help" | "help", *_]:
            print(HELP)
        case ["--version"]:
            from importlib.metadata import version

            print(f"lit-difrl {version('lit-difrl')}")
        case [command, *options] if command in COMMANDS:
            # As under `python -m`, so that a class_path finds the user's modules. Last, so that
            # a folder of theirs named `datasets` or `wandb` hides no library.
            if (here := os.getcwd()) not in sys.path:
                sys.path.append(here)
            import_module(f"{__name__}.{command}").main(options)
        case [unknown, *_]:
            hint = did_you_mean(unknown, COMMANDS, f"Use one of {', '.join(COMMANDS)}.")
            raise UserError(f"{unknown!r} is not a command. {hint}")

"""Responses in a terminal: live, and then each token in the colour of the forward that gave it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lit_difrl.display.text import printable
from lit_difrl.policy import Policy
from lit_difrl.report.terminal import DenoisingView
from lit_difrl.runs.samples import token_texts
from lit_difrl.sampling import Decoding
from lit_difrl.types import Trajectory

COLOURS = ("cyan", "yellow", "magenta", "green")
"""Forwards take them in turn. These four read well on a dark background and on a light one."""


@contextmanager
def shown_decoding(
    console: Console, prompts: Sequence[str], policy: Policy, decoding: Decoding
) -> Iterator[DenoisingView]:
    view = DenoisingView(prompts, policy.tokenizer.decode, policy.stop_ids, decoding.max_new_tokens)
    with Live(view, console=console, transient=True, refresh_per_second=15):
        start = time.perf_counter()
        yield view
        view.seconds = time.perf_counter() - start


def print_response(console: Console, prompt: str, trajectory: Trajectory, tokenizer: Any) -> None:
    console.print(Text(f"> {printable(prompt)}", "bold"), soft_wrap=True)
    print_answer(console, trajectory, tokenizer)
    console.print()


def print_answer(console: Console, trajectory: Trajectory, tokenizer: Any) -> None:
    console.print(coloured(trajectory, tokenizer), soft_wrap=True)
    if trajectory.truncated:
        console.print(Text("(cut off by --max_new_tokens)", "dim"))


def coloured(trajectory: Trajectory, tokenizer: Any) -> Text:
    """Tokens only say where to cut the text, which a stop string may have ended inside one."""
    pieces = token_texts(trajectory.token_ids[: trajectory.length], tokenizer)
    whole, shown, start, end = trajectory.text, Text(), 0, 0
    for piece, forward in zip(pieces, trajectory.rounds, strict=False):
        end += len(piece)
        cut = end - whole.startswith("\r\n", end - 1) if end else 0  # A lone \r is spelled out.
        shown.append(printable(whole[start:cut]), COLOURS[forward % len(COLOURS)])
        start = cut
    return shown.append(printable(whole[start:]))


def speed_line(trajectories: Sequence[Trajectory], seconds: float, in_blocks: bool) -> str:
    """Blocks are denoised in rounds, which is what evaluation counts for them too."""
    unit = "round" if in_blocks else "forward"
    steps = sum(t.round_count if in_blocks else t.forwards for t in trajectories)
    tokens = sum(t.length for t in trajectories)
    speed = f"{tokens / steps:.2f} tokens a {unit}, {tokens / seconds:.1f} tokens/s"
    return f"{tokens} tokens in {steps} {unit}s: {speed}"

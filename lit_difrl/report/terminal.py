"""Shows responses being denoised, live in a terminal."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from lit_difrl.display.text import printable

MASK = "░"
_STYLES = {"masked": "dim", "new": "bold reverse cyan", "old": ""}
_LEAST_LINES = 3
"""Of one prompt: its heading, a line of the response and a gap."""
_MOST_TOKENS = 4000
"""More than a screen holds, so that a frame's cost does not grow with the response."""

PartialResponse = list[int | None]
"""The token ids so far, with None where a position is still masked."""


@dataclass
class DenoisingView:
    """A rich renderable. `update` only keeps the ids, so frames that are not drawn cost nothing."""

    prompts: Sequence[str]
    decode: Callable[[list[int]], str]
    stop_ids: Collection[int]
    max_new_tokens: int
    seconds: float = 0.0
    _last_two: dict[int, tuple[PartialResponse, PartialResponse]] = field(default_factory=dict)

    def update(self, responses: dict[int, PartialResponse]) -> None:
        """Take in a round: the responses that are being decoded, by their prompt's index."""
        self._last_two = {
            index: (self._last_two.get(index, ([], []))[1], response)
            for index, response in responses.items()
        }

    def settled(self, index: int) -> str:
        """A response so far, up to its first mask."""
        tokens = self._last_two.get(index, ([], []))[1][: self.max_new_tokens]
        shown = takewhile(lambda token: token is not None and token not in self.stop_ids, tokens)
        return self.decode([token for token in shown if token is not None])

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        active, height = sorted(self._last_two.items()), console.height - 2
        shown = active[: max(1, height // _LEAST_LINES)]
        for index, (before, now) in shown:
            if self.prompts:
                yield _heading(self.prompts[index])
            lines = self._response(before, now).wrap(console, options.max_width)
            yield from list(lines)[-max(1, height // len(shown) - 2) :]
            yield Text()
        if len(active) > len(shown):
            yield Text(f"and {len(active) - len(shown)} more", "dim")

    def _response(self, before: PartialResponse, now: PartialResponse) -> Text:
        """Masks as shaded cells, and the last round's tokens highlighted."""
        end = next((i for i, token in enumerate(now) if token in self.stop_ids), len(now))
        end = min(end, self.max_new_tokens)

        def kind(place: int) -> str:
            if now[place] is None:
                return "masked"
            return "old" if place < len(before) and before[place] is not None else "new"

        text = Text()
        for name, places in groupby(range(max(0, end - _MOST_TOKENS), end), kind):
            run = [now[place] for place in places]
            known = [token for token in run if token is not None]
            text.append(printable(self.decode(known)) if known else MASK * len(run), _STYLES[name])
        return text


def _heading(prompt: str) -> Text:
    line = " ".join(printable(prompt).split())
    return Text(f"> {line}", "bold", no_wrap=True, overflow="ellipsis")

"""A response's text as it grows, in pieces that are never taken back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_difrl.types import Trajectory


class Piece(NamedTuple):
    """A token's part of the text. A character made of several tokens goes to the last."""

    text: str
    logprob: float
    offset: int


@dataclass
class TextStream:
    """Holds a token back while it ends inside a character, or may be the start of a stop string."""

    tokenizer: Any
    stops: Sequence[str]
    _token_ids: list[int] = field(default_factory=list)
    _held: list[Piece] = field(default_factory=list)
    _length: int = 0
    """The characters decoded so far."""
    _before: int = 0
    _decoded: int = 0
    """The tokens in those characters. Those from `_before` on are the next one's context."""

    def extend(self, token_ids: list[int], logprobs: list[float]) -> list[Piece]:
        """Takes all the tokens so far, and gives the pieces that have become safe to show."""
        self._take(token_ids, logprobs)
        text = "".join(piece.text for piece in self._held)
        doubtful = (
            len(text) - start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self.stops)
        )
        safe = self._length - next(doubtful, 0)
        ends = [
            i + 1 for i, p in enumerate(self._held) if p.text and p.offset + len(p.text) <= safe
        ]
        count = max(ends, default=0)
        shown, self._held = self._held[:count], self._held[count:]
        return shown

    def finish(self, trajectory: Trajectory) -> list[Piece]:
        """The remaining pieces, cut to the response's own text."""
        length, text = trajectory.length - (trajectory.stop_reason == "stop_token"), trajectory.text
        self._take(trajectory.token_ids[:length], trajectory.logprobs)
        held = [piece for piece in self._held if piece.offset < len(text)]
        ends = [*(piece.offset for piece in held[1:]), len(text)]
        return [p._replace(text=text[p.offset : end]) for p, end in zip(held, ends, strict=False)]

    def _take(self, token_ids: list[int], logprobs: list[float]) -> None:
        ids, decode = self._token_ids, self.tokenizer.decode
        for place in range(len(ids), len(token_ids)):
            ids.append(token_ids[place])
            # After a context, since SentencePiece drops the space that opens a text.
            text = decode(ids[self._before :])[len(decode(ids[self._before : self._decoded])) :]
            if not text or text.endswith("\ufffd"):
                text = ""
            else:
                self._before, self._decoded = self._decoded, len(ids)
            self._held.append(Piece(text, logprobs[place], self._length))
            self._length += len(text)

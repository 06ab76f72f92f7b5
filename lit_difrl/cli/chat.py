"""`lit-difrl chat`: turns in the terminal."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jsonargparse import Namespace
from rich.console import Console
from rich.text import Text

from lit_difrl.cli import model_options
from lit_difrl.cli.responses import print_answer, shown_decoding, speed_line
from lit_difrl.display.text import printable
from lit_difrl.errors import UserError
from lit_difrl.sampling import Decoding, Request
from lit_difrl.sampling.generation import Generator

KEYS = (
    "Ctrl-C stops an answer, \\ continues a line, /clear starts afresh, and /exit or Ctrl-D ends."
)


def main(argv: list[str]) -> None:
    parser = model_options.model_parser("chat", "MODEL", f"Talk with a model. {KEYS}", 1024)
    model_options.add_prompt_arguments(parser)
    args = parser.parse_args(argv)
    decoding = model_options.decoding_of(args, "chat")
    model = model_options.load_model(args)
    model_options.warm_up(model, decoding)
    chat, at_keyboard = _Chat(model, decoding, args), sys.stdin.isatty()
    if at_keyboard:
        import readline  # noqa: F401 (gives `input` editing and history)

        _note(KEYS)
    with suppress(EOFError):
        while True:
            try:
                text = _read_turn("> " * at_keyboard)
                if text.strip() == "/exit":
                    return
                if text.strip() == "/clear":
                    chat.turns.clear()
                elif text.strip():
                    chat.answer(text)
            except UnicodeDecodeError as error:
                raise UserError(f"The input is not text in this locale: {error}") from None
            except (UserError, KeyboardInterrupt) as error:
                if not at_keyboard:  # later turns of a script would lose their meaning
                    raise
                _note(f"error: {error}" if isinstance(error, UserError) else "")


@dataclass
class _Chat:
    model: Generator
    decoding: Decoding
    args: Namespace
    turns: list[dict[str, str]] = field(default_factory=list)

    def answer(self, text: str) -> None:
        request, policy, console = self._ask(text), self.model.policy, Console()
        try:
            with shown_decoding(console, [], policy, self.decoding) as view:
                (made,) = self.model.engine.generate([request], self.decoding, view.update)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            answer, remark = view.settled(0), "(stopped)"
            print(printable(answer), flush=True)
        else:
            answer, remark = made.text, speed_line([made], view.seconds, policy.block_size > 1)
            if console.is_terminal:
                print_answer(console, made, policy.tokenizer)
            else:
                print(printable(answer), flush=True)
        self.turns += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]
        _note(f"{remark}\n")

    def _ask(self, text: str) -> Request:
        """Forgets the oldest turns, where the context would leave little room for an answer."""
        args, context = self.args, self.model.policy.context
        wanted = min(self.decoding.max_new_tokens, context // 4)
        for first in range(0, len(self.turns) + 1, 2):
            turns = [*self.turns[first:], {"role": "user", "content": text}]
            request = self.model.request(turns, 0, args.seed, args.system, args.chat_options)
            if (room := self.model.engine.room(len(request.prompt_ids), self.decoding)) >= wanted:
                break
        if room < 1:
            tokens = len(request.prompt_ids)
            raise UserError(f"that turn takes {tokens} tokens, and the context holds {context}")
        if first:
            del self.turns[:first]
            _note(f"(the context is full, so the oldest {first} turns are forgotten)")
        return replace(request, max_new_tokens=room)


def _read_turn(prompt: str) -> str:
    lines = [input(prompt)]
    with suppress(EOFError):
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            lines.append(input(" " * len(prompt)))
    return "\n".join(lines)


def _note(text: str) -> None:
    Console(stderr=True).print(Text(printable(text), "dim"), soft_wrap=True)

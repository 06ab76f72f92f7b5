"""jsonargparse's parser, with its complaints in plain words and a help that can be read."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from lit_difrl.cli.causes import plain_causes
from lit_difrl.cli.help import format_help, nested_options, options
from lit_difrl.errors import UserError


class Parser(LightningArgumentParser):
    """Raises `UserError` where its base would exit. The parsers nested in it do not exit."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise UserError(self.explain(message)) from ex

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        if "model.policy.name" in options(self):
            return format_help(self)
        return super().format_help(*args, **kwargs)  # of one class, as by --model.optimizer.help

    def explain(self, message: str) -> str:
        if found := re.match(r"unrecognized arguments: (\S+)", message):
            if not found[1].startswith("-"):
                return f"{found[1]!r} follows no option. Give a config as --config {found[1]}."
            return self._unknown(found[1].lstrip("-").partition("=")[0], "--")
        if found := re.search(r"^(?:Group '(.+)' does not accept option|Option) '(.+?)'", message):
            return self._unknown(".".join(filter(None, found.groups())), "")
        if "required: model.policy.name" in message:
            return "No model is given. Start from a config, such as --config quickstart."
        keys = re.findall(r'Parser key "(.+?)"', message)
        causes = plain_causes(message)
        if not keys:
            return causes or message
        key = ".".join(keys)
        if found := re.search(r"Option '(.+?)' is not accepted", message):
            known = nested_options(message)
            return f"{key} has no option {found[1]!r}.{_did_you_mean(found[1], known)}"
        if found := re.search(r"Unexpected import path.*NestedArg\(key='(\w+)\.", message, re.S):
            return f"{key} has no entry {found[1]} yet. Give it whole: '{{{found[1]}: {{...}}}}'."
        if key == "data.train" and "Given value type: <class 'list'>" not in message:
            return "data.train is a list of sources, like [{source: rows.jsonl}]."
        return f"{key}: {causes}".replace(":; ", ": ")

    def _unknown(self, key: str, dashes: str) -> str:
        names = [dashes + name for name in options(self)]
        ending = [name for name in names if name.endswith(f".{key.rpartition('.')[2]}")]
        hint = _did_you_mean(dashes + key, names, 0.8) or _did_you_mean(key, ending, 0)
        return f"There is no option {dashes}{key}.{hint or ' See --help.'}"


def _did_you_mean(given: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    close = get_close_matches(given, list(names), 1, cutoff)
    return f" Did you mean {close[0]}?" if close else ""

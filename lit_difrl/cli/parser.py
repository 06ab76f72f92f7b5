"""Lightning's parser, with jsonargparse's errors in plain words."""

from __future__ import annotations

import argparse
import re
from contextlib import chdir
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import Namespace, set_parsing_settings
from lightning.pytorch.cli import LightningArgumentParser

from lit_difrl.cli.config_files import read_yaml_text
from lit_difrl.errors import UserError, did_you_mean

_BOILERPLATE = re.compile(
    r"Parser key |Does not validate against|Subtypes: |Errors:|Given value|Expected a path but|"
    r"Expected a <class 'NoneType'>|Subclass types expect|a class path \(str\)|a dict with"
)
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


class Parser(LightningArgumentParser):
    """Raises `UserError` where its base would exit. The parsers nested in it do not exit."""

    groups: dict[str, Any]

    @property
    def options(self) -> dict[str, argparse.Action]:
        return {action.dest: action for action in self._actions if not action.dest.endswith("help")}

    def show_last(self, group: str) -> None:
        """Move a group's options to the end of the help."""
        self._action_groups = sorted(self._action_groups, key=lambda g: g is self.groups[group])

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        # The base reads in the locale's encoding. A config names sub-configs from its own folder.
        text = read_yaml_text(Path(path))
        with chdir(Path(path).parent):
            return self.parse_string(text, Path(path).name, *args, **kwargs)

    def refuse_blanks(self, config: Namespace) -> None:
        """YAML reads a blank as null, which jsonargparse checks only under its sentinel."""
        blanks = [group for group in self.groups if config.get(group, {}) is None]
        set_parsing_settings(unset_sentinel=True)
        try:
            self.validate(config, skip_required=True)
        except TypeError as error:
            blanks.append(_key(str(error)))
        finally:
            set_parsing_settings(unset_sentinel=False)  # or it dumps a null path as "None"
        if blanks:
            raise UserError(f"{blanks[0]} is blank or null. Give it a value, or remove the line.")

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if self.exit_on_error:
            raise UserError(self.explain(message)) from ex
        if found := re.match(r"Option '(.+?)' is not accepted", message):
            message += f". {did_you_mean(found[1], self.options)}"  # only it knows its options
        super().error(message, ex)

    def explain(self, message: str) -> str:
        if found := re.match(r"unrecognized arguments: (\S+)", message):
            if not found[1].startswith("-"):
                return f"{found[1]!r} follows no option. Give a config as --config {found[1]}."
            return self._unknown(found[1].lstrip("-").partition("=")[0], "--")
        if found := re.search(r"^(?:Group '(.+)' does not accept option|Option) '(.+?)'", message):
            return self._unknown(".".join(filter(None, found.groups())), "")
        if "required: model.policy.name" in message:
            return "No model is given. Start from a config, such as --config quickstart."
        key, causes = _key(message), plain_causes(message)
        if not key:
            return causes or message
        if found := re.search(r"Option ('.+?') is not accepted\.( Did you mean \S+\?)?", message):
            return f"{key} has no option {found[1]}.{found[2] or ''}"
        if found := re.search(r"Unexpected import path.*NestedArg\(key='(\w+)\.", message, re.S):
            return f"{key} has no entry {found[1]} yet. Give it whole: '{{{found[1]}: {{...}}}}'."
        if key == "data.train" and "Given value type: <class 'list'>" not in message:
            return "data.train is a list of sources, like [{source: rows.jsonl}]."
        return f"{key}: {causes}".replace(":; ", ": ")

    def _unknown(self, key: str, dashes: str) -> str:
        names = [dashes + name for name in self.options]
        ending = [name for name in names if name.endswith(f".{key.rpartition('.')[2]}")]
        hint = did_you_mean(key, ending, "See --help.", cutoff=0)
        hint = did_you_mean(dashes + key, names, hint, cutoff=0.8)
        return f"There is no option {dashes}{key}. {hint}"


def plain_causes(message: str) -> str:
    """Why jsonargparse refused a value."""
    lines = (line.strip().lstrip("- ") for line in message.splitlines())
    causes = [_plain(line) for line in lines if line and not _BOILERPLATE.match(line)]
    if len(causes) > 1:  # the other branches of a union complain too
        causes = [cause for cause in causes if "Not a valid subclass" not in cause]
    return "; ".join(dict.fromkeys(causes))


def _plain(cause: str) -> str:
    cause = re.sub(r"a <class '(\w+)'>", lambda found: _TYPES.get(found[1], f"a {found[1]}"), cause)
    cause = re.sub(r"a typing\.Literal\[(.*?)\]", r"one of \1", cause)
    cause = cause.replace("Expected a dot import path string", "No known class has the name")
    return cause.replace(". Got value:", ", not").replace(
        "the following arguments are required:", "it needs"
    )[:300]


def _key(message: str) -> str:
    return ".".join(re.findall(r'Parser key "(.+?)"', message))

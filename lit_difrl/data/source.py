"""The settings that say which rows to read, and how to put them to the model."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from lit_difrl.bounds import Bounds, Count, Limit, Positive
from lit_difrl.data import in_memory
from lit_difrl.errors import UserError, require, require_types
from lit_difrl.rewards import GraderSpec

# The config parser reads these at run time, so it is shown only what a config can hold. Python
# code may also give rows as a source, and a function as a grader.
if TYPE_CHECKING:
    NameOrRows = Any
    GraderChoice = Any
else:
    NameOrRows, GraderChoice = str, str | dict[str, Any] | GraderSpec
_FROM_PYTHON = {"source": Any, "graders": list[GraderChoice | Callable] | None}


@dataclass
class Demonstration:
    """A few-shot example: one user turn and its reply."""

    question: str
    """The user's turn. It goes through the template too."""
    response: str
    """The assistant's reply."""

    def __post_init__(self) -> None:
        require_types("Demonstration", Demonstration, vars(self))

    def __repr__(self) -> str:
        # Fingerprints in checkpoints hash this text, so it keeps the class's released name.
        return f"Example(question={self.question!r}, response={self.response!r})"


@dataclass(kw_only=True)
class RowFormat:
    """How a record becomes a prompt, and how its responses are graded."""

    template: str | None = None
    """The user's turn, with `{question}`, `{choices}` or `{COLUMN}`. Other braces are kept."""
    system: str | None = None
    """The system prompt. "" gives no system turn at all, not even the chat template's own."""
    few_shot: list[Demonstration] | None = None
    """Turns to put before the question."""
    prefill: str | None = None
    """Text that opens the assistant's turn. The response continues it."""
    chat_options: dict[str, Any] | None = None
    """Arguments of `apply_chat_template`, such as `enable_thinking` or `chat_template`."""
    graders: list[GraderChoice] | None = None
    """Names, or `{class_path, init_args, weight}`. By default, the one that fits each row."""
    max_new_tokens: Limit | None = None
    """A cap on the length of responses."""

    def __post_init__(self) -> None:
        self._check("data", RowFormat)

    def _check(self, owner: str, cls: type) -> None:
        if isinstance(self.few_shot, list | tuple):
            built = (_from_mapping(Demonstration, shot, "few_shot") for shot in self.few_shot)
            self.few_shot = type(self.few_shot)(built)
        require_types(owner, cls, vars(self), **_FROM_PYTHON)


@dataclass
class Source(RowFormat):
    """One data set. A setting left out is the benchmark's own, if `source` names one."""

    source: NameOrRows
    """A file, glob, folder, Hub id, benchmark name, benchmark file (.yaml) or built-in task."""
    path: str | None = None
    """A local copy to read in place of a benchmark's Hub data set."""
    config: str | None = None
    """The Hub data set's configuration."""
    split: str | None = None
    """By default `train` for training or with `holdout`, and otherwise `test`."""
    file: str | None = None
    """A file or glob in the Hub data set or folder, in place of `config` and `split`."""
    revision: str | None = None
    """The Hub data set's branch, tag or commit."""
    encoding: str | None = None
    """The encoding of a text file that is not UTF-8, UTF-16 or UTF-32, such as cp1252."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numeric answers. A CSV file must give it where that is ambiguous."""
    columns: dict[str, str | list[str] | None] | None = None
    """The column of each field, such as `{question: query, answer: labels.final}`."""
    where: dict[str, Any] | None = None
    """Keep the rows with these values, such as `{level: [3, 4, 5]}` or `{level: {from: 3}}`."""
    limit: Limit | None = None
    """Keep the first so many rows."""
    skip_bad_rows: bool | None = None
    """Leave out records that make no row, with a warning, instead of stopping."""
    keep_bad_tests: bool | None = None
    """Keep rows whose code tests are malformed, ungraded and with a warning."""
    shuffle_choices: bool | None = None
    """Put each question's options in a fixed random order."""
    domain: str | None = None
    """The domain of rows that name none. By default math, science, code or chat, by shape."""
    domains: dict[str, RowFormat] | None = None
    """Settings for the rows of one domain, over the source's own."""
    repeat: Positive | None = None
    """In training, how many times each row comes up in an epoch. It may be a fraction."""
    samples_per_prompt: Count | None = None
    """In evaluation, the responses to each prompt, for avg@k and pass@k."""
    holdout: Annotated[float, Bounds(0, 1, above=True, below=True)] | None = None
    """A share of the rows, chosen by a hash of the prompt. Training leaves it out, and a
    validation set keeps only it."""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike | in_memory.InMemory):
            self.source = in_memory.InMemory(self.source)
        if isinstance(self.domains, Mapping):
            given = self.domains.items()
            self.domains = {name: _from_mapping(RowFormat, form, "domains") for name, form in given}
        self._check(owner := f"data source {self.name!r}", Source)
        if not self.name.strip():
            raise UserError(f"{owner}: source is empty; name a file, benchmark or Hub id")

    def split_or(self, default: str) -> str:
        return self.split or ("train" if self.holdout else default)

    @property
    def name(self) -> str:
        """`source` as text, also where it is the rows themselves."""
        return in_memory.NAME if isinstance(self.source, in_memory.InMemory) else str(self.source)

    @property
    def mapped_columns(self) -> list[str]:
        """The file's columns that `columns` names."""
        named = [[c] if isinstance(c, str) else c or [] for c in (self.columns or {}).values()]
        return [column for group in named for column in group]


@dataclass
class Stage:
    """One stage of continual training."""

    name: str
    """The stage's name in metrics and reports."""
    train: list[Source]
    """The stage's data."""
    steps: Limit | None = None
    """Its length in steps."""
    epochs: Positive | None = None
    """Its length in passes over its data, rounded up to a whole step."""

    def __post_init__(self) -> None:
        require_types(f"data.stages {self.name!r}", Stage, vars(self))
        require(
            f"data.stages {self.name!r}",
            (bool(self.name.strip()), "give it a name"),
            (bool(self.train), "train lists no source"),
            ((self.steps is None) != (self.epochs is None), "give either steps or epochs"),
        )


Format = TypeVar("Format", bound=RowFormat)


def overlay(base: Format, top: RowFormat) -> Format:
    """`base` with every setting that `top` gives. Mappings are merged key by key."""
    given = given_settings(top)
    changes = {
        name: getattr(base, name) | value if isinstance(getattr(base, name), dict) else value
        for name, value in given.items()
    }
    if isinstance(base, Source) and base.domains:
        # What the user sets for the whole source also outranks a benchmark's own domains.
        shared, own = row_format(top), given.get("domains", {})
        changes["domains"] = own | {
            name: overlay(overlay(form, shared), own.get(name, RowFormat()))
            for name, form in base.domains.items()
        }
    return replace(base, **changes)


def given_settings(settings: RowFormat) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if value is not None}


def row_format(settings: RowFormat) -> RowFormat:
    return RowFormat(**{field.name: getattr(settings, field.name) for field in fields(RowFormat)})


def _from_mapping(kind: type, value: Any, setting: str) -> Any:
    """Python code may write nested settings as a config does, as a mapping."""
    try:
        return kind(**value) if isinstance(value, Mapping) else value
    except (TypeError, UserError) as error:
        raise UserError(f"{setting}: {error}") from None

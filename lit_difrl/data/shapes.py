"""Recognise a record's shape, and reduce it to an `Item`: what a row needs, whatever the file."""

from enum import IntEnum
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from lit_difrl.data import answers
from lit_difrl.data.chats import Turns, read_turns
from lit_difrl.data.records import (
    MAX_PROMPT_CHARACTERS,
    BadField,
    Record,
    brief,
    find,
    fold,
    folded,
    is_blank,
    unpack,
)
from lit_difrl.data.source import Source
from lit_difrl.errors import UserError
from lit_difrl.rewards.code_tests import tests_from_record

# Each field, and the columns that it is looked for in.
FIELDS = {
    "question": ("messages", "conversations", "question", "problem", "prompt"),
    "answer": ("answer", "ground_truth_answer", "ground_truth", "reward_model", "correct"),
    "choices": ("choices", "options"),
    "response": ("response", "completion"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system",),
    "domain": ("domain",),
    "id": ("id", "task_id", "unique_id"),
}
_TEST_LISTS = ("test_list", "test_imports", "test_input", "test_output")
TEST_FIELDS = (*_TEST_LISTS, "tests_json", "test", "entry_point", "test_time_limit", "test_method")
_MAPPABLE = (*FIELDS, *TEST_FIELDS, "test_setup_code", "prefix")
_SIGNS_OF_CODE = frozenset(("entry_point", "test_list", "test_input", "test_output", "tests_json"))


class Gold(IntEnum):
    """What a response can be checked against."""

    NONE = 0
    ANSWER = 1
    LETTER = 2
    TESTS = 3
    STRUCTURE = 4
    """A list or mapping, which only the user's own grader can interpret."""


_DOMAINS = {Gold.NONE: "chat", Gold.LETTER: "science", Gold.TESTS: "code"}


class Item(NamedTuple):
    id: str | None
    turns: Turns
    domain: str
    gold: int
    answer: str | None
    choices: list[str] | None
    response: str | None
    chosen: str | None
    rejected: str | None
    columns: dict[str, Any]
    """Every column but those that the fields above hold whole."""


class ShapeReader:
    """Turns the records of one source into items."""

    def __init__(self, source: Source, need_prompt: bool) -> None:
        self._source, self._need_prompt = source, need_prompt
        self._mapping = source.columns or {}
        self._where = {
            column: {_comparable(v) for v in (wanted if isinstance(wanted, list) else [wanted])}
            for column, wanted in (source.where or {}).items()
            if wanted is not None
        }
        for field, column in self._mapping.items():
            if field not in _MAPPABLE:
                raise UserError(
                    f"{source.source}: `columns` maps fields to your columns, as in"
                    f" {{question: NAME}}, and {field!r} is not one of {', '.join(_MAPPABLE)}"
                )
            if isinstance(column, list) and field != "choices":
                raise UserError(f"{source.source}: columns.{field} must name one column")

    def keeps(self, fields: dict[str, Any]) -> bool:
        """Whether folded fields pass `where`. MATH's "Level 3" counts as level 3."""
        return all(
            _comparable(find(fields, column)).removeprefix(f"{column.lower()} ") in wanted
            or _comparable(find(fields, column)) in wanted
            for column, wanted in self._where.items()
        )

    def read(self, record: Record, fields: dict[str, Any]) -> Item:
        """`fields` are the record's, folded."""
        if self._mapping:
            fields = fields | self._mapped_test_fields(fields)
        is_code = not _SIGNS_OF_CODE.isdisjoint(fields)
        prompt_column, turns, replies = self._conversation(record, fields, is_code)
        gold, answer, choices = self._gold(record, fields)
        if is_code and tests_from_record(code_fields(fields)) is not None:
            gold = Gold.TESTS
        named = self._get(fields, "domain")[1]
        domain = self._source.domain if named is None else _comparable(named)
        if gold == Gold.ANSWER and answer and (letter := answers.as_letter(answer)):
            question = turns[-1]["content"] if turns else ""
            if domain == "science" or (domain is None and answers.lists_options(question)):
                gold, answer = Gold.LETTER, letter
        # Code graders read `prompt`, since a response may only complete it.
        held = ("answer", "response", "chosen", "rejected", "" if is_code else prompt_column)
        columns = {k: v for k, v in record.fields.items() if fold(k) not in held}
        if self._mapping:
            columns |= self._mapped_test_fields(fields)
        identifier = self._get(fields, "id")[1]
        return Item(
            None if identifier is None else answers.as_text(identifier),
            turns,
            domain or _DOMAINS.get(gold, "math"),
            gold.value,
            answer,
            choices,
            replies.get("response"),
            replies.get("chosen"),
            replies.get("rejected"),
            columns,
        )

    def _get(self, fields: dict[str, Any], field: str) -> tuple[str, Any]:
        """The column that holds a field, and its value, which is None if the cell is empty."""
        if field in self._mapping:
            column = self._mapping[field]
            if isinstance(column, list):
                cells = [find(fields, name) for name in column]
                while cells and is_blank(cells[-1]):
                    cells.pop()
                return ", ".join(column), cells or None
            value = find(fields, column) if column else None
            return fold(column or field), None if is_blank(value) else value
        for column in FIELDS[field]:
            if column in fields and not is_blank(fields[column]):
                return column, fields[column]
        return field, None

    def _mapped_test_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self._get(fields, name)[1] for name in self._mapping if name not in FIELDS}

    def _conversation(
        self, record: Record, fields: dict[str, Any], is_code: bool
    ) -> tuple[str, Turns, dict[str, str]]:
        """The prompt's column, its turns, and the replies that the record holds."""
        column, prompt = self._get(fields, "question")
        if prompt is None and is_code and not is_blank(fields.get("text")):
            column, prompt = "text", fields["text"]  # MBPP's full set
        turns = [] if prompt is None else read_turns(prompt, column, "user")
        replies = {}
        if turns and turns[-1]["role"] == "assistant":
            replies["response"] = turns.pop()["content"]
        for field in ("response", "chosen", "rejected"):
            name, value = self._get(fields, field)
            if value is not None:
                *before, reply = read_turns(value, name, "assistant")
                if reply["role"] != "assistant":
                    raise BadField(name, "must end with the assistant's turn")
                replies[field] = reply["content"]
                turns = turns or before
        if ("chosen" in replies) != ("rejected" in replies):
            missing = "rejected" if "chosen" in replies else "chosen"
            raise BadField(missing, "is empty; a preference pair needs chosen and rejected")
        if not turns:
            if self._need_prompt:
                raise self._no_prompt(record, fields)
            return column, turns, replies
        if turns[-1]["role"] == "system" or is_blank(turns[-1]["content"]):
            raise BadField(column, "must end with a user's turn that is not empty")
        if sum(len(turn["content"]) for turn in turns) > MAX_PROMPT_CHARACTERS:
            raise BadField(column, f"is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")
        system = self._get(fields, "system")[1]
        if isinstance(system, str) and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        return column, turns, replies

    def _no_prompt(self, record: Record, fields: dict[str, Any]) -> BadField:
        mapped = self._mapping.get("question")
        for column in [fold(mapped)] if isinstance(mapped, str) else FIELDS["question"]:
            if column in fields:
                return BadField(column, "is empty")
        return BadField(
            str(mapped or "question"),
            f"is missing; the row has {', '.join(map(brief, list(record.fields)[:20])) or 'nothing'}."
            " Name the prompt's column with `columns: {question: NAME}`",
        )

    def _gold(
        self, record: Record, fields: dict[str, Any]
    ) -> tuple[Gold, str | None, list[str] | None]:
        column, value = self._get(fields, "answer")
        if column == "reward_model" or (value is None and "reward_model.ground_truth" in fields):
            column = "reward_model.ground_truth"
            value = find(fields, column)
        value = answers.single(value)
        choices_column, choices = self._get(fields, "choices")
        if choices is not None:
            options, labels = answers.read_choices(choices, choices_column)
            listed = self._mapping.get("choices")
            if isinstance(listed, list) and column in (names := [fold(name) for name in listed]):
                correct: int | None = names.index(column)  # GPQA has a column of right answers
            else:
                correct = answers.correct_option(value, column, options, labels)
            if self._source.shuffle_choices:
                options, correct = answers.shuffled(options, correct, "\n".join(options))
            if correct is None:
                return Gold.NONE, None, options
            return Gold.LETTER, LETTERS[correct], options
        solution = fields.get("solution")
        if value is None and isinstance(solution, str) and "answer" not in self._mapping:
            value = answers.last_boxed(solution)
        if is_blank(value):
            return Gold.NONE, None, None
        if isinstance(value, list | dict):
            return Gold.STRUCTURE, answers.as_text(value), None
        answer = answers.final_answer(answers.as_text(value))
        if not answer:
            raise BadField(column, "has nothing after its ####")
        answer = answers.with_decimal_point(answer, column, self._source.decimal, record.delimiter)
        return Gold.ANSWER, answer, None


def code_fields(columns: dict[str, Any]) -> dict[str, Any]:
    """Columns as the code grader reads them: folded, with no empty cells, and lists as lists."""
    fields = {name: value for name, value in folded(columns).items() if not is_blank(value)}
    return fields | {name: unpack(fields[name]) for name in _TEST_LISTS if name in fields}


def _comparable(value: Any) -> str:
    return answers.as_text(value).strip().lower()

"""What is worth saying about rows before a run starts. Each check yields warnings."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lit_difrl.data import templates
from lit_difrl.data.columns import brief, keyword
from lit_difrl.data.items import Gold
from lit_difrl.data.rows import Rows
from lit_difrl.data.source import Source
from lit_difrl.errors import UserError
from lit_difrl.rewards import GraderPool

GOLD_ANSWERS_CHECKED = 2000


def check_settings(rows: Rows, given: Source) -> Iterator[str]:
    """Settings that would otherwise do nothing, silently."""
    for domain in given.domains or {}:
        if keyword(domain) not in rows.domains:
            yield f"no row has the domain {domain!r}; they have {rows.domains[:20]}"
    expected = {"math", "code", "science", "chat", *map(keyword, given.domains or ())}
    if rows.source.domains and (odd := [d for d in rows.domains if d not in expected]):
        yield f"`domains` has no settings for the rows of the domains {odd[:20]}"
    known = {"question", "choices", *rows.table.summary.columns}
    for template in {form.template for form in rows.formats.values() if form.template}:
        named = templates.placeholders(template)
        if not named & known - {"choices"}:
            raise UserError(
                f"{given.name}: the template {template!r} would give every row the same prompt;"
                " put {question} in it"
            )
        for name in sorted(named - known):
            if len(name) > 2:  # Shorter ones are LaTeX, like the b of \frac{a}{b}.
                yield f"the template's {{{name}}} is not a column, so it is kept as text"
    wanted = {d for d, form in rows.formats.items() if d != "chat" and form.graders != []}
    has_gold = rows.table.index["gold"] != Gold.NONE
    unused = np.flatnonzero(has_gold & rows.in_domains(wanted) & ~rows.graded_by())
    if len(unused):
        yield (
            f"{len(unused):,} rows, such as {rows[int(unused[0])].id!r}, have an answer or tests"
            " that no grader fits, and will not be graded. Set `graders` for them"
        )


def check_gradable(rows: Rows, need_prompt: bool) -> Iterator[str]:
    """Nobody expects to grade references or a chat data set, unless the rows are for `score`."""
    index, columns = rows.table.index, rows.table.summary.columns
    is_chat = "turns" in columns or "instruction" in columns
    expected = need_prompt and (is_chat or (index["response"] | index["chosen"]).all())
    if not expected and (problem := rows.why_ungradable()):
        yield problem


def check_gold(rows: Rows, pool: GraderPool) -> Iterator[str]:
    """Of a large source, an evenly spaced sample is checked, so that the run starts soon."""
    graded = np.flatnonzero(rows.graded_by("math"))
    numbers = graded[:: len(graded) // GOLD_ANSWERS_CHECKED + 1].tolist()
    gold = {number: rows.table[number].answer or "" for number in numbers}
    unparsable = set(pool.unparsable_answers(gold.values()))
    if found := [number for number in numbers if gold[number] in unparsable]:
        yield (
            f"{rows.name}: {len(found):,} of {len(numbers):,} answers checked cannot be parsed as"
            f" maths, and will only match as text. The first is {brief(gold[found[0]])}, in row"
            f" {rows[found[0]].id!r}"
        )


def find_repeats(train: Sequence[Rows], evaluation: Mapping[str, Rows]) -> Iterator[str]:
    if train:
        prompts = np.concatenate([rows.table.index["prompt"] for rows in train])
        if repeats := _count_repeats(prompts):
            yield f"{repeats:,} of {len(prompts):,} training prompts are duplicates"
    yield from find_leaks("evaluation", evaluation, {"training": train})


def find_leaks(
    kind: str, sets: Mapping[str, Rows], seen: Mapping[str, Sequence[Rows]]
) -> Iterator[str]:
    """`seen` has the rows that shaped or picked the model, under the name of their role.

    Prompts are compared before templates, so that a changed instruction hides no leak.
    """
    for name, rows in sets.items():
        prompts = rows.table.index["prompt"]
        of_the_set = f"of {len(prompts):,} prompts in {kind} set {name!r}"
        if repeats := _count_repeats(prompts):
            yield f"{repeats:,} {of_the_set} are duplicates"
        for role, sources in seen.items():
            found = [np.isin(prompts, source.table.index["prompt"]) for source in sources]
            if leaked := int(np.any(found, axis=0).sum()):
                yield f"{leaked:,} {of_the_set} are also in the {role} data"


def _count_repeats(values: np.ndarray) -> int:
    """`np.unique` hashes, which takes over a second for a million prompts."""
    ordered = np.sort(values)
    return int((ordered[1:] == ordered[:-1]).sum())

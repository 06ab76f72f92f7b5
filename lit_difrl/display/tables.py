"""Tables of figures and lists of facts, on the terminal."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lit_difrl.display.text import printable


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1
) -> None:
    """The first `labels` columns hold names, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, heading in enumerate(headings):
        table.add_column(Text(printable(heading)), justify="left" if place < labels else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # Wider than any table, because a narrow terminal must not cut a figure short.
    console = Console(width=10_000)
    with console.capture() as drawn:
        console.print(Text(f"\n{printable(title)}", "bold"), table, sep="\n")
    print(drawn.get())  # A live display makes room for `print`, but not for another console.


def print_facts(facts: Mapping[str, str]) -> None:
    """A line for each, never wrapped, so that paths and commands can be copied."""
    console, width = Console(), max(map(len, facts), default=0) + 2
    for label, value in facts.items():
        console.print(Text.assemble((label.ljust(width), "cyan"), printable(value)), soft_wrap=True)

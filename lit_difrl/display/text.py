"""Makes text from a model or a data set safe to print."""

import re

# Control characters but tab and newline, the marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""`text` with whatever a terminal would act on spelled out: an escape becomes `\x1b`.

    rich's markup is not escaped, so pass the result to rich as a `rich.text.Text`.
    """
    return _UNPRINTABLE.sub(
        lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n")
    )

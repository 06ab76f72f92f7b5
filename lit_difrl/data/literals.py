"""Lists and mappings that were written into one text cell."""

import ast
import io
import json
import tokenize
import warnings
from typing import Any

_MAX_PYTHON_CHARACTERS = 2**20


def parse_literal(text: str) -> Any:
    """Read JSON, or the Python that pandas writes into a CSV cell. None if it is neither."""
    try:
        return json.loads(text)
    except RecursionError:
        return None
    except ValueError:
        if len(text) > _MAX_PYTHON_CHARACTERS or not text.endswith(("]", "}")):
            return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_with_commas(text))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        return None


def _with_commas(text: str) -> str:
    """NumPy prints `['a' 'b']`, which Python would read as `['ab']`."""
    pieces = []
    after_item = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if not token.string.strip():
            continue
        is_string = token.type == tokenize.STRING
        if after_item and (is_string or token.string == "{"):
            pieces.append(",")
        pieces.append(token.string)
        after_item = is_string or token.string == "}"
    return " ".join(pieces)

"""Where the bundled recipes and benchmark definitions are."""

from pathlib import Path
from typing import Literal


def bundled(folder: Literal["configs", "data"]) -> Path:
    """The folder inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    in_wheel = package / "bundled" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder

"""How numbers are written for people."""

SHARES = {"accuracy", "preference_accuracy", "truncated", "empty", "repetitive"}
ACCEPTANCE = "train/acceptance/"
"""With a depth after it."""
FIRST_DRAFT = f"{ACCEPTANCE}1"


def number(value: float) -> str:
    """About three significant digits, and every digit before the point."""
    if 100 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def is_share(name: str) -> bool:
    return name.rpartition("/")[2] in SHARES or name.startswith(ACCEPTANCE)


def metric(name: str, value: float) -> str:
    return f"{value:.1%}" if is_share(name) else number(value)


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minute:02d}m"
    return f"{minute}m {second:02d}s" if minute else f"{second}s"


def count(amount: float, noun: str) -> str:
    return f"{number(amount)} {noun}{'s' * (amount != 1)}"

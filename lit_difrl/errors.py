"""The errors that lit-difrl raises on purpose."""


class UserError(ValueError):
    """A mistake in the user's settings or files. The CLI prints its message with no traceback."""


class Interrupted(Exception):
    """A stop signal arrived, and the rollout or evaluation under way was abandoned."""


def require(owner: str, *checks: tuple[bool, str]) -> None:
    """Raise one `UserError` with the message of every check that does not hold."""
    problems = [message for holds, message in checks if not holds]
    if problems:
        raise UserError(f"{owner}: " + "; ".join(problems))

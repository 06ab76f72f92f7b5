"""What one request may ask of the server, and the error that refuses it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lit_difrl.errors import require

MOST_STOPS, LONGEST_STOP = 16, 256


@dataclass
class Limits:
    """A request past one of these is refused at once."""

    body_bytes: int = 2**20
    """The largest body of a request."""
    body_seconds: float = 30.0
    """How long a body may take to arrive."""
    prompt_tokens: int | None = None
    """The longest prompt. null: what the model's context leaves beside the response."""
    n: int = 32
    """The most responses to one request."""
    queue: int = 256
    """The most responses that may wait beyond `engine.max_active`."""

    def __post_init__(self) -> None:
        require(
            "limits",
            (min(self.body_bytes, self.n) >= 1, "body_bytes and n must be at least 1"),
            (
                self.prompt_tokens is None or self.prompt_tokens >= 1,
                "prompt_tokens must be above 0",
            ),
            (self.body_seconds > 0, "body_seconds must be above 0"),
            (self.queue >= 0, "queue must not be negative"),
        )


@dataclass
class ApiError(Exception):
    """An error in OpenAI's shape."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

"""A job's responses in OpenAI's shapes: whole, or as server-sent events."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from lit_difrl.serving.batcher import HttpJob
from lit_difrl.serving.bodies import ChatBody, TextBody
from lit_difrl.serving.limits import ApiError
from lit_difrl.serving.text import Piece

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    def __init__(self, body: ChatBody | TextBody, job: HttpJob, model: str) -> None:
        self.body, self.job, self.is_chat = body, job, isinstance(body, ChatBody)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        pieces: list[list[Piece]] = [[] for _ in self.job.requests]
        async for index, new, _ in self.job.deltas():
            pieces[index] += new
        choices = [self._choice(i, own, self.job.finished[i].text) for i, own in enumerate(pieces)]
        return self.head | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        with_usage = self.body.stream_options.include_usage
        head: Json = self.head | {"usage": None} if with_usage else self.head
        for index in range(len(self.job.requests)) if self.is_chat else ():
            opening = self._choice(index, [], "") | {"delta": {"role": "assistant", "content": ""}}
            yield _event(head | {"choices": [opening]})
        try:
            async for index, pieces, _ in self.job.deltas():
                text = "".join(piece.text for piece in pieces)
                yield _event(head | {"choices": [self._choice(index, pieces, text)]})
        except ApiError as error:  # the status has been sent
            yield _event(error.body())
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, pieces: list[Piece], text: str) -> Json:
        ended = self.job.finished.get(index)
        reason = ended and ("length" if ended.truncated else "stop")
        choice = {"index": index, "logprobs": self._logprobs(pieces), "finish_reason": reason}
        if not self.is_chat:
            return choice | {"text": text}
        if self.body.stream:
            return choice | {"delta": {"content": text}}
        return choice | {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if self.body.logprobs is None or self.body.logprobs is False:
            return None
        tokens, values = [p.text for p in pieces], [max(p.logprob, _LEAST_LOGPROB) for p in pieces]
        if not self.is_chat:
            offsets = [piece.offset for piece in pieces]
            return {"tokens": tokens, "token_logprobs": values, "text_offset": offsets}
        content = [
            {"token": token, "logprob": value, "bytes": list(token.encode()), "top_logprobs": []}
            for token, value in zip(tokens, values, strict=True)
        ]
        return {"content": content}

    def _usage(self) -> Json:
        read = sum(len(request.prompt_ids) for request in self.job.requests[:: self.body.n])
        made = sum(trajectory.length for trajectory in self.job.finished.values())
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _event(data: Json) -> str:
    """ASCII only, since some clients split lines at U+2028 and its kind."""
    return f"data: {json.dumps(data)}\n\n"

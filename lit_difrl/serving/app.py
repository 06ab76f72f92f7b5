"""The routes of `lit-difrl serve`, its API key and its errors."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import ExitStack, asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from lit_difrl.errors import UserError
from lit_difrl.sampling import Decoding
from lit_difrl.sampling.generation import Generator
from lit_difrl.serving.batcher import Batcher
from lit_difrl.serving.bodies import ChatBody, TextBody
from lit_difrl.serving.limits import ApiError, Limits
from lit_difrl.serving.replies import Reply
from lit_difrl.serving.requests import RequestBuilder

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def _until_sent() -> AsyncIterator[ExitStack]:
    with ExitStack() as cleanup:
        yield cleanup


Cleanup = Annotated[ExitStack, Depends(_until_sent)]


def build_app(
    model: Generator,
    thread: Executor,
    name: str,
    defaults: Decoding,
    chat_options: dict[str, Any],
    limits: Limits,
    api_key: str | None,
) -> ASGIApp:
    batcher = Batcher(model.engine, limits.queue)
    builder = RequestBuilder(model, name, defaults, chat_options, limits, batcher.capacity)
    described = {"id": name, "object": "model", "created": int(time.time())}
    described |= {"owned_by": "lit-difrl", "max_model_len": model.policy.context}

    @asynccontextmanager
    async def decoding(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(batcher.run(thread))
        yield
        task.cancel()

    async def refuse(_: Any, cause: Exception) -> Response:
        error = _as_api_error(cause)
        batcher.metrics.errors.labels(error.status).inc()
        return JSONResponse(error.body(), error.status, _HEADERS.get(error.status))

    kinds = ApiError, UserError, HTTPException, ClientDisconnect, TimeoutError, Exception
    app = FastAPI(
        lifespan=decoding, openapi_url=None, exception_handlers=dict.fromkeys(kinds, refuse)
    )

    async def complete(http: Request, kind: type[ChatBody | TextBody], cleanup: ExitStack) -> Any:
        async with asyncio.timeout(limits.body_seconds):  # or a stalled client holds up SIGTERM
            body = kind.read(await _content(http, limits.body_bytes))
        job = batcher.submit(await asyncio.to_thread(builder.build, body))
        cleanup.callback(batcher.close, job)
        await asyncio.shield(job.admitted)
        reply = Reply(body, job, name)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                reply.events(), headers=headers, media_type="text/event-stream"
            )
        whole, gone = asyncio.create_task(reply.whole()), asyncio.ensure_future(http.receive())
        cleanup.callback(whole.cancel)
        cleanup.callback(gone.cancel)
        await asyncio.wait([whole, gone], return_when=asyncio.FIRST_COMPLETED)
        if not whole.done():
            raise ClientDisconnect
        return JSONResponse(whole.result())

    @app.post("/v1/chat/completions")
    async def chat(http: Request, cleanup: Cleanup) -> Response:
        return await complete(http, ChatBody, cleanup)

    @app.post("/v1/completions")
    async def text(http: Request, cleanup: Cleanup) -> Response:
        return await complete(http, TextBody, cleanup)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [described]}

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> dict[str, Any]:
        builder.check_name(wanted)
        return described

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(batcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        """Around the router, so that no route can forget the key."""
        handler: ASGIApp = app
        is_open = api_key is None or scope["type"] == "lifespan" or scope["path"] == "/health"
        if not (is_open or _has_key(scope, str(api_key))):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            handler = await refuse(None, ApiError(401, message, code="invalid_api_key"))
        await handler(scope, receive, send)

    return guarded


def _has_key(scope: Scope, key: str) -> bool:
    scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    return scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), key.encode())


async def _content(http: Request, limit: int) -> bytes:
    # A web page can post any other type to a server on this machine without asking.
    if not http.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "Send the body as JSON, with `Content-Type: application/json`.")
    too_large = ApiError(413, f"The body is larger than this server's limit of {limit} bytes.")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    content = bytearray()
    async for chunk in http.stream():
        content += chunk
        if len(content) > limit:
            raise too_large
    return bytes(content)


def _as_api_error(cause: Exception) -> ApiError:
    match cause:
        case ApiError():
            return cause
        case UserError():
            return ApiError(400, str(cause))
        case HTTPException():
            return ApiError(cause.status_code, f"{cause.detail}. The API is under /v1.")
        case TimeoutError():
            return ApiError(408, "The body took too long to arrive.")
        case ClientDisconnect():
            return ApiError(499, "The client left.")
    return ApiError(500, "The server failed. Its log has the cause.")

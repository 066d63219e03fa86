"""JSON in, JSON or server-sent events out, and clients that hang up."""

import asyncio
import json
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Any, NoReturn, TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kimi_triton.api.errors import ApiError

MAX_BODY_BYTES = 256 * 2**20

T = TypeVar("T")


async def read_json(request: Request) -> dict[str, Any]:
    """The content type is not consulted, so `curl -d` works as it is."""
    too_large = ApiError(413, f"The request body is over the limit of {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise ApiError(400, "The request is nested too deeply.") from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _encode(value: Any) -> bytes:
    # ASCII only: an error may quote a lone surrogate, and some clients take U+2028 for the end of an event.
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def json_response(value: Any, status: int = 200) -> Response:
    return Response(_encode(value), status, media_type="application/json")


def data_event(value: Any) -> bytes:
    return b"data: " + _encode(value) + b"\n\n"


class EventStream(StreamingResponse):
    """Closes its source when the client leaves, which Starlette leaves to the garbage collector."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            with suppress(ClientDisconnect):
                await while_connected(receive, self.stream_response(send))


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Cancel the work, and raise ClientDisconnect, if the client hangs up first. The body is already read."""

    async def wait_for_hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(wait_for_hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.wait([working, watching])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()

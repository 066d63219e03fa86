"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kimi_triton.api.chat_request import parse_body
from kimi_triton.api.chat_response import ChatCompletionWriter
from kimi_triton.api.errors import ApiError
from kimi_triton.api.service import ChatService
from kimi_triton.api.transport import EventStream, json_response, read_json, while_connected
from kimi_triton.errors import RequestError


def build_app(service: ChatService) -> FastAPI:
    app = FastAPI(title="kimi-triton", openapi_url=None)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    started = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        service.require_engine()
        return Response()

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "kimi-triton"}
        card["max_model_len"] = service.engine.limits.max_model_len
        return json_response(
            {"object": "list", "data": [{"id": name} | card for name in service.model_names]}
        )

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = parse_body(await read_json(request))
        reply = await service.accept(body.to_request())
        writer = ChatCompletionWriter(reply, service.model_names[0], service.renderer.tokenizer)
        if body.stream:
            return EventStream(writer.chunks(body.stream_options))
        return json_response(await while_connected(request.receive, writer.whole()))

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            failure = error
        case RequestError():
            failure = ApiError(400, str(error), error.param)
        case HTTPException():
            failure = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}.")
        case ClientDisconnect():
            failure = ApiError(499, "The client hung up.")
        case _:  # Starlette raises it again afterwards, which logs the traceback
            failure = ApiError(500, "The server failed; its log has the cause.")
    response = json_response(failure.openai_body(), failure.status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response

"""Failures with their HTTP status, and each protocol's shape for them."""

from typing import Any

CONTEXT_EXCEEDED = "context_length_exceeded"

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 413: "request_too_large"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def openai_body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error") if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = (
            _ANTHROPIC_KINDS.get(self.status, "invalid_request_error") if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

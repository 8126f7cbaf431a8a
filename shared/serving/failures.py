"""The status and body that each kind of exception gets."""

from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from loguru import logger
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from shared.errors import EngineStoppedError, RequestError, TooLargeError
from shared.serving.reasons import loggable_reason
from shared.values import well_formed

_CLIENT_LEFT = 499  # nginx's code. Nobody receives it, but the logs and metrics show it
_RETRY_SECONDS = "1"
_LONGEST_MESSAGE = 2000  # characters. A message may quote the request
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": _RETRY_SECONDS},
    503: {"Retry-After": _RETRY_SECONDS},
}


# The gate's list, for its log and metrics. A reply that has begun cannot change its status.
noted_failures: ContextVar[list["ErrorReply"]] = ContextVar("noted_failures")


@dataclass(frozen=True)
class ErrorReply:
    status: int
    message: str
    parameter: str | None = None
    reason: str = ""  # unlike the message, it never quotes the request

    @classmethod
    def of(cls, error: BaseException) -> "ErrorReply":
        if isinstance(error, RequestError):
            status = 413 if isinstance(error, TooLargeError) else 400
            return cls(status, str(error), error.parameter, loggable_reason(error))
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail, reason=loggable_reason(error))
        if isinstance(error, EngineStoppedError):
            return cls(503, str(error), reason=loggable_reason(error))
        if isinstance(error, ClientDisconnect | CancelledError):
            return cls(_CLIENT_LEFT, "The client left")
        logger.opt(exception=error).error("A request failed")
        return cls(500, f"The request failed with {type(error).__name__}. See the server's log")

    def noted(self) -> Self:
        """Count this as the outcome of the request under way."""
        noted_failures.get([]).append(self)
        return self

    def body(self, *, openai: bool) -> dict[str, Any]:
        message = well_formed(self.message[:_LONGEST_MESSAGE])
        if not openai:
            return {"error": message}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        parameter = self.parameter and well_formed(self.parameter[:_LONGEST_MESSAGE])
        details = {"type": _TYPES.get(self.status, kind), "param": parameter, "code": None}
        return {"error": {"message": message, **details}}

    def body_for(self, path: str) -> dict[str, Any]:
        return self.body(openai=path.startswith(("/v1/", "/api/v1/")))

    def response(self, path: str) -> JSONResponse:
        return JSONResponse(self.body_for(path), self.status, _HEADERS.get(self.status))

"""The status and body that each kind of exception gets."""

from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from loguru import logger
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from shared.errors import EngineStoppedError, RequestError, TooLargeError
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


@dataclass(frozen=True)
class ErrorReply:
    status: int
    message: str
    parameter: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> "ErrorReply":
        if isinstance(error, RequestError):
            status = 413 if isinstance(error, TooLargeError) else 400
            return cls(status, str(error), error.parameter)
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, EngineStoppedError):
            return cls(503, str(error))
        if isinstance(error, ClientDisconnect | CancelledError):
            return cls(_CLIENT_LEFT, "The client left")
        logger.opt(exception=error).error("A request failed")
        return cls(500, f"The request failed with {type(error).__name__}. See the server's log")

    def body(self, *, openai: bool) -> dict[str, Any]:
        message = well_formed(self.message[:_LONGEST_MESSAGE])
        if not openai:
            return {"error": message}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        parameter = self.parameter and well_formed(self.parameter[:_LONGEST_MESSAGE])
        details = {"type": _TYPES.get(self.status, kind), "param": parameter, "code": None}
        return {"error": {"message": message, **details}}

    def response(self, path: str) -> JSONResponse:
        body = self.body(openai=path.startswith(("/v1/", "/api/v1/")))
        return JSONResponse(body, self.status, _HEADERS.get(self.status))

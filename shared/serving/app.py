"""The server for one handler, with routes for whatever the handler can do."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from loguru import logger
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse

from shared.errors import EngineStoppedError
from shared.logs import forward_library_logs
from shared.serving.chat_completions import add_chat_route
from shared.serving.completions import add_completion_routes
from shared.serving.docs import add_docs
from shared.serving.failures import ErrorReply
from shared.serving.gate import Gate, RequestQueue
from shared.serving.handshake import KeyEscapingWebSocket
from shared.serving.inference import add_inference_routes
from shared.serving.keepalive import ResettingHttp
from shared.serving.metrics import Metrics
from shared.serving.model_routes import add_model_routes
from shared.serving.playground import add_playground
from shared.serving.protocols import (
    Handler,
    SupportsChat,
    SupportsCompletion,
    SupportsHealth,
    SupportsSentences,
    SupportsTranscription,
)
from shared.serving.settings import ServerSettings
from shared.serving.slow_clients import SendTimeoutServer
from shared.settings import MEBIBYTE, Settings

_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer keeps an idle connection
_PING_SECONDS = 20  # shorter than a proxy keeps an idle WebSocket
_HEAD_BYTES = 256 * 1024  # a request's address and headers


async def _refuse(request: Request, error: Any) -> Response:
    response = ErrorReply.of(error).noted().response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response


def create_app(
    handler: Handler,
    model: str,
    settings: ServerSettings,
    sample: dict[str, Any] | None = None,
    weights: str | None = None,
) -> FastAPI:
    """`sample` is a request for /docs and the playground to offer. Audio is its file's path."""
    app = FastAPI(
        title=model, docs_url=None, redoc_url=None, exception_handlers={HTTPException: _refuse}
    )
    metrics = Metrics(handler, model)
    app.state.settings, app.state.queue = settings, RequestQueue(settings)
    app.add_middleware(Gate, queue=app.state.queue, metrics=metrics)
    if settings.cors_origins:
        # Outside the gate: a preflight has no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "x-truncated", "retry-after"],
        )
    # A thread for each request that the queue admits, so that all their work can share a batch.
    app.state.threads = ThreadPoolExecutor(settings.queue_requests, "request")
    app.state.strict_parameters = Settings.from_env().strict_parameters

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while the model can serve, and 503 once it has died."""
        if isinstance(handler, SupportsHealth) and not handler.alive:
            raise EngineStoppedError("The model has stopped")
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    add_model_routes(app, handler, model, weights)
    add_inference_routes(app, handler)
    kind = None
    if isinstance(handler, SupportsSentences) and handler.splits_sentences:
        kind = "classifier"
    if isinstance(handler, SupportsTranscription):
        # Only speech repos carry the speech package.
        from shared.serving.realtime import add_realtime_route
        from shared.serving.transcriptions import add_transcription_routes

        add_transcription_routes(app, handler)
        add_realtime_route(app, handler, metrics)
        kind = "speech"
    if isinstance(handler, SupportsCompletion):
        add_completion_routes(app, handler, model)
        kind = "completion"
    if isinstance(handler, SupportsChat):
        add_chat_route(app, handler, model)
        kind = kind if handler.chat_defaults is None else "chat"
    if kind:
        add_playground(app, handler, kind, sample)
    add_docs(app, sample)

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("/playground" if kind else "/docs")

    metrics.add_routes(app.routes)
    return app


def serve(
    handler: Handler,
    model: str,
    settings: ServerSettings,
    interface: str,
    port: int,
    sample: dict[str, Any] | None = None,
    weights: str | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in flight."""
    app = create_app(handler, model, settings, sample, weights)
    logger.info("Serving {} on http://{}:{}", model, interface, port)
    forward_library_logs("uvicorn")
    ping_seconds = min(_PING_SECONDS, settings.keepalive_seconds or _PING_SECONDS)
    config = uvicorn.Config(
        app,
        host=interface,
        port=port,
        log_config=None,
        log_level="warning",
        access_log=False,  # it would log query strings, which may hold a prompt
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        http=ResettingHttp,  # on h11: the other parser, httptools, takes headers of any size
        h11_max_incomplete_event_size=_HEAD_BYTES,
        ws=KeyEscapingWebSocket,
        ws_max_size=settings.live.message_mb * MEBIBYTE,
        ws_per_message_deflate=False,  # audio hardly shrinks, and the event loop would pay for it
        # Events are too small to fill a socket's buffer, so pings find a client that stops reading.
        ws_ping_interval=min(ping_seconds, settings.send_timeout_seconds),
        ws_ping_timeout=settings.send_timeout_seconds,
    )
    # The model and the routes are never freed, so later garbage collections may skip them.
    gc.collect()
    gc.freeze()
    with contextlib.suppress(KeyboardInterrupt):
        SendTimeoutServer(config, settings.send_timeout_seconds, app.state.queue.close).run()

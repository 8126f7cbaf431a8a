"""The server for one handler, with routes for whatever the handler can do."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from loguru import logger
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from shared.errors import EngineStoppedError
from shared.serving.completions import add_completion_routes
from shared.serving.failures import Failure
from shared.serving.gate import Gate, ServerSettings
from shared.serving.inference import add_inference_routes
from shared.serving.metrics import Metrics
from shared.serving.playground import add_playground
from shared.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer keeps an idle connection


async def _refuse(request: Request, error: Any) -> Response:
    response = Failure.of(error).response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response


def create_app(handler: Any, model: str, settings: ServerSettings) -> FastAPI:
    app = FastAPI(title=model, redoc_url=None, exception_handlers={HTTPException: _refuse})
    metrics, started = Metrics(), int(time.time())
    app.add_middleware(Gate, settings=settings, metrics=metrics)
    # A thread for each place in the queue, so that all waiting work can reach one batch.
    app.state.threads = ThreadPoolExecutor(settings.queue_requests, "request")
    app.state.strict_parameters = Settings.from_env().strict_parameters

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while the model can serve, and 503 once it has died."""
        if not getattr(handler, "alive", True):
            raise EngineStoppedError("The model has stopped")
        return Response()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        card = {"id": model, "object": "model", "created": started, "owned_by": "endpoint-handlers"}
        return {"object": "list", "data": [card]}

    transcribes = hasattr(handler, "pipeline")
    add_inference_routes(app, handler, transcribes)
    kind = "classifier" if getattr(handler, "splits_sentences", False) else None
    if transcribes:
        # Only speech repos carry the speech package.
        from shared.serving.transcriptions import add_transcription_routes

        add_transcription_routes(app, handler)
        kind = "speech"
    if hasattr(handler, "complete"):
        add_completion_routes(app, handler, model)
        kind = "completion"
    if kind:
        add_playground(app, model, kind, needs_key=bool(settings.api_key))
    return app


def serve(handler: Any, model: str, settings: ServerSettings, interface: str, port: int) -> None:
    """Until a signal. The requests in flight are then finished first."""
    app = create_app(handler, model, settings)
    logger.info("Serving {} on http://{}:{}", model, interface, port)
    uvicorn.run(
        app,
        host=interface,
        port=port,
        log_level="warning",
        access_log=False,  # it would log query strings, which may hold a prompt
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )

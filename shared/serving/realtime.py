"""/v1/realtime: OpenAI's WebSocket for live transcription."""

import functools
from typing import Any

from fastapi import FastAPI, WebSocket
from starlette.exceptions import HTTPException

from shared.errors import EngineStoppedError
from shared.serving.calls import on_thread
from shared.serving.live_connection import LiveConnection, LiveServer
from shared.serving.live_load import PartialSlots
from shared.serving.metrics import LiveMetrics, Metrics
from shared.serving.protocols import SupportsTranscription
from shared.speech.live.config import ConfigReader
from shared.speech.live.session import Session

_ROUTE = "/v1/realtime"
_SUBPROTOCOL = "realtime"


def _read_query(socket: WebSocket) -> dict[str, Any]:
    """A name that is repeated, or that ends in [], gives a list."""
    query, given = socket.query_params, {}
    for name in query:
        listed = query.getlist(name)
        is_list = len(listed) > 1 or name.endswith("[]")
        given[name.removesuffix("[]")] = listed if is_list else listed[0]
    return given


def _is_beta(socket: WebSocket) -> bool:
    """Whether it expects the beta's transcription session. A browser says so by a subprotocol."""
    in_header = "realtime=v1" in socket.headers.get("openai-beta", "")
    asked = in_header or "openai-beta.realtime-v1" in socket.scope.get("subprotocols", ())
    return asked and socket.query_params.get("intent") == "transcription"


def add_realtime_route(app: FastAPI, handler: SupportsTranscription, metrics: Metrics) -> None:
    pipeline, limits = handler.pipeline, app.state.settings.live
    abilities = pipeline.engine.abilities
    reader = ConfigReader(handler.read_options, pipeline, app.state.strict_parameters)
    # A CPU encodes one chunk at a time, so a second partial decoding would only wait.
    slots = PartialSlots(abilities.chunks_in_flight if abilities.on_gpu else 1)
    server = LiveServer(
        pipeline, app.state.threads, app.state.queue, slots, LiveMetrics(metrics.registry)
    )
    sockets: set[WebSocket] = set()
    server.metrics.sessions.set_function(lambda: len(sockets))

    @app.get(_ROUTE, include_in_schema=False)
    async def not_upgraded() -> None:
        advice = "Connect with a WebSocket. A proxy must pass on the Upgrade header"
        raise HTTPException(426, advice, {"Upgrade": "websocket"})

    @app.websocket(_ROUTE)
    async def realtime(socket: WebSocket) -> None:
        if not pipeline.engine.alive:
            raise EngineStoppedError("The model has stopped")
        if len(sockets) >= limits.sessions:
            raise HTTPException(429, f"All {limits.sessions} live sessions are in use")
        sockets.add(socket)
        try:
            read = functools.partial(reader.initial, _read_query(socket))
            config = await on_thread(server.threads, read)
            session = Session(reader, config, pipeline.chunker.detector, is_beta=_is_beta(socket))
            # A browser that offers subprotocols needs one in return. The key is never that one.
            offered = socket.scope.get("subprotocols", ())
            await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in offered else None)
            await LiveConnection(server, socket, session).run()
        finally:
            sockets.remove(socket)

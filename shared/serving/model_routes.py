"""OpenAI's /v1/models, which also says which weights are served."""

import asyncio
import inspect
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from loguru import logger
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from shared.serving.fingerprint import fingerprint, weights_name
from shared.serving.keepalive import JSON, OpenReply, fill_until


def _start_hashing(handler: object, weights: str | None) -> Future[str | None]:
    """Beside the server, which need not wait for it to start or to stop."""
    result: Future[str | None] = Future()

    def work(weights: str) -> None:
        try:
            found = fingerprint(weights, Path(inspect.getfile(type(handler))).parent)
        except Exception as error:
            logger.warning("The weights have no fingerprint: {}", error)
            return result.set_result(None)
        logger.info("The fingerprint of these weights and settings is {}", found)
        result.set_result(found)

    if weights is None:
        result.set_result(None)
    else:
        threading.Thread(target=work, args=(weights,), name="fingerprint", daemon=True).start()
    return result


def add_model_routes(app: FastAPI, handler: object, model: str, weights: str | None) -> None:
    card = {"id": model, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "endpoint-handlers"}
    card |= {"root": None if weights is None else weights_name(weights)}
    hashed = _start_hashing(handler, weights)

    def respond(wrap: Callable[[dict[str, Any]], Any]) -> Response:
        def reply() -> Response:
            return JSONResponse(wrap(card | {"fingerprint": hashed.result()}))

        if hashed.done():
            return reply()

        async def content() -> AsyncIterator[bytes]:
            waiting, seconds = asyncio.wrap_future(hashed), app.state.settings.keepalive_seconds
            async for filler in fill_until(waiting, seconds, JSON.filler):
                yield filler
            yield bytes(reply().body)

        return OpenReply(content(), JSON)

    @app.get("/v1/models")
    async def models() -> Response:
        """The one model, with its weights as `root`, and the `fingerprint` of what is served."""
        return respond(lambda card: {"object": "list", "data": [card]})

    @app.get("/v1/models/{id:path}", responses={404: {"description": "No such model"}})
    async def one_model(id: str) -> Response:
        if id != model:
            raise HTTPException(404, f"There is no such model. This server has only {model}")
        return respond(dict)

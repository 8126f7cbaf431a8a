"""Drop a client that has stopped reading, so that it holds neither memory nor a shutdown."""

import asyncio
import contextlib
import fcntl
import socket
import sys
import termios
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import uvicorn
from loguru import logger

_POLL_SECONDS = 0.25


@dataclass
class _Backlog:
    unsent: int = 0  # bytes
    waited: float = 0.0  # seconds


def _unsent(transport: asyncio.WriteTransport) -> int:
    """The bytes that wait for the client, or 0 if all of them fit the kernel's buffer."""
    waiting = transport.get_write_buffer_size()
    if waiting:
        # The kernel holds megabytes, and takes no more until a third have gone. Without its
        # count, a client that reads slowly would look like one that reads nothing.
        with contextlib.suppress(OSError):
            descriptor = transport.get_extra_info("socket").fileno()
            queued = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            waiting += int.from_bytes(queued, sys.byteorder)
    return waiting


class SendTimeoutServer(uvicorn.Server):
    """Watches connections, since a request ends while its reply's last bytes are still unsent."""

    def __init__(
        self, config: uvicorn.Config, send_timeout: float, on_shutdown: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._send_timeout, self._on_shutdown = send_timeout, on_shutdown

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._watcher = asyncio.create_task(self._watch())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        # uvicorn would cut live sessions off at once, before their last text.
        for server in self.servers:
            server.close()
        while self._has_websockets() and not self.force_exit:
            await asyncio.sleep(_POLL_SECONDS)
        await super().shutdown(sockets)

    def _has_websockets(self) -> bool:
        kind: Any = self.config.ws_protocol_class
        return any(type(connection) is kind for connection in self.server_state.connections)

    async def _watch(self) -> None:
        backlogs: dict[Any, _Backlog] = {}
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            connections = self.server_state.connections
            backlogs = {each: backlogs.get(each) or _Backlog() for each in connections}
            for connection, backlog in backlogs.items():
                self._check(connection.transport, backlog)

    def _check(self, transport: asyncio.WriteTransport, backlog: _Backlog) -> None:
        unsent = _unsent(transport)
        # In a shutdown, progress no longer restarts the clock, or a trickle could last for ever.
        if unsent != backlog.unsent and not self.should_exit:
            backlog.waited = 0.0
        elif unsent:
            backlog.waited += _POLL_SECONDS
        backlog.unsent = unsent
        if backlog.waited >= self._send_timeout:
            logger.warning("Dropping a client that kept its reply waiting {} s", self._send_timeout)
            transport.abort()

"""A WebSocket handshake that never repeats a browser's key.

A browser gives its key as a subprotocol. If that holds a character such as / or =, the library
refuses the header and quotes it in its reply, before any code of ours has seen the request.
"""

import re
from urllib.parse import quote_from_bytes

from uvicorn.protocols.websockets.auto import AutoWebSocketsProtocol

_SUBPROTOCOLS = re.compile(rb"^(sec-websocket-protocol:)(.*)(?=\r$)", re.IGNORECASE | re.MULTILINE)


def _well_formed(header: re.Match[bytes]) -> bytes:
    """The gate decodes a key again, so such a key works as well."""
    names = (quote_from_bytes(name.strip(), safe="%") for name in header[2].split(b","))
    return header[1] + b" " + (", ".join(filter(None, names)) or "none").encode()


class DiscreetWebSocket(AutoWebSocketsProtocol):  # type: ignore[misc, valid-type]
    _has_head = False

    def data_received(self, data: bytes) -> None:
        """The HTTP parser hands over the request's whole head first."""
        if not self._has_head:
            self._has_head, data = True, _SUBPROTOCOLS.sub(_well_formed, data)
        super().data_received(data)

"""A WebSocket handshake that never repeats a browser's key.

A browser gives its key as a subprotocol. If that holds a character such as / or =, the library
refuses the header and quotes it in its reply, before any code of ours has seen the request.
"""

import re
from urllib.parse import quote_from_bytes

from uvicorn.protocols.websockets.auto import AutoWebSocketsProtocol

_SUBPROTOCOLS = re.compile(rb"^(sec-websocket-protocol:)(.*)(?=\r$)", re.IGNORECASE | re.MULTILINE)


def _percent_encoded(header: re.Match[bytes]) -> bytes:
    """The gate undoes the encoding, so a key with such characters still works."""
    names = (quote_from_bytes(name.strip(), safe="%") for name in header[2].split(b","))
    return header[1] + b" " + (", ".join(filter(None, names)) or "none").encode()


class KeyEscapingWebSocket(AutoWebSocketsProtocol):  # type: ignore[misc, valid-type]
    _has_head = False

    def data_received(self, data: bytes) -> None:
        """The first call brings the request line and all the headers."""
        if not self._has_head:
            self._has_head, data = True, _SUBPROTOCOLS.sub(_percent_encoded, data)
        super().data_received(data)

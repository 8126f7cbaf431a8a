"""The server's own settings."""

import os
import re
from dataclasses import dataclass, field

from shared.errors import StartupError
from shared.serving.json_reader import JsonLimits
from shared.settings import env_integer

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/*?#]+")


def _read_origins() -> tuple[str, ...]:
    """As browsers send them: in lower case, and with no slash at the end."""
    listed = os.environ.get("CORS_ORIGINS", "").lower().replace(",", " ").split()
    origins = tuple(origin.rstrip("/") for origin in listed)
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise StartupError(
                "The environment variable CORS_ORIGINS must list origins such as "
                f"https://example.org, with no path, separated by commas. Got {origin!r}"
            )
    return origins


@dataclass(frozen=True)
class LiveLimits:
    sessions: int = 64
    message_mb: int = 24  # OpenAI allows 15 MiB of audio in an event, which is 20 in base64
    buffer_mb: int = 48
    idle_seconds: int = 300

    @classmethod
    def from_env(cls) -> "LiveLimits":
        message = env_integer("MAX_LIVE_MESSAGE_MB", cls.message_mb)
        return cls(
            env_integer("MAX_LIVE_SESSIONS", cls.sessions),
            message,
            env_integer("MAX_LIVE_BUFFER_MB", max(cls.buffer_mb, 2 * message)),
            env_integer("LIVE_IDLE_SECONDS", cls.idle_seconds),
        )


@dataclass(frozen=True)
class ServerSettings:
    body_megabytes: int = 200
    queue_requests: int = 256
    queue_megabytes: int = 2048
    upload_timeout_seconds: int = 30
    api_key: str = field(default="", repr=False)
    send_timeout_seconds: int = 30
    json_limits: JsonLimits = field(default_factory=JsonLimits)
    cors_origins: tuple[str, ...] = ()
    live: LiveLimits = field(default_factory=LiveLimits)
    keepalive_seconds: float = 25  # the longest that a reply under way is silent. 0 is no limit

    @classmethod
    def from_env(cls) -> "ServerSettings":
        body = env_integer("MAX_BODY_MB", cls.body_megabytes)
        return cls(
            body_megabytes=body,
            queue_requests=env_integer("MAX_QUEUE_REQUESTS", cls.queue_requests),
            queue_megabytes=env_integer("MAX_QUEUE_MB", max(cls.queue_megabytes, body), low=body),
            upload_timeout_seconds=env_integer(
                "UPLOAD_TIMEOUT_SECONDS", cls.upload_timeout_seconds
            ),
            api_key=os.environ.get("API_KEY", "").strip(),
            send_timeout_seconds=env_integer("SEND_TIMEOUT_SECONDS", cls.send_timeout_seconds),
            json_limits=JsonLimits.from_env(body),
            cors_origins=_read_origins(),
            live=LiveLimits.from_env(),
            keepalive_seconds=env_integer("KEEPALIVE_SECONDS", int(cls.keepalive_seconds), low=0),
        )

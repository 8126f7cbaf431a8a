"""Logging to standard error. Users' text and audio are never logged."""

import contextlib
import functools
import sys
from typing import Any

from loguru import logger

from shared.settings import env_choice
from shared.telemetry import turn_off_telemetry

_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


@functools.cache
def configure_logging() -> None:
    """Swap loguru's own sink for one at LOG_LEVEL, leaving the host program's sinks alone.

    Every handler calls this first, so it also turns off what libraries would log to others.
    """
    turn_off_telemetry()
    level = env_choice("LOG_LEVEL", "INFO", _LEVELS)
    with contextlib.suppress(ValueError):
        logger.remove(0)
    # With diagnose on, a traceback would print local variables, and so users' text.
    logger.add(_write, level=level, format=_format, backtrace=False, diagnose=False)


def _format(record: Any) -> str:
    request = "[{extra[request]}] " if "request" in record["extra"] else ""
    return "{time:YYYY-MM-DD HH:mm:ss.SSS} {level: <7} " + request + "{message}\n{exception}"


def _write(line: str) -> None:
    sys.stderr.write(line)

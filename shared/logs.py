"""Logging to standard error. Users' text and audio are never logged."""

import contextlib
import functools
import json
import logging
import sys
import traceback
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
    sink = _write_json if _wants_json() else _write
    logger.add(sink, level=level, format=_format, backtrace=False, diagnose=False)
    forward_library_logs()


def forward_library_logs(*names: str) -> None:
    """Give these loggers of Python's own logging our format. In JSON, all that exist get it."""
    if _wants_json():
        logging.captureWarnings(True)
        loggers = list(logging.root.manager.loggerDict.items())
        names = ("", *names, *(name for name, one in loggers if getattr(one, "handlers", None)))
    for library in map(logging.getLogger, names):
        library.handlers, library.propagate = [_Forwarder()], False


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelname if record.levelname in _LEVELS else record.levelno
        source = logger.bind(logger=record.name).opt(exception=record.exc_info)
        try:
            source.log(level, "{}", record.getMessage().rstrip())
        except Exception:
            self.handleError(record)


def _wants_json() -> bool:
    return env_choice("LOG_FORMAT", "text", ("text", "json")) == "json"


def _format(record: Any) -> str:
    request = "[{extra[request]}] " if "request" in record["extra"] else ""
    return "{time:YYYY-MM-DD HH:mm:ss.SSS} {level: <7} " + request + "{message}\n{exception}"


def _write(line: str) -> None:
    sys.stderr.write(line)


def _write_json(line: Any) -> None:
    """loguru's own JSON nests its fields, and repeats the message."""
    record = line.record
    entry = {
        "time": record["time"].isoformat(timespec="milliseconds"),
        "level": record["level"].name,
        "message": record["message"],
    }
    if record["exception"]:
        entry["exception"] = "".join(traceback.format_exception(*record["exception"]))
    _write(json.dumps(entry | record["extra"], default=str) + "\n")

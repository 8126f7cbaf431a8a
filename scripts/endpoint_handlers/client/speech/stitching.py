"""The replies to a recording's pieces, as the one reply that the whole would get."""

import math
import re
from collections.abc import Sequence

from endpoint_handlers.client.transcripts import Reply
from shared.speech.engine import UNSPACED_LETTERS

TIMED = ("chunks", "segments", "words")

_TEXTS = ("text", "transcription")
_UNSPACED = re.compile(f"[{UNSPACED_LETTERS}\u3000-\u303f\uff00-\uffef]")  # with punctuation
_SEEK_UNITS_A_SECOND = 100


def span_of(entry: Reply) -> tuple[float, float]:
    start, end = entry["timestamp"] if "timestamp" in entry else (entry["start"], entry["end"])
    return start, start if end is None else end


def _joined(texts: Sequence[str]) -> str:
    parts = [text.strip() for text in texts if text.strip()]
    return "".join(part if _UNSPACED.match(part) else f" {part}" for part in parts).strip()


def _placed(entry: Reply, offset: float, number: int) -> Reply:
    def later(time: float | None) -> float | None:
        return None if time is None else round(time + offset, 3)

    moved: Reply = {name: later(entry[name]) for name in ("start", "end") if name in entry}
    if "timestamp" in entry:
        moved["timestamp"] = [*map(later, entry["timestamp"])]
    if "seek" in entry:
        moved["seek"] = entry["seek"] + round(offset * _SEEK_UNITS_A_SECOND)
    if "id" in entry:
        moved["id"] = number if isinstance(entry["id"], int) else f"seg_{number}"
    return entry | moved


def stitch(pieces: Sequence[tuple[float, Reply]], seconds: float) -> Reply:
    """Each piece has its start in seconds. The language is that of the first with words."""
    spoken = [reply for _, reply in pieces if any(map(reply.get, _TEXTS))]
    whole: Reply = {}
    for reply in (*spoken, *(reply for _, reply in pieces)):
        whole |= {name: value for name, value in reply.items() if name not in whole}
    for name, value in whole.items():
        given = [(offset, reply[name]) for offset, reply in pieces if name in reply]
        if name in _TEXTS:
            whole[name] = _joined([text for _, text in given])
        elif isinstance(value, list):
            entries = [(offset, entry) for offset, some in given for entry in some]
            whole[name] = [
                _placed(entry, offset, number) if name in TIMED else entry
                for number, (offset, entry) in enumerate(entries)
            ]
    if "languages" in whole:
        whole["languages"] = [*{one["code"]: one for one in whole["languages"]}.values()]
    if "duration" in whole:
        whole["duration"] = round(seconds, 3)
    if "usage" in whole:
        whole["usage"] = whole["usage"] | {"seconds": math.ceil(seconds)}
    return whole

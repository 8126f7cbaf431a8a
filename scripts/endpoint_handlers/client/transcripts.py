"""A speech model's result as text, subtitles or rows, with its speakers in each.

`shared` is imported late, since it is the copy that belongs to the model's folder.
"""

import functools
import itertools
from typing import TYPE_CHECKING, Any

from endpoint_handlers.console import Failure

if TYPE_CHECKING:
    from shared.speech.cues import CueLayout
    from shared.speech.segments import Segment


Reply = dict[str, Any]

SEGMENT_FIELDS = ("start", "end", "speaker", "language")


def split_layout(parameters: dict[str, Any]) -> tuple["CueLayout", dict[str, Any]]:
    """The subtitles' layout, which is done here, and the parameters that are left for the model."""
    from shared.errors import RequestError
    from shared.options import Parameters
    from shared.speech.cues import read_layout

    given = Parameters({"parameters": parameters})
    try:
        layout = read_layout(given)
    except RequestError as error:
        raise Failure(str(error)) from None
    if "response_format" in parameters:  # the model lays them out itself
        return layout, parameters
    return layout, {name: value for name, value in parameters.items() if name not in given.schemas}


def is_transcript(reply: Any) -> bool:
    """The original handlers name the text `transcription`, and OpenAI's format may be bare text."""
    text = reply.get("text", reply.get("transcription")) if isinstance(reply, dict) else reply
    return isinstance(text, str)


def as_transcript(reply: Any) -> Reply:
    if not is_transcript(reply):
        raise Failure("The model's reply holds no text. Is it a speech model?")
    result = dict(reply) if isinstance(reply, dict) else {"text": reply}
    result.setdefault("text", result.pop("transcription", None))
    return {name: value for name, value in result.items() if name != "error"}


def require_times(result: Reply) -> None:
    if not ("chunks" in result or "segments" in result):
        raise Failure("This output needs times, and the model's reply holds no `chunks`.")


def _chunks(result: Reply) -> list[dict[str, Any]]:
    """The timed parts of a reply, each with `start` and `end` as in OpenAI's formats."""
    if "chunks" not in result:
        return list(result.get("segments", ()))
    return [
        one | {"start": one["timestamp"][0], "end": one["timestamp"][1]} for one in result["chunks"]
    ]


def _segments(result: Reply, *, by_word: bool = False) -> list["Segment"]:
    from shared.speech.engine import Word
    from shared.speech.segments import Segment

    segments = []
    turns = itertools.groupby(
        _chunks(result), lambda one: (one.get("speaker"), one.get("language"))
    )
    for (speaker, language), turn in turns:
        spans = tuple(Word(chunk["text"], chunk["start"], chunk["end"]) for chunk in turn)
        part = functools.partial(Segment, speaker=speaker, language=language)
        if by_word:
            text = "".join(word.text for word in spans)
            segments.append(part(text, spans[0].start, spans[-1].end, spans))
        else:
            segments += [part(one.text, one.start, one.end) for one in spans]
    return segments


def spoken_text(result: Reply) -> str:
    """With speakers, a line for each turn."""
    from shared.speech.formats import to_text

    if any(chunk.get("speaker") for chunk in _chunks(result)):
        return to_text(_segments(result))
    return str(result["text"])


def subtitles(result: Reply, kind: str, layout: "CueLayout", *, by_word: bool) -> str:
    from shared.speech.formats import Format, render_text

    return render_text(_segments(result, by_word=by_word), Format(kind, layout))


def table_row(result: Reply, *, chunks: bool) -> Reply:
    """Without `chunks`, those that came with the speakers are left out, as the text shows them."""
    if "text" not in result:
        return result
    row = result | {"text": spoken_text(result)}
    if not chunks:
        row.pop("chunks", None)
    return row


def segment_rows(result: Reply) -> list[Reply]:
    """A recording that failed, or has no speech, keeps one row."""
    if "text" not in result:
        return [result]
    rows = []
    for number, chunk in enumerate(_chunks(result), 1):
        fields = {name: chunk[name] for name in SEGMENT_FIELDS if name in chunk}
        rows.append({"segment_number": number, **fields, "text": chunk["text"].strip()})
    remarks = {"truncated": True} if result.get("truncated") else {}
    return [row | remarks for row in rows or [{"text": ""}]]

"""Cues as SubRip and WebVTT files."""

import html
from collections.abc import Sequence

from shared.speech.cues import Cue, name_prefix

# SubRip has no escapes, and players read these as an arrow, a tag or a style.
_SRT_LOOKALIKES = str.maketrans("<>{}", "‹›()")


def _times(cue: Cue, decimal_mark: str) -> str:
    def clock(milliseconds: int) -> str:
        minutes, rest = divmod(milliseconds, 60_000)
        return (
            f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{decimal_mark}{rest % 1000:03}"
        )

    return f"{clock(cue.start)} --> {clock(cue.end)}"


def to_srt(cues: Sequence[Cue]) -> str:
    blocks, speaker = [], None
    for number, cue in enumerate(cues, 1):
        text = cue.text if cue.speaker == speaker else name_prefix(cue.speaker) + cue.text
        blocks.append(f"{number}\n{_times(cue, ',')}\n{text.translate(_SRT_LOOKALIKES)}\n\n")
        speaker = cue.speaker
    return "".join(blocks)


def to_vtt(cues: Sequence[Cue]) -> str:
    blocks = ["WEBVTT\n\n"]
    for cue in cues:
        name = html.escape(" ".join((cue.speaker or "").split()), quote=False)
        voice = f"<v {name}>" if name else ""
        blocks.append(f"{_times(cue, '.')}\n{voice}{html.escape(cue.text, quote=False)}\n\n")
    return "".join(blocks)

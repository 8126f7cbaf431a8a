"""Find the files in one that was made by joining them, of which FFmpeg would read the first."""

import itertools
import re

from shared.errors import TooLargeError

_MOST_PARTS = 10_000

# For each format: how a file opens, how many bytes come before that, and what a whole file has
# further on. An opening that comes before the last is part of the same file.
_FORMATS = [
    (re.compile(opening, re.DOTALL), before, re.compile(body))
    for opening, before, body in (
        (rb"OggS\x00\x02\x00{8}.{4}\x00{4}", 0, rb"OggS\x00[\x00\x01\x04\x05]"),
        (rb"RIFF.{4}WAVE", 0, rb"data"),
        (rb"fLaC[\x00\x80]\x00\x00\x22", 0, rb"\xff[\xf8\xf9]"),
        (rb"\x1a\x45\xdf\xa3.{1,40}?(?:webm|matroska)", 0, rb"\x1f\x43\xb6\x75"),
        (rb"ftyp(?<=\x00\x00\x00.ftyp)", 4, rb"moov"),
    )
]


def split_joined(content: bytes) -> list[bytes]:
    """Formats that are only a run of frames, such as MP3, need no splitting."""
    starts = [0]
    for opening, before, body in _FORMATS:
        if not opening.match(content, before):
            continue
        searched = 0
        for match in opening.finditer(content, before + 1):
            if body.search(content, searched, match.start()):
                starts.append(match.start() - before)
            searched = match.start()
            if len(starts) > _MOST_PARTS:
                message = f"A file may be joined from at most {_MOST_PARTS} others"
                raise TooLargeError(message, parameter="inputs")
    return [content[start:end] for start, end in itertools.pairwise([*starts, len(content)])]

"""The recordings that a command is given, and those that its parameters name."""

import base64
import mimetypes
from collections import Counter
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import kind_of, short_names
from endpoint_handlers.project.folders import list_files
from endpoint_handlers.tables.formats import TABLE_FORMATS

SUBTITLES = ("srt", "vtt")
OUTPUT_FORMATS = ("txt", "json", *SUBTITLES, *TABLE_FORMATS)

_SAMPLES = "known_speaker_references"
_RECORDINGS = """3g2 3ga 3gp 3gpp aac ac3 aif aifc aiff amr ape au avi awb caf flac flv gsm m4a m4b
m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts oga ogg ogv opus sph spx w64 wav wave weba webm wma
wmv wv"""


def find_recordings(given: list[Path]) -> list[InputItem]:
    """A file that is named is always taken. A folder is searched for the usual endings."""
    found: dict[Path, Path] = {}
    skipped: Counter[str] = Counter()
    endings = set(_RECORDINGS.split())
    for path in given:
        for file in list_files(path).values() if path.is_dir() else [path]:
            if file is path or kind_of(file) in endings:
                # A link with a name of its own gets a transcript under that name.
                found.setdefault(file.parent.resolve() / file.name, file)
            elif kind_of(file) not in OUTPUT_FORMATS and not file.name.endswith("~"):
                skipped[file.suffix.lower() or "no ending"] += 1
    if skipped:
        kinds = ", ".join(f"{kind} ({count})" for kind, count in skipped.most_common())
        note(f"Not taken for recordings, unless you name them: {kinds}")
    if not found:
        raise Failure(f"There are no recordings in {', '.join(map(str, given))}.")
    files = list(found.values())
    named = zip(short_names(files, given), files, strict=True)
    return [InputItem(name, "", file, file.stat().st_size) for name, file in named]


def _data_url(sample: Any) -> Any:
    if not isinstance(sample, str) or sample.startswith("data:"):
        return sample
    try:
        content = Path(sample).expanduser().read_bytes()
    except OSError as error:
        raise Failure(f"{_SAMPLES}: {sample[:200]} cannot be read: {error.strerror}.") from None
    kind = mimetypes.guess_type(sample)[0] or "audio/wav"  # the content decides the format
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def with_samples(parameters: dict[str, Any]) -> dict[str, Any]:
    """A known speaker's sample may be a path here, since no command line holds a data URL."""
    if not (given := parameters.get(_SAMPLES)):
        return parameters
    samples = given if isinstance(given, list) else [given]
    return parameters | {_SAMPLES: list(map(_data_url, samples))}

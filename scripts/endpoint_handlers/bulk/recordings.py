"""The recordings that a command is given, and those that its parameters name."""

import base64
import mimetypes
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.items import file_item
from endpoint_handlers.console import Failure, note
from endpoint_handlers.file_names import kind_of
from endpoint_handlers.sources import Source, short_names
from endpoint_handlers.tables.formats import TABLE_FORMATS

SUBTITLES = ("srt", "vtt")
OUTPUT_FORMATS = ("txt", "json", *SUBTITLES, *TABLE_FORMATS)

_SAMPLES = "known_speaker_references"
_ENDINGS = """3g2 3ga 3gp 3gpp aac ac3 aif aifc aiff amr ape au avi awb caf flac flv gsm m4a m4b
m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts oga ogg ogv opus sph spx w64 wav wave weba webm wma
wmv wv"""
_RECORDINGS = frozenset(_ENDINGS.split())


def is_recording(file: Source) -> bool:
    return kind_of(Path(file.inner_name)) in _RECORDINGS


def find_recordings(given: Sequence[Path | Source]) -> list[InputItem]:
    """A file that is named is always taken. A folder is searched for the usual endings."""
    found: dict[Path | str, Source] = {}
    skipped: Counter[str] = Counter()
    sources = list(map(Source.of, given))
    for source in sources:
        for file in source.files() if source.is_folder else [source]:
            path = Path(str(file))
            if file is source or is_recording(file):
                # A link with a name of its own gets a transcript under that name.
                found.setdefault(
                    path.parent.resolve() / path.name if file.path else str(file), file
                )
            elif kind_of(path) not in OUTPUT_FORMATS and not path.name.endswith("~"):
                skipped[path.suffix.lower() or "no ending"] += 1
    if skipped:
        kinds = ", ".join(f"{kind} ({count})" for kind, count in skipped.most_common())
        note(f"Not taken for recordings, unless you name them: {kinds}")
    if not found:
        raise Failure(f"There are no recordings in {', '.join(map(str, given))}.")
    files = list(found.values())
    named = zip(short_names(files, sources), files, strict=True)
    return [file_item(name, "", file) for name, file in named]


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

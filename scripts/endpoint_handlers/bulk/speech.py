"""Recordings in, and transcripts or subtitles out."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import Item
from endpoint_handlers.bulk.journal import Result
from endpoint_handlers.bulk.notes import note
from endpoint_handlers.bulk.options import BulkOptions, Destination, kind_of
from endpoint_handlers.bulk.places import output_names, protect, short_names
from endpoint_handlers.bulk.references import References
from endpoint_handlers.bulk.writers import TABLE_FORMATS, to_json, write_table, write_text
from endpoint_handlers.console import Failure, warn
from endpoint_handlers.project.folders import Folder, list_files

_SUBTITLES = ("srt", "vtt")
_FORMATS = ("txt", "json", *_SUBTITLES, *TABLE_FORMATS)
_RECORDINGS = """3g2 3ga 3gp 3gpp aac ac3 aif aifc aiff amr ape au avi awb caf flac flv gsm m4a m4b
m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mpga mts oga ogg ogv opus sph spx w64 wav wave weba webm wma
wmv wv"""


def find_recordings(given: list[Path]) -> list[Path]:
    """A file that is named is always tried. A folder is searched for the usual endings."""
    found: dict[str, Path] = {}
    skipped: Counter[str] = Counter()
    endings = set(_RECORDINGS.split())
    for path in given:
        for file in list_files(path).values() if path.is_dir() else [path]:
            if file is path or kind_of(file) in endings:
                found.setdefault(os.path.abspath(file), file)
            elif kind_of(file) not in _FORMATS:
                skipped[file.suffix.lower() or "no ending"] += 1
    if skipped:
        kinds = ", ".join(f"{kind} ({count})" for kind, count in skipped.most_common())
        note(f"Not taken for recordings, unless you name them: {kinds}")
    if not found:
        raise Failure(f"There are no recordings in {', '.join(map(str, given))}.")
    return list(found.values())


def subtitles(chunks: list[dict[str, Any]], kind: str, *, by_word: bool) -> str:
    from shared.speech.engine import Word
    from shared.speech.segments import Segment
    from shared.speech.subtitles import build_cues, to_srt, to_vtt

    spans = [Word(chunk["text"], *chunk["timestamp"]) for chunk in chunks]
    segments = [Segment(span.text, span.start, span.end) for span in spans]
    if by_word and spans:
        segments = [Segment("", spans[0].start, spans[-1].end, tuple(spans))]
    return str((to_srt if kind == "srt" else to_vtt)(build_cues(segments)))


def _choose_format(destination: Destination, files: int) -> str:
    several = files > 1 and not destination.is_folder
    kind = destination.format or ("tsv" if several else "txt")
    if destination.is_folder and kind in TABLE_FORMATS:
        raise Failure(f"A table is one file. Name it, as in --out transcripts.{kind}.")
    if several and kind == "json" and destination.path is None:
        return "jsonl"
    if several and kind not in TABLE_FORMATS:
        raise Failure(f"{files} recordings cannot share one {kind} file. Give --out a folder.")
    return kind


class SpeechJob:
    unit = "file"

    def __init__(
        self, folder: Folder, given: list[Path], options: BulkOptions, batch: int | None
    ) -> None:
        self.batch = batch
        self.sample = (folder.path / folder.table("smoke")["audio"]).read_bytes()
        self.destination = where = Destination.choose(options, _FORMATS)
        self._files = find_recordings(given)
        self._names = short_names(self._files, given)
        self.total = len(self._files)
        self._kind = _choose_format(where, self.total)
        timed = where.format in ("json", *_SUBTITLES)
        self.parameters = ({"return_timestamps": True} if timed else {}) | options.parameters
        self._references = None
        if options.references:
            named = dict(zip(self._files, self._names, strict=True))
            self._references = References(options.references.expanduser(), named, options)
        self._outputs = [where.path]
        if where.path and where.is_folder:
            names = output_names(self._names, [self._kind] * self.total)
            self._outputs = [where.path / name for name in names]
        inputs = self._files + (self._references.files if self._references else [])
        protect(inputs, [where.journal, *self._outputs])
        self._rates: list[float | None] = []
        self._columns: dict[str, Any] = {"file": None, "text": None}

    def items(self) -> Iterator[Item]:
        for name, file in zip(self._names, self._files, strict=True):
            yield Item(name, "", file, file.stat().st_size)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, file in zip(self._names, self._files, strict=True):
            digest.update(os.fsencode(name) + b"\0")
            if os.access(file, os.R_OK):
                with file.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def to_result(self, reply: Any) -> Result:
        result = dict(reply) if isinstance(reply, dict) else {"text": reply}
        # The original handlers' name for the text.
        result.setdefault("text", result.pop("transcription", None))
        if not isinstance(result["text"], str):
            raise Failure("The model's reply holds no text. Is it a speech model?")
        if self._kind in _SUBTITLES and "chunks" not in result:
            raise Failure("Subtitles need times, and the model's reply holds no `chunks`.")
        return {name: value for name, value in result.items() if name != "error"}

    def take(self, result: Result) -> None:
        index, done = len(self._rates), "error" not in result
        self._rates.append(None)
        if done and self._references:
            self._rates[index] = self._references.score(self._files[index], result["text"])
        self._columns.update(result)
        if result.get("truncated"):
            warn(f"{self._names[index]} reached the token limit, so some words are missing.")
        if done and self.destination.is_folder:
            write_text(self._outputs[index], self._render(result))

    def _render(self, result: Result) -> str:
        if self._kind in _SUBTITLES:
            by_word = str(self.parameters["return_timestamps"]).lower() == "word"
            return subtitles(result["chunks"], self._kind, by_word=by_word)
        return f"{to_json(result) if self._kind == 'json' else result['text']}\n"

    def deliver(self, results: Iterator[Result]) -> None:
        if self._kind in TABLE_FORMATS:
            columns = [name for name in self._columns if name != "error"]
            columns += ["wer", "error"] if self._references else ["error"]
            rows = (
                {name: (result | {"file": file, "wer": rate}).get(name) for name in columns}
                for file, rate, result in zip(self._names, self._rates, results, strict=False)
            )
            write_table(self.destination.path, self._kind, columns, rows)
        elif not self.destination.is_folder and "error" not in (result := next(results)):
            write_text(self.destination.path, self._render(result))
        if self._references:
            self._references.report(self.total)

"""Reference transcripts, and the word error rate against them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from endpoint_handlers.console import Failure, note
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.formats import read_table, require_texts
from endpoint_handlers.tables.header import matching
from endpoint_handlers.tables.table import Reading, TableOptions
from endpoint_handlers.tables.text_files import TextFile

_FILE_COLUMNS = ("file", "file_name", "path", "audio")
_SPEAKER = re.compile(r"^([^:\n]{1,100}): ", re.MULTILINE)


def plain_words(text: str) -> list[str]:
    """Lower case, with punctuation (apostrophes and hyphens too) read as a space."""
    letters = unicodedata.normalize("NFKC", text).lower()
    return "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in letters).split()


def _without_speakers(text: str) -> str:
    """A transcript with speakers opens every line with a name. Plain text has the odd colon."""
    names, lines = _SPEAKER.findall(text), [line for line in text.splitlines() if line.strip()]
    is_labelled = len(names) == len(lines) and (len(names) > 1 or names == ["A"])
    return _SPEAKER.sub("", text) if is_labelled else text


def _keys(name: str) -> list[str]:
    """The ways in which a reference may name a recording, from the most exact."""
    path = unicodedata.normalize("NFC", os.path.normpath(name.strip().replace("\\", "/")))
    parts = path.casefold().split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    return [key for tail in tails for key in (tail, os.path.splitext(tail)[0])]


def _listed(source: Path, options: TableOptions) -> list[tuple[str, str]]:
    table = read_table(source, replace(Reading(**vars(options)), column="text"))
    require_texts(Source.of(source), table, Reading())
    columns = [column for name in _FILE_COLUMNS for column in matching(table.columns, name)]
    if not columns:
        raise Failure(f"{source} needs the columns file and text.")
    for number, _, _, problem in table:
        if problem:
            raise Failure(f"{source}, {table.unit} {number}: {problem}.")
    return [(str(row.get(columns[0]) or ""), str(text or "")) for _, row, text, _ in table]


class References:
    def __init__(self, source: Path, recordings: Mapping[Path, str], options: TableOptions) -> None:
        """`source` is a table, a folder of .txt files, or the .txt file of a lone recording."""
        self._errors = self._words = self._scored = 0
        self.files = [source]
        if source.is_dir():
            self.files = sorted(source.rglob("*.[tT][xX][tT]"))
            names = [str(file.relative_to(source).with_suffix("")) for file in self.files]
            pairs = list(zip(names, (_read(file, options) for file in self.files), strict=True))
        elif source.suffix.lower() == ".txt" and len(recordings) == 1:
            pairs = [(name, _read(source, options)) for name in recordings.values()]
        else:
            pairs = _listed(source, options)
        self._texts = _match(recordings, pairs)
        if not self._texts:
            raise Failure(f"{source} names none of the recordings.")

    def score(self, recording: Path, text: str) -> float | None:
        """Add a transcript to the total, and give its own rate if its reference has words."""
        import jiwer  # slow to load, and most runs have no references

        if recording not in self._texts:
            return None
        expected, heard = plain_words(_without_speakers(self._texts[recording])), plain_words(text)
        counts = jiwer.process_words(" ".join(expected), " ".join(heard))
        errors = counts.substitutions + counts.deletions + counts.insertions
        self._errors += errors
        self._words += len(expected)
        self._scored += 1
        return round(errors / len(expected), 4) if expected else None

    def report(self, total: int) -> None:
        rate = f"{self._errors / self._words:.2%}" if self._words else "undefined"
        note(
            f"Word error rate: {rate} ({self._errors:,} errors in {self._words:,} words, "
            f"on {self._scored:,} of {total:,} files)"
        )


def _read(file: Path, options: TableOptions) -> str:
    return "".join(TextFile.open(Source.of(file), options.encoding).lines())


def _index(keys: Mapping[Path, list[str]]) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for recording, own in keys.items():
        for key in dict.fromkeys(own):
            index[key].append(recording)
    return index


def _match(recordings: Mapping[Path, str], pairs: Sequence[tuple[str, str]]) -> dict[Path, str]:
    """A reference's path may be the end of a recording's, or end in its name within the run."""
    by_name = _index({file: _keys(name)[:2] for file, name in recordings.items()})
    by_end = _index({file: _keys(os.path.abspath(file)) for file in recordings})
    claims = defaultdict(list)
    for name, text in pairs:
        for rank, key in enumerate(_keys(name)):
            if found := by_name.get(key) or (by_end.get(key) if rank < 2 else None):
                break
        else:
            continue
        if len({recording.parent for recording in found}) > 1:
            raise Failure(f"The reference {name} fits {found[0]} and {found[-1]}. Give its folder.")
        for recording in found:
            claims[recording].append((rank, text))
    texts = {}
    for recording, offers in claims.items():
        best = {text for rank, text in offers if rank == min(offers)[0]}
        if len(best) > 1:
            raise Failure(f"{recording} has {len(best)} different references. Keep one.")
        texts[recording] = best.pop()
    return texts

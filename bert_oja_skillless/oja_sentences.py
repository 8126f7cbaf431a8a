"""Split adverts into sentences, with exact offsets.

Layout (lines, bullets, wrapping) is read here, and sentencex finds the ends within a paragraph.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sentencex

from shared.errors import TooLargeError
from shared.values import well_formed

# The last three are what Word's Symbol and Wingdings bullets become when pasted.
_BULLETS = "•◦‣⁃∙▪▫■□●○◆◇❖►▶▸➢➤➔✓✔☑✅★\uf0b7\uf0a7\uf0d8"
# These also join words ("full-time", "développeur·se"), so they are bullets only at a start.
_DASHES = "-–—*·+>→"
_BREAKS = "\n\r\v\f\x85\u2028\u2029"

_LINE = re.compile(f"[^{_BREAKS}{_BULLETS}]+")
_ONE_BREAK = re.compile(r"\r\n?|\n")
# A mark that touches a digit is a sign or a comparison: "-5", "+49", ">3 years".
_LEAD = re.compile(rf"(?:[\s\ufeff\u200b\ufe0f]|[{re.escape(_DASHES)}](?!\d))*+")
_NUMBERING = re.compile(r"\(?(?:\d{1,2}|[a-z]|[ivx]{1,4})[.)]\s")
_INNER_STOP = re.compile(r"[.!?…؟।]\S{0,3}\s+\S|[。！？]")
_UNSPACED_STOPS = "。！？」』”）"
_OPEN_END = re.compile(r"(?:[,&/(]|\b(?:and|or|of|in|with|the|to|for|und|oder|mit|et|ou|de))$")

# The segmenter knows abbreviations by language, and these words tell which one a text is in.
_COMMON_WORDS = {
    "en": "the and you your we our with will are have of to or",
    "de": "und der das sie wir mit für von ihre oder bzw ggf",
    "fr": "et les vous nous votre pour avec une dans du",
    "es": "y una para por experiencia buscamos años",
    "it": "di che della il nel esperienza sono",
    "nl": "het een wij jij voor bij ervaring",
    "pt": "não uma você experiência ao",
    "pl": "oraz się jest pracy doświadczenie",
    "da": "og til af erfaring søger",
    "ru": "и в на с для опыт",
}
_LANGUAGE_OF = {word: code for code, words in _COMMON_WORDS.items() for word in words.split()}
_WRAPPED_WIDTH = 32  # a shorter line ended because its author ended it
_WINDOW = 4000  # the segmenter is quadratic on some punctuation
_CONTEXT = 200


class Sentence(NamedTuple):
    text: str
    start: int
    end: int


def _continues(line: str, following: str) -> bool:
    """Whether a line break only wraps a sentence."""
    line, following = line.rstrip(), following.lstrip()
    if not line or not following[:1].isalnum() or _NUMBERING.match(following):
        return False
    if _OPEN_END.search(line[-8:]):
        return True
    return len(line) >= _WRAPPED_WIDTH and line[-1] not in ".!?:;" and following[0].islower()


def _paragraphs(advert: str) -> Iterator[tuple[int, int]]:
    start = end = 0
    last = ""
    for line in _LINE.finditer(advert):
        if not (_ONE_BREAK.fullmatch(advert, end, line.start()) and _continues(last, line[0])):
            yield start, end
            start = line.start()
        last, end = line[0], line.end()
    yield start, end


def _language(text: str, otherwise: str) -> str:
    words = re.findall(r"\w+", text.lower())
    votes = Counter(_LANGUAGE_OF[word] for word in words if word in _LANGUAGE_OF)
    return max(votes, key=lambda code: (votes[code], code == otherwise), default=otherwise)


def _inner_ends(text: str, language: str) -> list[int]:
    if not _INNER_STOP.search(text):
        return []
    flat = text.replace("\r", " ").replace("\n", " ")
    # A paragraph may be in another language than its advert.
    parts = sentencex.get_sentence_boundaries(_language(flat, language), flat)
    found = {part["start_index"] + len(part["text"].rstrip()) for part in parts}
    # The segmenter also cuts inside "ASP.NET".
    return sorted(
        end
        for end in found
        if 0 < end < len(flat) and (flat[end].isspace() or flat[end - 1] in _UNSPACED_STOPS)
    )


def _sentence_ends(advert: str, start: int, end: int, language: str) -> Iterator[int]:
    if numbering := _NUMBERING.match(advert, start, end):
        start = numbering.end()
    for left in range(start, end, _WINDOW):
        origin = max(start, left - _CONTEXT)
        ends = _inner_ends(advert[origin : min(end, left + _WINDOW + _CONTEXT)], language)
        yield from (origin + n for n in ends if left <= origin + n < left + _WINDOW)
    yield end


def _past_marks(advert: str, start: int, end: int) -> int:
    marks = _LEAD.match(advert, start, end)
    return marks.end() if marks else start


def split(advert: str) -> Iterator[Sentence]:
    """Only spaces and bullet marks are left out. Offsets count code points."""
    advert = well_formed(advert)  # the reply repeats the text, and must be valid UTF-8
    language = _language(advert[:_WINDOW], "en")
    for left, right in _paragraphs(advert):
        start = _past_marks(advert, left, right)
        for end in _sentence_ends(advert, start, right, language):
            if text := advert[start:end].rstrip():
                yield Sentence(text, start, start + len(text))
            start = _past_marks(advert, max(start, end), right)


def split_adverts(adverts: Sequence[str], limit: int) -> list[list[Sentence]]:
    result = []
    room = limit
    for advert in adverts:
        result.append(list(itertools.islice(split(advert), room + 1)))
        room -= len(result[-1])
        if room < 0:
            message = f"A request may hold {limit:,} sentences (MAX_SENTENCES), and this has more"
            raise TooLargeError(message, parameter="inputs")
    return result

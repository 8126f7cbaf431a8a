"""Split adverts into sentences, with exact offsets.

Layout (lines, bullets, wrapping) is read here, and `boundaries` finds the ends in a paragraph.
"""

import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from advert_classifier.boundaries import INNER_STOP, NUMBERING, TERMINAL, inner_ends
from advert_classifier.quotes import LONGEST_PAIR
from shared.cancellation import checked
from shared.errors import TooLargeError
from shared.values import well_formed

# The last three are what Word's Symbol and Wingdings bullets become when pasted.
_BULLETS = "•◦‣⁃∙▪▫■□●○◆◇❖►▶▸➢➤➔✓✔☑✅★\uf0b7\uf0a7\uf0d8"
# These also join words ("full-time", "développeur·se"), so they are bullets only at a start.
_DASHES = "-–—*·+>→"
_BREAKS = "\n\r\v\f\x85\u2028\u2029"

# A regex holds the GIL while it matches, so `_skip` takes a longer run in several matches.
_RUN = 65_536
_LINE = re.compile(f"[^{_BREAKS}{_BULLETS}]{{0,{_RUN}}}")
_BETWEEN_LINES = re.compile(f"[{_BREAKS}{_BULLETS}]{{0,{_RUN}}}")
_SPACE = re.compile(rf"\s{{0,{_RUN}}}")
_ONE_BREAK = re.compile(r"\r\n?|\n")
# A mark that touches a digit is a sign or a comparison: "-5", "+49", ">3 years".
_LEAD = re.compile(rf"(?:[\s\ufeff\u200b\ufe0f]|[{re.escape(_DASHES)}](?!\d)){{0,{_RUN}}}+")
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
_LONGEST_SENTENCE = 1_000_000  # characters. Each is copied out of its advert, which takes memory
_CONTEXT = LONGEST_PAIR + 50  # so that a window sees both marks of a pair, and their neighbours

CharacterSpan = tuple[int, int]


class Sentence(NamedTuple):
    text: str
    start: int
    end: int


def _skip(run: re.Pattern[str], advert: str, start: int, end: int) -> int:
    """Where a run of one of the patterns above ends."""
    while (found := run.match(advert, start, end)) and found.end() - start == _RUN:
        start = found.end()
    return found.end() if found else start


def _before_spaces(advert: str, start: int, end: int) -> int:
    """Where a span ends without its last spaces. A long span is not copied."""
    while end > start and advert[end - 1].isspace():
        left = max(start, end - _CONTEXT)
        end = left + len(advert[left:end].rstrip())
    return end


def _continues(advert: str, line: CharacterSpan, following: CharacterSpan) -> bool:
    """Whether what is between two lines is a line break that only wraps a sentence."""
    if not _ONE_BREAK.fullmatch(advert, line[1], following[0]):
        return False
    start, end = line[0], _before_spaces(advert, *line)
    first = _skip(_SPACE, advert, *following)
    tail, head = advert[max(start, end - 8) : end], advert[first : min(first + 8, following[1])]
    if not tail or not head[:1].isalnum() or NUMBERING.match(head):
        return False
    if _OPEN_END.search(tail):
        return True
    ended = tail[-1] in ":;" or TERMINAL.match(tail[-1])
    return end - start >= _WRAPPED_WIDTH and not ended and head[0].islower()


def _paragraphs(advert: str) -> Iterator[CharacterSpan]:
    start, last = 0, (0, 0)
    while (left := _skip(_BETWEEN_LINES, advert, last[1], len(advert))) < len(advert):
        line = left, _skip(_LINE, advert, left, len(advert))
        if not _continues(advert, last, line):
            yield start, last[1]
            start = left
        last = line
    yield start, last[1]


def _language(text: str, otherwise: str) -> str:
    words = re.findall(r"\w+", text.lower())
    votes = Counter(_LANGUAGE_OF[word] for word in words if word in _LANGUAGE_OF)
    return max(votes, key=lambda code: (votes[code], code == otherwise), default=otherwise)


def _sentence_ends(advert: str, start: int, end: int, language: str) -> Iterator[int]:
    if numbering := NUMBERING.match(advert, start, end):
        start = numbering.end()
    latest = start
    for left in checked(range(start, end, _WINDOW)):
        if left - latest > _LONGEST_SENTENCE - _WINDOW:
            yield (latest := max(left - _WINDOW, advert.rfind(" ", left - _WINDOW, left)))
        origin = max(start, left - _CONTEXT)
        window = well_formed(advert[origin : min(end, left + _WINDOW + _CONTEXT)])
        if INNER_STOP.search(window):
            # A paragraph may be in another language than its advert.
            for place in inner_ends(window, _language(window, language)):
                if left <= origin + place < left + _WINDOW:
                    yield (latest := origin + place)
    yield end


def _spans(advert: str) -> Iterator[CharacterSpan]:
    """Only spaces and bullet marks are left out."""
    language = _language(advert[:_WINDOW], "en")
    for left, right in _paragraphs(advert):
        start = _skip(_LEAD, advert, left, right)
        for end in _sentence_ends(advert, start, right, language):
            if (last := _before_spaces(advert, start, end)) > start:
                yield start, last
            start = _skip(_LEAD, advert, max(start, end), right)


@dataclass(frozen=True, slots=True)
class Advert:
    """Iterate for its sentences. Only their offsets, which count code points, are kept."""

    text: str
    offsets: "array[int]"  # each sentence's start and end

    def __len__(self) -> int:
        return len(self.offsets) // 2

    def __iter__(self) -> Iterator[Sentence]:
        for start, end in zip(self.offsets[::2], self.offsets[1::2], strict=True):
            # The reply repeats the text, and must be valid UTF-8.
            yield Sentence(well_formed(self.text[start:end]), start, end)


def split(advert: str, most: int | None = None) -> Advert:
    spans = itertools.islice(_spans(advert), most)
    return Advert(advert, array("q", (offset for span in spans for offset in span)))


def split_adverts(adverts: Sequence[str], limit: int) -> list[Advert]:
    result = []
    budget = limit
    for advert in adverts:
        result.append(split(advert, budget + 1))
        budget -= len(result[-1])
        if budget < 0:
            message = f"A request may hold {limit:,} sentences (MAX_SENTENCES), and this has more"
            raise TooLargeError(message, parameter="inputs")
    return result

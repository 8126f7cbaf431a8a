"""Where a subtitle's text may be broken, and when each piece between those places is said."""

import bisect
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shared.speech.segments import Segment, Span

# No line opens with a closing mark, a small kana or a repeat sign, or ends with an opening mark.
_CLOSING = frozenset(
    ".,?!:;%…»”’)]}。、，．？！：；％）］｝〉》」』】〕〗〙・ー々ゝゞヽヾ〜～"
    "ぁぃぅぇぉっゃゅょゎァィゥェォッャュョヮヵヶๆฯะาำ"
)
_OPENING = frozenset("«“‘([{¿¡（［｛〈《「『【〔〖〘เแโใไ")
_SENTENCE_END = re.compile(r"[.?!…。？！؟।][\s\"'”’»」』)\]]*$")
_CLAUSE_END = re.compile(r"[,;:，、；：،—][\s\"'”’»」』)\]]*$")
_TITLE = re.compile(r"(?:[A-Z]|MM|Mr|Mrs|Ms|Dr|Pr|Prof|St|Sr|Sra|Hr|Fr)\.")
_ARTICLES = {
    "en": "a an the",
    "fr": "le la les un une des du au aux l' l’",
    "es": "el la los las un una unos unas del al",
    "it": "il lo la i gli le un uno una l' l’",
    "pt": "o a os as um uma uns umas",
    "de": "der die das den dem des ein eine einen einem einer eines",
    "nl": "de het een",
}
_ANY_ARTICLE = " ".join(_ARTICLES[code] for code in ("en", "fr", "es", "de"))
_KANA, _THAI, _HAN = map(re.compile, ("[\u3041-\u30ff]", "[\u0e01-\u0e5b]", "[\u3400-\u9fff]"))
_SPACED_WORD = re.compile(r"(?:\S|[\u00a0\u202f])+")  # a no-break space is part of it
_WIDEST_WORD = 42  # a narrower line lets a word run over, rather than cut it
_LONGEST_PARSE = 2000  # characters at a time
# Punctuation this near to where a pause falls is taken to mark it.
_SNAP_SHARE, _SNAP_LETTERS = 0.25, 30


def ends_sentence(text: str) -> bool:
    return bool(_SENTENCE_END.search(text)) and not _TITLE.fullmatch(text)


@dataclass(frozen=True)
class Phrase:
    text: str
    start: float
    end: float
    spaced: bool  # whether a space comes before it
    ends_segment: bool = False
    hangs: bool = False  # it ends in an article or a title
    pinned: bool = False  # its segment's times were given

    @property
    def ends_sentence(self) -> bool:
        return ends_sentence(self.text)

    @property
    def ends_clause(self) -> bool:
        return bool(_CLAUSE_END.search(self.text))


def _is_mark(letter: str) -> bool:
    return unicodedata.category(letter) in ("Mn", "Me", "Cf")


def width(text: str) -> int:
    """An East Asian wide character counts as two, and a combining mark as none."""
    if text.isascii():
        return len(text)
    return sum(
        0 if _is_mark(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )


@functools.cache
def _parser(name: str) -> Callable[[str], list[str]]:
    try:
        import budoux
    except ImportError:  # a user's own folder need not require it
        return list
    return getattr(budoux, f"load_default_{name}_parser")().parse


def _script(text: str, language: str | None) -> str | None:
    """The name of budoux's model, for text that is written without spaces."""
    if _THAI.search(text):
        return "thai"
    if _KANA.search(text) or (language == "ja" and _HAN.search(text)):
        return "japanese"
    return "simplified_chinese" if _HAN.search(text) else None


def _may_break(before: str, after: str) -> bool:
    closes = after[0] in _CLOSING or unicodedata.category(after[0]).startswith("M")
    return not (closes or before[-1] in _OPENING or "\u200d" in (before[-1], after[0]))


def _cut(text: str, widest: int) -> Iterator[str]:
    """Text that is too wide for a line, at the last place on each that allows a break."""
    start = allowed = used = 0
    for place, letter in enumerate(text):
        if place > start and _may_break(text[place - 1], letter):
            allowed = place
        used += width(letter)
        if used > widest and place > start:
            end = allowed if allowed > start else place
            yield text[start:end]
            start, used = end, width(text[end : place + 1])
    yield text[start:]


def _hangs(text: str, language: str | None) -> bool:
    word = text.rpartition(" ")[2]
    articles = _ANY_ARTICLE if language is None else _ARTICLES.get(language, "")
    return word.lower().lstrip('«“"(') in articles.split() or bool(_TITLE.fullmatch(word))


def _pieces(text: str, language: str | None, widest: int) -> list[str]:
    """Runs that must stay on one line, each with the space before it."""
    script, pieces = _script(text, language), list[str]()
    for number, word in enumerate(_SPACED_WORD.findall(text.strip())):
        parts = [word]
        if script:
            blocks = (word[at : at + _LONGEST_PARSE] for at in range(0, len(word), _LONGEST_PARSE))
            parts = [part for block in blocks for part in _parser(script)(block)]
        for place, part in enumerate(filter(None, parts)):
            space = " " if not place and (number or text[0].isspace()) else ""
            last = pieces[-1] if pieces else ""
            hangs = _hangs(last, language)
            clings = bool(last) and not _may_break(last, part)
            if clings and not space:
                pieces[-1] += part
            elif (clings or hangs) and width(f"{pieces[-1]}{space}{part}".strip()) <= (
                max(widest, _WIDEST_WORD) if clings else widest
            ):
                pieces[-1] += space + part
            else:
                pieces.append(space + part)
    limit = widest if script else max(widest, _WIDEST_WORD)
    return [
        part
        for piece in pieces
        for part in ([piece] if width(piece.strip()) <= limit else _cut(piece, limit))
    ]


def _letters(text: str) -> str:
    return "".join(text.split())


def _evenly(count: int, span: Span) -> list[Span]:
    start, end = span
    return list(
        itertools.pairwise(start + (end - start) * n / (count or 1) for n in range(count + 1))
    )


def _common_length(one: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def _times_from_words(segment: Segment, letters: str) -> list[Span]:
    """Each letter's span. Text that was edited takes the time of the words that it replaced."""
    spoken = [(_letters(word.text), (word.start, word.end)) for word in segment.words]
    old = "".join(text for text, _ in spoken)
    times = [span for text, whole in spoken for span in _evenly(len(text), whole)]
    if old == letters:
        return times
    head = min(_common_length(old, letters), len(old) - 1)
    tail = _common_length(old[head + 1 :][::-1], letters[head:][::-1])
    replaced, count = times[head : len(old) - tail], len(letters) - head - tail
    middle = [replaced[place * len(replaced) // count] for place in range(count)]
    return times[:head] + middle + times[len(old) - tail :]


def _times_from_speech(segment: Segment, pieces: Sequence[str]) -> list[Span]:
    """Each letter's span, where words have no times. Pauses go to the punctuation near them."""
    speech = list(segment.speech) or [(segment.start, segment.end)]
    edges = list(itertools.accumulate(len(_letters(piece)) for piece in pieces))
    total, seconds = edges[-1], sum(end - start for start, end in speech) or 1
    times: list[Span] = []
    reach = min(_SNAP_SHARE * total, _SNAP_LETTERS)
    start, left = speech[0][0], seconds

    def distance(number: int, expected: float) -> float:
        marks = 2 * bool(_SENTENCE_END.search(pieces[number])) + bool(
            _CLAUSE_END.search(pieces[number])
        )
        return abs(edges[number] - expected) - marks * reach / 2

    for (_, end), (resumes, _) in itertools.pairwise(speech):
        expected = len(times) + (total - len(times)) * min(1, (end - start) / max(left, 1e-9))
        first = bisect.bisect_right(edges, max(len(times), expected - reach))
        last = min(len(edges) - 1, bisect.bisect_right(edges, expected + reach))
        if first < last:
            edge = edges[min(range(first, last), key=lambda number: distance(number, expected))]
            times += _evenly(edge - len(times), (start, end))
            start, left = resumes, sum(b - a for a, b in speech if a >= resumes)
    return times + _evenly(total - len(times), (start, speech[-1][1]))


def split_phrases(segment: Segment, widest: int) -> list[Phrase]:
    text = segment.text or "".join(word.text for word in segment.words)
    pieces = [piece for piece in _pieces(text, segment.language, widest) if piece.strip()]
    if not pieces:
        return []
    if any(word.text.strip() for word in segment.words):
        times = _times_from_words(segment, _letters(text))
    else:
        times = _times_from_speech(segment, pieces)
    if segment.pinned:
        times[0] = segment.start, times[0][1]
        times[-1] = times[-1][0], segment.end
    edges = itertools.accumulate((len(_letters(piece)) for piece in pieces), initial=0)
    return [
        Phrase(
            piece.strip(),
            times[first][0],
            times[last - 1][1],
            piece[0] == " ",
            last == len(times),
            _hangs(piece, segment.language),
            segment.pinned,
        )
        for piece, (first, last) in zip(pieces, itertools.pairwise(edges), strict=True)
    ]

"""Where the sentences of one paragraph end.

sentencex, the segmenter, judges a full stop before a space by its lists of abbreviations.
Other scripts' terminals, stops with no space after them, and quotations are judged here.
"""

import itertools
from collections.abc import Iterator

import regex
import sentencex

from advert_classifier.abbreviations import ends_despite_abbreviation, is_abbreviation_stop
from advert_classifier.openers import opens_sentence, starts_sentence
from advert_classifier.quotes import MARKS, find_pairs

TERMINAL = regex.compile(r"\p{Sentence_Terminal}")
NUMBERING = regex.compile(r"\(?(?:\d{1,2}|[a-z]|[ivx]{1,4})[.)．]\s")
INNER_STOP = regex.compile(r"\p{Sentence_Terminal}\s*\S")
# The segmenter reads line breaks as layout, and panics on "B" with a no-break space and a stop.
_OTHER_SPACE = regex.compile(r"[^\S ]")
# The wide and small full stops also stand in numbers and names, where they are judged as "." is.
_STOP_IN_LATIN = regex.compile(r"(?<=[\p{Latin}\d])[．﹒․]|[．﹒․](?=(?i:net|ｎｅｔ))")
_OTHER_TERMINALS = regex.compile(r"[^\P{Sentence_Terminal}.!?]\p{Sentence_Terminal}*")
_STOP_AND_SPACE = regex.compile(r"(?<=\w ?)\.(?=\s+\w)")
# In German the segmenter ends no sentence before a number. No abbreviation has these endings.
_STOP_BEFORE_NUMBER = regex.compile(
    r"(?:[!?]|(?<=\p{L}{2}(?:e[lnr]?|ung|eit|alt|aft|ion|am|aub|ehr|lich))\.)(?=\s+\d)"
)
_MARKS = regex.escape(MARKS)
_UNSPACED_STOP = regex.compile(rf"(?<=[^\s.!?])[.!?]++(?=[{_MARKS}¿¡]*+[\p{{Lu}}\p{{Lo}}])")
# The segmenter skips from any opening mark to the next closing one, however far that is.
# It may see round brackets with no stop in them, since it finds lists by "(a)" and "1)".
_HIDDEN_MARK = regex.compile(rf"(?!\)|\([^()\p{{Sentence_Terminal}}]*+\))[<{_MARKS}]")
# と and っ tie a quotation to its Japanese verb.
_GOES_ON = regex.compile(r"\s*[\p{Ll},;:、，とっ]")
_AFTER_TERMINAL = regex.compile(r"(?<=^\s*|\p{Sentence_Terminal}\s*)")

_WORD_BEFORE = regex.compile(r"(?r)[^\s\p{Han}\p{Hiragana}\p{Katakana}]{0,200}")  # backwards
# A whole word with a capital, which is no part of a path or a call. Or a letter that has no case.
_WORD_AFTER = regex.compile(r"[\W\d]{0,3}(\p{Lu}[\p{Ll}\p{M}]*+(?![\w@]|[./\\(]\w|\()|\p{Lo})")
_UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_ADDRESS = regex.compile(r"://|@|www\.|\\|\.\w{2,}/")
_WHOLE_DOMAIN = regex.compile(r"(?:://(?:www\.)?+|@|www\.)[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}$")
_PLAIN_WORD = regex.compile(
    r"(?:\w+[-/'’])*(?:\p{Ll}{2,}|\p{Lu}(?:\p{Ll}{10,}|\p{Ll}+(?:ung|ungen|eit|nisse|tion|ment|nce)))"
)
_NAME_ENDINGS = frozenset(("Ai", "Com", "De", "Io", "It", "Js", "Net", "Org", "Py", "Ts"))
_SHORTEST_WORD = 3
_CONTEXT = 40  # characters that are read after a stop


def _segmenter_ends(text: str, language: str) -> Iterator[int]:
    parts = sentencex.get_sentence_boundaries(language, text)
    for part in parts:
        start, sentence = part["start_index"], part["text"].rstrip()
        yield start + len(sentence)
        # It never splits an item of a list, and takes the last item to the paragraph's end.
        if len(parts) > 1 and (numbering := NUMBERING.match(sentence)):
            inner = sentencex.get_sentence_boundaries(language, sentence[numbering.end() :])
            start += numbering.end()
            yield from (start + one["start_index"] + len(one["text"].rstrip()) for one in inner)


def _hide_mark(found: regex.Match[str]) -> str:
    return "~" if found.string[found.start() - 1 : found.start()].strip() else " "


def _is_two_words(word: str, following: str, rest: str) -> bool:
    """Tell "team.You" from "ASP.Net" and "B.Sc". `rest` is the text from `following` on."""
    last = word.rpartition(".")[2]
    short = len(last) < _SHORTEST_WORD
    if short and last.isdecimal():
        return False
    if _UNSPACED_SCRIPT.match(following):
        return len(last) != 1
    if not following.istitle():
        # Scripts with no capitals shorten a word to a few letters: "د.أحمد", "พ.ศ.".
        return len(last) > _SHORTEST_WORD
    # In a name such as "Xamarin.Forms" or "java.util.List", the first word is not a plain one.
    plain = bool(_PLAIN_WORD.fullmatch(word)) or not last[-1:].isalnum()
    if following in _NAME_ENDINGS:
        return plain and opens_sentence(rest)
    if len(following) == 1:
        return not short and rest[1:2] == " " and starts_sentence(rest)
    return plain or starts_sentence(rest)


def _ends_without_space(text: str, stop: regex.Match[str], language: str) -> bool:
    if not (after := _WORD_AFTER.match(text, stop.end())):
        return False
    word = _WORD_BEFORE.match(text, 0, stop.start())[0].lstrip(MARKS)
    rest = text[after.start(1) : after.start(1) + _CONTEXT]
    if "@" in rest.split()[0]:
        return False
    if _ADDRESS.search(word):
        return bool(_WHOLE_DOMAIN.search(word)) and opens_sentence(rest)
    if stop[0] == "." and not _is_two_words(word, after[1], rest):
        return False
    # It must also be a stop that would end a sentence if it had its space, unlike "incl.Python".
    spaced, end = f"{word}{stop[0]} {rest}", len(word) + len(stop[0])
    return ends_despite_abbreviation(spaced, end) or (
        end in _segmenter_ends(spaced, language) and not is_abbreviation_stop(spaced, end, language)
    )


def _candidates(text: str, closers: set[int], language: str) -> Iterator[int]:
    """The ends that there would be with no quotations or brackets."""
    for end in _segmenter_ends(_HIDDEN_MARK.sub(_hide_mark, text), language):
        after = end
        while after in closers:
            after += 1
        # The segmenter also cuts inside "ASP.NET".
        if text[after : after + 1].isspace() and not is_abbreviation_stop(text, end, language):
            yield end
    yield from (found.end() for found in _OTHER_TERMINALS.finditer(text))
    if language == "de":
        yield from (found.end() for found in _STOP_BEFORE_NUMBER.finditer(text))
    for found in _STOP_AND_SPACE.finditer(text):
        if ends_despite_abbreviation(text, found.end()):
            yield found.end()
    for found in _UNSPACED_STOP.finditer(text):
        if _ends_without_space(text, found, language):
            yield found.end()


def inner_ends(paragraph: str, language: str) -> list[int]:
    text = _STOP_IN_LATIN.sub(".", _OTHER_SPACE.sub(" ", paragraph))
    pairs, closers = find_pairs(text)
    enclosed = {place for pair in pairs for place in range(pair.opener + 1, pair.closer + 1)}
    # A remark within a sentence, as in "You know Java (a must!) Python and Go".
    asides = {
        pair.closer + 1
        for pair in pairs
        if pair.is_bracket and not _AFTER_TERMINAL.match(text, pair.opener)
    }
    ends = set()
    for stop in _candidates(text, closers, language):
        end = stop
        # French puts a space before a closing mark.
        while end in closers or (end + 1 in closers and text[end].isspace()):
            end += 1
        if end in enclosed or TERMINAL.match(text, end) or end == len(text):
            continue
        if end > stop and _GOES_ON.match(text, end):
            continue
        if end not in asides or opens_sentence(text[end : end + _CONTEXT]):
            ends.add(end)
    # An item's number, as in "2. Build", is no sentence.
    spans = itertools.pairwise([0, *sorted(ends)])
    return [end for start, end in spans if not NUMBERING.fullmatch(text[start : end + 1].lstrip())]

"""Pair a paragraph's quotation marks and brackets, of which adverts leave many unclosed."""

import re
from collections import defaultdict
from typing import NamedTuple

# Languages differ in which quotation mark opens, so any mark of a family can close another.
_QUOTES = ('"“”„‟＂', "'‘’‚‛`", "«»", "‹›")
# Each opener is followed by its closer.
_BRACKETS = ("()（）", "[]［］", "{}", "【】", "「」", "『』", "《》")
_FAMILY = {mark: family for family in (*_QUOTES, *_BRACKETS) for mark in family}
MARKS = "".join(_FAMILY)
_MARK = re.compile(f"[{re.escape(MARKS)}]")
_OPENING_SHAPES, _CLOSING_SHAPES = "“„‟‘‚‛«‹", "”’»›"
# Within a word, or for its lost start: "you're", "'s-Hertogenbosch", "'t", "the '90s".
_APOSTROPHE = re.compile(r"(?<=\w).\w|.(?:[stnkm]\b|\d)")
# What may close nothing: 27" in inches, a plural's apostrophe, a smiley, or a list's "b)".
_DOUBTFUL_CLOSER = re.compile(r"""(?<=\d)["”]|(?<=\w)['’]|(?:(?<=[:;-])|(?<=\s\w))\)""")
LONGEST_PAIR, _LONGEST_DOUBTFUL_PAIR = 200, 32  # characters


class Pair(NamedTuple):
    opener: int
    closer: int
    is_bracket: bool


def _opens(text: str, place: int, one_is_open: bool) -> bool:
    mark = text[place]
    if _FAMILY[mark] in _BRACKETS:
        return _FAMILY[mark].index(mark) % 2 == 0
    before, after = text[place - 1 : place].strip("([{"), text[place + 1 : place + 2]
    starts_word, ends_word = not before.strip(), not after.strip().strip(".,;:!?)]")
    if starts_word != ends_word:
        return starts_word
    # French has spaces on both sides of a mark, and Chinese on neither.
    return mark in _OPENING_SHAPES or (mark not in _CLOSING_SHAPES and not one_is_open)


def find_pairs(text: str) -> tuple[list[Pair], set[int]]:
    """The pairs that surely belong together, and the places of all closing marks."""
    pairs, closers = [], set()
    unclosed: defaultdict[str, list[int]] = defaultdict(list)
    for found in _MARK.finditer(text):
        place, family = found.start(), _FAMILY[found[0]]
        if "'" in family and _APOSTROPHE.match(text, place):
            continue
        if _opens(text, place, bool(unclosed[family])):
            unclosed[family].append(place)
            continue
        closers.add(place)
        if unclosed[family]:
            pair = Pair(unclosed[family].pop(), place, family in _BRACKETS)
            doubtful = _DOUBTFUL_CLOSER.match(text, place)
            if place - pair.opener <= (_LONGEST_DOUBTFUL_PAIR if doubtful else LONGEST_PAIR):
                pairs.append(pair)
    return pairs, closers

"""Take the keywords from a decoding that was prompted with them, and the rest from a plain one.

A prompt fixes names, but it also spoils the words around them, and on noise it is recited.
"""

import bisect
import difflib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shared.speech.engine import UNSPACED_LANGUAGES, Decoding, TokenScore

_MOST_WORDS = 12  # of the plain decoding, for one run of keywords
# How alike a keyword's spelling must be to the words that it replaces, from 0 to 1. More is needed
# where the two decodings also disagree on the words around it, since its place is then a guess.
_LEAST_SIMILARITY, _LEAST_SIMILARITY_IF_UNALIGNED = 0.3, 0.6
_NEAR_WORDS = 3
# Words over the first probability are never replaced. Those over the second, which the model held
# likelier than all others together, give way only to a keyword that is likelier and much like them.
_SURE, _LIKELY, _LEAST_SIMILARITY_IF_LIKELY = 0.85, 0.5, 0.55
_SYLLABLE_LETTERS = 3  # so short a word may be a piece of a name that was heard as several


@dataclass
class _Word:
    passage: int
    tokens: list[tuple[int, TokenScore]]

    @property
    def text(self) -> str:
        return b"".join(score.piece for _, score in self.tokens).decode(errors="replace")

    def letters_end(self) -> int:
        """Where the tokens of its closing punctuation begin."""
        texts = [score.piece.decode(errors="replace") for _, score in self.tokens]
        ends = (end for end, text in enumerate(texts, 1) if re.search(r"[\w\ufffd]", text))
        return max(ends, default=0)


def _confidence(words: Sequence[_Word]) -> float:
    """The probability of the least likely token, apart from closing punctuation."""
    scores = (score for word in words for _, score in word.tokens[: word.letters_end()])
    return math.exp(min((score.log_probability for score in scores), default=0.0))


def _may_replace(heard: Sequence[_Word], term: Sequence[_Word], similarity: float) -> bool:
    spelt = "".join(_letters(word.text) for word in term)
    if "".join(_letters(word.text) for word in heard) == spelt:
        return True  # only the case, the spaces or the hyphens change
    for word in heard:
        own = _letters(word.text)
        if _confidence([word]) >= _SURE and len(own) > _SYLLABLE_LETTERS and own not in spelt:
            return False
    confidence = _confidence(heard)
    if confidence < _LIKELY:
        return True
    return confidence < min(_SURE, _confidence(term)) and similarity >= _LEAST_SIMILARITY_IF_LIKELY


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text.casefold())


def _split(decoding: Decoding) -> list[_Word]:
    words: list[_Word] = []
    unspaced = decoding.language in UNSPACED_LANGUAGES
    for number, passage in enumerate(decoding.passages):
        for place, (token, score) in enumerate(zip(passage.tokens, passage.scores, strict=True)):
            whole = unspaced and bool(place) and not words[-1].text.endswith("\ufffd")
            if not place or whole or score.piece.startswith(b" "):
                words.append(_Word(number, []))
            words[-1].tokens.append((token, score))
    return words


def _occurrences(words: Sequence[_Word], keywords: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The runs of words that hold a keyword."""
    longest_first = sorted(keywords, key=len, reverse=True)
    choices = "|".join(r",?\s".join(map(re.escape, one.split())) for one in longest_first)
    letter = r"[^\W\u0e00-\U0010ffff]"  # of a script whose words are set off by spaces
    pattern = re.compile(f"(?<!{letter})(?:{choices})(?!{letter})", re.IGNORECASE)
    ends = list(itertools.accumulate(len(word.text) for word in words))
    for match in pattern.finditer("".join(word.text for word in words)):
        yield bisect.bisect(ends, match.start()), bisect.bisect_left(ends, match.end()) + 1


def _most_similar(term: str, keys: Sequence[str], first: int, last: int) -> tuple[float, int, int]:
    """The run among `keys[first:last]` that is most like the term in letters and in length."""
    matcher, best = difflib.SequenceMatcher(None, "", term, autojunk=False), (0.0, first, last)
    for start in range(first, last):
        for end in range(start + 1, min(last, start + _MOST_WORDS) + 1):
            matcher.set_seq1(run := "".join(keys[start:end]))
            fit = (min(len(run), len(term)) / max(len(run), len(term), 1)) ** 0.5
            if keys[start] and fit * matcher.quick_ratio() > best[0]:
                best = max(best, (fit * matcher.ratio(), start, end))
    return best


def respell(plain: Decoding, prompted: Decoding, keywords: Sequence[str]) -> Decoding:
    """Both need their tokens' scores, which hold each token's bytes."""
    old, new = _split(plain), _split(prompted)
    old_keys, new_keys = ([_letters(word.text) for word in words] for words in (old, new))
    # For each prompted word: the plain words that it may stand for, and how many share them.
    places = []
    matcher = difflib.SequenceMatcher(None, old_keys, new_keys, autojunk=False)
    for kind, first, last, start, end in matcher.get_opcodes():
        for step in range(end - start):
            same = first + step, first + step + 1, 1
            places.append(same if kind == "equal" else (first, last, end - start))
    runs: list[tuple[int, int]] = []
    for start, end in _occurrences(new, keywords):
        # Keywords side by side that stand for the same plain words are placed as one.
        joins = runs and runs[-1][1] >= start and places[start - 1] == places[start]
        runs.append((runs.pop()[0] if joins else start, end))
    merged, done = list[_Word](), 0
    for start, end in runs:
        first, last = max(done, places[start][0]), places[end - 1][1]
        anchored = last - first < len(old) or len(old) == end - start == 1
        unaligned = max(last - first, places[start][2]) > end - start + _NEAR_WORDS or not anchored
        similarity, first, last = _most_similar("".join(new_keys[start:end]), old_keys, first, last)
        if similarity < (_LEAST_SIMILARITY_IF_UNALIGNED if unaligned else _LEAST_SIMILARITY):
            continue
        if not _may_replace(old[first:last], new[start:end], similarity):
            continue
        term = [
            _Word(old[first].passage, w.tokens[: w.letters_end()] or w.tokens)
            for w in new[start:end]
        ]
        term[-1].tokens += old[last - 1].tokens[old[last - 1].letters_end() :]
        merged += old[done:first] + term
        done = last
    merged += old[done:]
    passages = []
    for number, words in itertools.groupby(merged, lambda word: word.passage):
        whole = _Word(number, [pair for word in words for pair in word.tokens])
        tokens, scores = zip(*whole.tokens, strict=True)
        passages.append(
            replace(plain.passages[number], text=whole.text, tokens=tokens, scores=scores)
        )
    return replace(plain, passages=tuple(passages))

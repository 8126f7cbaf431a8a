"""Bias a greedy search towards keywords, however the vocabulary might spell them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

# Added to a token's log-probability. Once a keyword has begun, its rest is likelier to be meant.
_OPENING_BONUS, _BONUS = 4.0, 8.0
_BONUS_A_LETTER = 0.5
_LONGEST_PIECE = 32  # bytes


class KeywordBias:
    """A trie of the keywords' bytes, whose edges are tokens. It follows each clip of one search."""

    def __init__(self, keywords: Sequence[str], pieces: Mapping[int, bytes]) -> None:
        tokens = {piece: token for token, piece in pieces.items() if piece}
        self._edges: defaultdict[bytes, dict[int, bytes]] = defaultdict(dict)
        self._spelt: defaultdict[int, bytes] = defaultdict(bytes)  # of a keyword, by the clip
        self._space = tokens.get(b" ")
        for keyword in keywords:
            spellings = {keyword, keyword[0].upper() + keyword[1:]}
            if not (b"a" in tokens and b"A" in tokens):  # it may write in one case only
                spellings |= {keyword.lower(), keyword.upper()}
            for text in (f" {spelling}".encode() for spelling in spellings):
                for start in range(len(text)):
                    for end in range(start + 1, min(len(text), start + _LONGEST_PIECE) + 1):
                        if (token := tokens.get(text[start:end])) is not None:
                            self._edges[text[:start]][token] = text[:end]

    def __call__(self, scores: np.ndarray, silent: tuple[int, ...], clip: int) -> int:
        best, spelt = int(scores.argmax()), self._spelt[clip]
        # Within a keyword a token may also take a blank's place, to spell what is not heard.
        begun = len(spelt) > 1
        if best in silent and not begun:
            return best
        edges = self._edges[spelt] if best in silent else self._edges[b""] | self._edges[spelt]

        def biased(token: int) -> float:
            if token not in edges or token in silent or token == self._space:
                return float(scores[token])
            continues = begun and token in self._edges[spelt]
            letters = len(edges[token]) - (len(spelt) if continues else 1)
            bonus = _BONUS if continues else _OPENING_BONUS
            return float(scores[token]) + bonus + _BONUS_A_LETTER * letters

        token = max((best, *edges), key=biased)
        if token not in silent:
            self._spelt[clip] = edges.get(token, b"")
        return token

"""Partial text that is never taken back: the words on which two decodings in a row agree.

This is the LocalAgreement policy of streaming speech recognition.
"""

import difflib
import re

from shared.speech.engine import UNSPACED_LETTERS

# A script that has no spaces goes a character at a time.
_WORD = re.compile(rf"\s*(?:[{UNSPACED_LETTERS}]|[^\s{UNSPACED_LETTERS}]+)")
_PUNCTUATION = re.compile(r"\W+")


def _key(word: str) -> str:
    return _PUNCTUATION.sub("", word).casefold()


class Agreement:
    """For one growing chunk of audio. Each method gives the text to add to what was sent."""

    def __init__(self) -> None:
        self.sent: list[str] = []
        self._previous: list[str] = []

    def update(self, text: str) -> str:
        words = _WORD.findall(text)
        pairs = zip(self._unsent(self._previous), self._unsent(words)[:-1], strict=False)
        self._previous = words
        # The newest word waits: the audio may end inside it, and its punctuation is a guess.
        agreed = []
        for earlier, word in pairs:
            if _key(earlier) != _key(word):
                break
            agreed.append(word)
        self.sent += agreed
        return "".join(agreed)

    def finish(self, text: str) -> str:
        return "".join(self._unsent(_WORD.findall(text)))

    def _unsent(self, words: list[str]) -> list[str]:
        """Those after the words that were sent, which a later decoding may spell or count anew."""
        sent, keys = list(map(_key, self.sent)), list(map(_key, words))
        # Only about as many words as were sent are searched, since a phrase may come again later.
        nearby = keys[: len(sent) + 2 + len(sent) // 4]
        *matches, _ = difflib.SequenceMatcher(None, sent, nearby, False).get_matching_blocks()
        shift = matches[-1].b - matches[-1].a if matches else 0
        return words[len(sent) + shift :]

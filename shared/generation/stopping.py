"""When a sequence ends, and how much of its text is safe to show before then."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from shared.completion import FinishReason

Decode = Callable[[list[int]], str]

_UNFINISHED = "\ufffd"  # what a decoder gives for part of a character
_CONTEXT_TOKENS = 4  # one character's bytes at most


@dataclass(frozen=True)
class Stopping:
    max_new_tokens: int
    tokens: Collection[int] = ()
    strings: Sequence[str] = ()


class TextDecoder:
    """Turns tokens into text one at a time, never splitting a character.

    A token is decoded behind those before it, since some tokenizers drop a leading space.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._before = decode(self._context)
        self._waiting: list[int] = []
        self._given = 0  # characters of the waiting tokens that were whole, and so went ahead

    def push(self, token: int) -> str:
        self._waiting.append(token)
        text = self._waiting_text()
        if not text or text.endswith(_UNFINISHED):
            whole = text.rstrip(_UNFINISHED)
            self._given += len(whole)
            return whole
        self._given = 0
        self._context, self._waiting = (self._context + self._waiting)[-_CONTEXT_TOKENS:], []
        self._before = self._decode(self._context)
        return text

    def _waiting_text(self) -> str:
        after = self._decode(self._context + self._waiting)
        same = os.path.commonprefix([self._before, after])  # noqa: RUF071 (text, not paths)
        return after[len(same) + self._given :]

    def flush(self, last: Sequence[int] = ()) -> str:
        """What is left when no token will follow but these."""
        self._waiting += last
        return self._waiting_text() if self._waiting else ""


class StopStrings:
    """Passes text on up to the first stop string, holding back what could be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""
        self.found = False

    def push(self, more: str) -> str:
        text = self.held + more
        matches = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if matches:
            # The first to be complete wins, so the result is the same however the text is cut up.
            self.held, self.found = "", True
            return text[: min(matches)[1]]
        safe = next((at for at in range(len(text)) if self._could_start(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _could_start(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._strings)


class Continuation:
    """One sequence's new tokens and text. A stop token counts as generated, but adds no text."""

    def __init__(self, rule: Stopping, decode: Decode, prompt: Sequence[int] = ()) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None if rule.max_new_tokens else "length"
        self._rule = rule
        self._decoder = TextDecoder(decode, prompt)
        self._stops = StopStrings(rule.strings)

    def push(self, token: int) -> str:
        """Take the next token, and give the text that has become final."""
        self.tokens.append(token)
        ended = token in self._rule.tokens
        last = ended or len(self.tokens) >= self._rule.max_new_tokens
        more = "" if ended else self._decoder.push(token)
        shown = self._stops.push(more + self._decoder.flush() if last else more)
        if self._stops.found:
            self.finish_reason = "stop_sequence"
        elif last:
            self.finish_reason = "eos_token" if ended else "length"
            shown += self._stops.held
        self.text += shown
        return shown

    def extend(self, tokens: Sequence[int]) -> None:
        """Take a whole finished sequence, which is much faster. There must be no stop strings."""
        self.tokens += tokens
        ended = tokens[-1] in self._rule.tokens
        self.text = self._decoder.flush(tokens[:-1] if ended else tokens)
        self.finish_reason = "eos_token" if ended else "length"

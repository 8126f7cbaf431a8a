"""Tokenize and detokenize a long prompt a window at a time, with the result of one call.

One call takes over 150 bytes a character, and decoding holds the GIL throughout.
"""

import os
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tokenizers

WINDOW = 65_536  # characters or tokens
_MARGIN = 512  # characters: a window's edge changes no token that is further in
_STARTS_TRIED = 32
_CONTEXT_TOKENS = 16
_CHARACTER_BYTES = 4
_PART_OF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class _Window:
    ids: list[int]
    starts: list[int]  # each token's, in the whole text
    start: int
    end: int

    @classmethod
    def read(cls, tokenizer: tokenizers.Tokenizer, text: str, start: int, end: int) -> "_Window":
        (encoding,) = tokenizer.encode_batch([text[start:end]], add_special_tokens=False)
        return cls(encoding.ids, [start + first for first, _ in encoding.offsets], start, end)

    def between(self, start: int, end: int) -> tuple[list[int], list[int]]:
        tokens = slice(bisect_left(self.starts, start), bisect_left(self.starts, end))
        return self.ids[tokens], self.starts[tokens]


def _following(tokenizer: tokenizers.Tokenizer, text: str, window: _Window) -> _Window | None:
    """An overlapping window that agrees with this one on the tokens around their seam."""
    seam = window.end - 2 * _MARGIN
    expected = window.between(seam, seam + _MARGIN)
    earlier = window.between(seam - 2 * _MARGIN, seam - _MARGIN)[1]
    latest = earlier[-1] if earlier else seam - _MARGIN
    # In a repeating text, a start that is out of step with the tokens stays out of step.
    for start in range(latest, latest - _STARTS_TRIED, -1):
        trial = _Window.read(tokenizer, text, start, window.end)
        if trial.between(seam, seam + _MARGIN) == expected:
            following = _Window.read(tokenizer, text, start, seam + WINDOW)
            return following if following.between(seam, seam + _MARGIN) == expected else None
    return None


def encode(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = True
) -> "array[int]":
    if len(text) <= WINDOW:
        # Only the batch form releases the GIL, which the model's thread needs.
        (encoding,) = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return array("i", encoding.ids)
    sample = tokenizer.encode("a", add_special_tokens=add_special_tokens)
    own = [place for place, owner in enumerate(sample.sequence_ids) if owner is not None] or [0]
    tokens = array("i", sample.ids[: own[0]])  # such as a start-of-text token
    done = 0
    window = _Window.read(tokenizer, text, 0, WINDOW)
    while window.end < len(text):
        if following := _following(tokenizer, text, window):
            seam = window.end - 2 * _MARGIN
            tokens.extend(window.between(done, seam)[0])
            done, window = seam, following
        else:
            window = _Window.read(tokenizer, text, window.start, 2 * window.end - window.start)
    tokens.extend(window.between(done, len(text) + 1)[0])
    tokens.extend(sample.ids[own[-1] + 1 :])
    return tokens


def decode(decode_all: Callable[[list[int]], str], tokens: Sequence[int]) -> str:
    def part(start: int, end: int) -> str:
        return decode_all(list(tokens[start:end]))

    def character_start(near: int) -> int:
        """Some tokenizers spell a character in several tokens, and spoil a run that is cut."""
        for start in range(near, near + _CHARACTER_BYTES):
            heads = [part(start, start + 1 + more) for more in range(_CHARACTER_BYTES)]
            spells_the_mark = heads[2] == _PART_OF_A_CHARACTER  # a prompt may hold its three bytes
            if spells_the_mark or not all(h.startswith(_PART_OF_A_CHARACTER) for h in heads):
                return start
        return near

    if len(tokens) <= WINDOW:
        return part(0, len(tokens))
    done = character_start(WINDOW)
    texts = [part(0, done)]
    while done < len(tokens):
        # A token is decoded behind those before it, since some tokenizers drop a leading space.
        start, end = character_start(done - _CONTEXT_TOKENS), character_start(done + WINDOW)
        before, after = part(start, done), part(start, end)
        same = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (text, not paths)
        texts[-1] = texts[-1].removesuffix(before[same:])
        texts.append(after[same:])
        done = end
    return "".join(texts)

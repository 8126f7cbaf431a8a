"""Group a passage's tokens into words."""

from collections.abc import Callable, Iterator, Sequence

from shared.speech.engine import Word

Detokenize = Callable[[Sequence[int]], str]

_OPENING_MARKS = frozenset("\"'“‘«¿¡([{-–—")


def _characters(tokens: Sequence[int], decode: Detokenize) -> Iterator[tuple[str, int, int]]:
    """The shortest runs of tokens that are whole characters, as text, first token and end."""
    start = 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[start:end])
        if not text.endswith("\ufffd") or end == len(tokens):
            yield text, start, end
            start = end


def split_words(
    tokens: Sequence[int], decode: Detokenize, spaced: bool
) -> list[tuple[Word, int, int]]:
    """Each word with its punctuation, and the span of its letters' tokens. Marks take no time."""
    groups: list[list[tuple[str, int, int]]] = []
    spoken = False  # whether the last group has a letter yet
    for piece in _characters(tokens, decode):
        text = piece[0]
        has_letters = any(map(str.isalnum, text))
        after_space = text[:1].isspace() or (bool(groups) and groups[-1][-1][0][-1:].isspace())
        opens = text[:1].isspace() and text.strip()[:1] in _OPENING_MARKS
        if not groups or (spoken and (opens or (has_letters and (after_space or not spaced)))):
            groups.append([])
            spoken = False
        groups[-1].append(piece)
        spoken |= has_letters
    words = []
    for group in groups:
        said = [piece for piece in group if any(map(str.isalnum, piece[0]))] or group
        text = "".join(text for text, _, _ in group)
        word = Word(text, 0.0, 0.0, tuple(tokens[group[0][1] : group[-1][2]]))
        words.append((word, said[0][1], said[-1][2]))
    return words

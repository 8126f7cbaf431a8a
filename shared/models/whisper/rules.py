"""Which tokens Whisper may write next. Every engine applies these same tensor functions."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

TIMESTAMPS = 1501  # from 0 to 30 s. Tokens that a fine-tune added come after them, and are words
_LATEST_FIRST_TIMESTAMP = 50  # one second in


@dataclass(frozen=True)
class TokenRules:
    """Plain numbers, so that they can travel to another process."""

    end: int
    first_timestamp: int
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    timestamps: bool = False


@functools.lru_cache(maxsize=256)
def token_tensor(tokens: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since copying to a GPU at each step would wait for it."""
    return torch.tensor(tokens, device=device)


def apply_rules(scores: Tensor, history: Tensor, rules: TokenRules) -> None:
    """Mask `scores` [..., vocabulary] in place, without waiting for the device.

    `history` is the generated tokens, with -1 for none. It ends with the last two.
    """
    everywhere = torch.ones_like(history[..., :1], dtype=torch.bool)
    suppress_tokens(scores, history, everywhere, rules)
    if rules.timestamps:
        apply_timestamp_rules(scores, history, everywhere, rules)


def suppress_tokens(scores: Tensor, history: Tensor, where: Tensor, rules: TokenRules) -> None:
    first_step = where & (history[..., -1:] < 0)
    for tokens, rows in ((rules.suppressed, where), (rules.suppressed_first, first_step)):
        if tokens:
            columns = token_tensor(tokens, scores.device)
            scores[..., columns] = scores[..., columns].masked_fill(rows, -torch.inf)


def apply_timestamp_rules(
    scores: Tensor, history: Tensor, where: Tensor, rules: TokenRules
) -> None:
    first, added_from = rules.first_timestamp, rules.first_timestamp + TIMESTAMPS
    added = scores[..., added_from:]
    if added.shape[-1]:
        history = history.masked_fill(history >= added_from, 0)  # any word will do
    last, before_last = history[..., -1:], history[..., -2:-1]
    fresh = last < 0
    opened = (last >= first) & ((before_last >= first) | (before_last < 0))
    closed = (last >= first) & ~opened
    words, others, times = (
        scores[..., : rules.end],
        scores[..., rules.end : first],
        scores[..., first:added_from],
    )
    others[..., 1:].masked_fill_(where, -torch.inf)

    # Time never runs back. A segment may open where the last closed, but may not be empty.
    latest = history.amax(-1, keepdim=True) - first
    steps = torch.arange(times.shape[-1], device=scores.device)
    too_early = steps < latest + (~closed).long()
    too_late = fresh & (steps > _LATEST_FIRST_TIMESTAMP)
    times.masked_fill_(where & (opened | too_early | too_late), -torch.inf)

    # A timestamp comes next when all of them together outweigh every other token.
    best_word = words.amax(-1, keepdim=True)
    if added.shape[-1]:
        best_word = best_word.maximum(added.amax(-1, keepdim=True))
    best_word = best_word.masked_fill(closed, -torch.inf)
    forced = fresh | (times.logsumexp(-1, keepdim=True) > best_word.maximum(others[..., :1]))
    others.masked_fill_(where & forced, -torch.inf)
    no_words = torch.zeros_like(best_word).masked_fill_(where & (forced | closed), -torch.inf)
    words += no_words
    if added.shape[-1]:
        added += no_words

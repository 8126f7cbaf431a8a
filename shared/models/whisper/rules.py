"""Which tokens Whisper may write next. Every engine applies these same tensor functions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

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


def history_tensor(histories: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """What each row has generated, padded on the left with -1 to at least two columns."""
    longest = max(2, *map(len, histories))
    padded = [[-1] * (longest - len(history)) + list(history) for history in histories]
    return torch.tensor(padded, device=device)


def apply_rules(scores: Tensor, history: Tensor, rules: TokenRules) -> None:
    """Mask `scores` [rows, vocabulary] in place, without waiting for the device."""
    fresh = history[:, -1:] < 0
    if rules.suppressed:
        scores.index_fill_(1, token_tensor(rules.suppressed, scores.device), -torch.inf)
    if rules.suppressed_first:
        columns = token_tensor(rules.suppressed_first, scores.device)
        scores[:, columns] = scores[:, columns].masked_fill(fresh, -torch.inf)
    if rules.timestamps:
        _apply_timestamp_rules(scores, history, rules)


def _apply_timestamp_rules(scores: Tensor, history: Tensor, rules: TokenRules) -> None:
    first = rules.first_timestamp
    last, before_last = history[:, -1:], history[:, -2:-1]
    fresh = last < 0
    opened = (last >= first) & ((before_last >= first) | (before_last < 0))
    closed = (last >= first) & ~opened
    words, others, times = scores[:, : rules.end], scores[:, rules.end : first], scores[:, first:]
    others[:, 1:] = -torch.inf

    # Time never runs back. A passage may open where the last closed, but may not be empty.
    latest = history.amax(1, keepdim=True) - first
    steps = torch.arange(times.shape[1], device=scores.device)
    too_early = steps < latest + (~closed).long()
    times.masked_fill_(opened | too_early | (fresh & (steps > _LATEST_FIRST_TIMESTAMP)), -torch.inf)

    # A timestamp comes next when all of them together outweigh every other token.
    best_word = words.amax(1, keepdim=True).masked_fill(closed, -torch.inf)
    forced = fresh | (times.logsumexp(1, keepdim=True) > best_word.maximum(others[:, :1]))
    others.masked_fill_(forced, -torch.inf)
    words += torch.zeros_like(best_word).masked_fill_(forced | closed, -torch.inf)

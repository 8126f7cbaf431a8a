"""Discourage repeats, as transformers does. Both change `scores` [rows, vocabulary] in place."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def penalize_repeats(scores: Tensor, histories: Sequence[Sequence[int]], penalty: float) -> None:
    """Lower the score of each token in a row's history. No history may be empty."""
    if penalty == 1:
        return
    longest = max(map(len, histories))
    padded = [[*history, *[history[0]] * (longest - len(history))] for history in histories]
    seen = torch.from_numpy(np.array(padded, np.int64)).to(scores.device)
    old = scores.gather(1, seen)
    scores.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty))


def ban_repeated_ngrams(scores: Tensor, histories: Sequence[Sequence[int]], size: int) -> None:
    if not size:
        return
    for row, history in enumerate(histories):
        tail = history[len(history) - size + 1 :]
        banned = [
            history[start + size - 1]
            for start in range(len(history) - size + 1)
            if history[start : start + size - 1] == tail
        ]
        if banned:
            scores[row, banned] = -torch.inf

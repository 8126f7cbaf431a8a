"""Logits to the reply's labels and scores."""

from typing import Any

import numpy as np
from oja_request import Options
from oja_sentences import Sentence

Scores = list[dict[str, Any]]

_DECIMALS = 6


def _apply(function: str, logits: np.ndarray) -> np.ndarray:
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if function == "softmax":
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    return logits


def format_scores(logits: np.ndarray, options: Options) -> list[Scores]:
    scores = _apply(options.function, logits.astype(np.float64)).round(_DECIMALS)
    if options.top_k is None:
        order = np.broadcast_to(np.arange(logits.shape[1]), logits.shape)
    else:
        order = np.argsort(-logits, axis=-1, kind="stable")[:, : options.top_k]
    return [
        [{"label": options.labels[number], "score": row[number]} for number in numbers]
        for row, numbers in zip(scores.tolist(), order.tolist(), strict=True)
    ]


def format_adverts(adverts: list[list[Sentence]], scores: list[Scores]) -> list[Any]:
    remaining = iter(scores)
    return [
        [{**sentence._asdict(), "scores": next(remaining)} for sentence in advert]
        for advert in adverts
    ]

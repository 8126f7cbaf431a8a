"""Logits to the reply's labels and scores."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from advert_classifier.request import ClassificationOptions
from advert_classifier.sentences import Advert
from shared.lazy import materialize

Scores = list[dict[str, Any]]

_DECIMALS = 6
_SCORES_AT_ONCE = 65_536


def _apply(function: str, logits: np.ndarray) -> np.ndarray:
    if function == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if function == "softmax":
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    return logits


def format_scores(all_logits: np.ndarray, options: ClassificationOptions) -> Iterator[Scores]:
    rows = max(1, _SCORES_AT_ONCE // all_logits.shape[1])
    for start in range(0, len(all_logits), rows):
        logits = all_logits[start : start + rows]
        scores = _apply(options.function, logits.astype(np.float64)).round(_DECIMALS)
        if options.top_k is None:
            order = np.broadcast_to(np.arange(logits.shape[1]), logits.shape)
        else:
            order = np.argsort(-logits, axis=-1, kind="stable")[:, : options.top_k]
        for row, numbers in zip(scores.tolist(), order.tolist(), strict=True):
            yield [{"label": options.labels[number], "score": row[number]} for number in numbers]


def format_adverts(
    adverts: list[Advert], scores: Iterator[Scores], *, with_text: bool
) -> Iterator[Any]:
    """Read each advert's sentences to their end before the next advert."""
    for advert in adverts:
        sentences = ({**sentence._asdict(), "scores": next(scores)} for sentence in advert)
        yield {"text": advert.text, "sentences": sentences} if with_text else sentences


def with_lists(reply: Iterator[Any]) -> list[Any]:
    """`materialize`, which does not look inside an HTML advert's object."""
    return [
        one | {"sentences": list(one["sentences"])} if isinstance(one, dict) else one
        for one in materialize(reply)
    ]

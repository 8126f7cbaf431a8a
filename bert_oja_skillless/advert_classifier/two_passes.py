"""Score texts in 8 bits, and those that come out near a decision again at higher precision."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from advert_classifier.plan import LogitsFunction
from advert_classifier.tokens import Tokens

# In log-odds, where 8 bits err by up to 0.6. Above this, a score of 0.92, that moves it by 0.04.
SURE_MARGIN = 2.5
CALIBRATED_MARGIN = 2.0  # a score of 0.88, for calibrated products, which err less
# A model that is seldom sure would pay for both passes, so a sample of a large batch goes first.
_LARGE_BATCH = 32  # texts
_SAMPLE_STRIDE = 4
_MOST_UNCERTAIN = 0.6  # if more of the sample is uncertain, the rest skips the 8-bit pass


def uncertain(logits: np.ndarray, function: str, margin: float = SURE_MARGIN) -> np.ndarray:
    """Which rows lie near a decision."""
    if function == "sigmoid":
        margins = np.abs(logits).min(-1)
    else:
        ranked = np.sort(logits)
        margins = ranked[:, -1] - np.logaddexp.reduce(ranked[:, :-1], -1)
    return ~(margins >= margin)


def in_two_passes(
    batch: Sequence[Tokens],
    draft: LogitsFunction,
    model: LogitsFunction,
    function: str,
    margin: float = SURE_MARGIN,
) -> np.ndarray:
    """Logits [texts, labels]. `function` is what turns them into scores."""
    stride = _SAMPLE_STRIDE if len(batch) >= _LARGE_BATCH else 1
    sample, sampled = draft(batch[::stride]), np.arange(len(batch)) % stride == 0
    logits = np.zeros((len(batch), sample.shape[1]), sample.dtype)  # zeros count as uncertain
    logits[sampled] = sample

    def score(scorer: LogitsFunction, chosen: np.ndarray) -> None:
        if chosen.any():
            logits[chosen] = scorer(list(compress(batch, chosen)))

    if uncertain(sample, function, margin).mean() <= _MOST_UNCERTAIN:
        score(draft, ~sampled)
    score(model, uncertain(logits, function, margin))
    return logits

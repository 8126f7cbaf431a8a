"""Precision, recall and F1, as scikit-learn defines them. A share of nothing is 0."""

import bisect
import statistics
from collections import Counter
from collections.abc import Sequence

Confusion = Counter[tuple[str, str]]  # rows, by their true label and their predicted one


def label_figures(labels: Sequence[str], counts: Confusion) -> list[tuple[str, list[float], int]]:
    """Each label's precision, recall and F1, and its true rows. Their macro average comes last."""
    true, given = Counter[str](), Counter[str]()
    for (actual, predicted), count in counts.items():
        true[actual] += count
        given[predicted] += count
    rows = []
    for label in labels:
        right, actual_rows, given_rows = counts[label, label], true[label], given[label]
        f1 = 2 * right / (actual_rows + given_rows)
        rows.append(
            (label, [right / (given_rows or 1), right / (actual_rows or 1), f1], actual_rows)
        )
    macro = map(statistics.fmean, zip(*(figures for _, figures, _ in rows), strict=True))
    return [*rows, ("Macro average", list(macro), counts.total())]


def best_threshold(negatives: Sequence[float], positives: Sequence[float]) -> tuple[float, float]:
    """The least score to call positive that gives the best F1, and that F1."""
    negatives, positives = sorted(negatives), sorted(positives)

    def f1(threshold: float) -> float:
        right = len(positives) - bisect.bisect_left(positives, threshold)
        wrong = len(negatives) - bisect.bisect_left(negatives, threshold)
        return 2 * right / (len(positives) + right + wrong)

    best = max(positives, key=f1)
    return best, f1(best)

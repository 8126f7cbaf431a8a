"""Precision, recall and F1, as scikit-learn defines them. A share of nothing is 0."""

import bisect
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Figures(NamedTuple):
    precision: float
    recall: float
    f1: float
    rows: int  # that truly have the label


class Confusion:
    def __init__(self, labels: Sequence[str], counts: Counter[tuple[str, str]]) -> None:
        """`counts` is by the true label and the predicted one."""
        self.labels, self.counts, self.total = labels, counts, counts.total()
        self.correct = sum(counts[label, label] for label in labels)
        self.accuracy = self.correct / self.total
        self._true, self._predicted = Counter[str](), Counter[str]()
        for (true, predicted), count in counts.items():
            self._true[true] += count
            self._predicted[predicted] += count

    def figures(self, label: str) -> Figures:
        right, true, given = self.counts[label, label], self._true[label], self._predicted[label]
        return Figures(right / (given or 1), right / (true or 1), 2 * right / (true + given), true)

    def macro_average(self) -> Figures:
        precision, recall, f1, _ = map(
            statistics.fmean, zip(*map(self.figures, self.labels), strict=True)
        )
        return Figures(precision, recall, f1, self.total)


def best_threshold(negatives: Sequence[float], positives: Sequence[float]) -> tuple[float, float]:
    """The least score to call positive that gives the best F1, and that F1."""
    negatives, positives = sorted(negatives), sorted(positives)

    def f1(threshold: float) -> float:
        right = len(positives) - bisect.bisect_left(positives, threshold)
        wrong = len(negatives) - bisect.bisect_left(negatives, threshold)
        return 2 * right / (len(positives) + right + wrong)

    best = max(positives, key=f1)
    return best, f1(best)

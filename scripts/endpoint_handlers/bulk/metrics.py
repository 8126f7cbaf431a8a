"""Precision, recall and F1, as scikit-learn defines them. A share of nothing is 0."""

import bisect
import statistics
from collections import Counter
from collections.abc import Sequence

Confusion = Counter[tuple[str, str]]  # rows, by their true label and their predicted one
Figures = tuple[str, list[float], int]  # a name, its precision, recall and F1, and its true rows


def _figures(right: int, true: int, given: int) -> list[float]:
    return [right / (given or 1), right / (true or 1), 2 * right / (true + given or 1)]


def label_figures(
    labels: Sequence[str], right: Counter[str], true: Counter[str], given: Counter[str]
) -> list[Figures]:
    """Each label's, from its counts of rows. Their macro average comes last."""
    rows = [(one, _figures(right[one], true[one], given[one]), true[one]) for one in labels]
    macro = map(statistics.fmean, zip(*(figures for _, figures, _ in rows), strict=True))
    return [*rows, ("Macro average", list(macro), true.total())]


def micro_average(right: Counter[str], true: Counter[str], given: Counter[str]) -> Figures:
    return "Micro average", _figures(right.total(), true.total(), given.total()), true.total()


def label_counts(counts: Confusion) -> tuple[Counter[str], Counter[str], Counter[str]]:
    """For each label, the rows where it is right, where it is true, and where it was given."""
    right, true, given = Counter[str](), Counter[str](), Counter[str]()
    for (actual, predicted), count in counts.items():
        right[actual] += count * (actual == predicted)
        true[actual] += count
        given[predicted] += count
    return right, true, given


def best_threshold(negatives: Sequence[float], positives: Sequence[float]) -> tuple[float, float]:
    """The least score to call positive that gives the best F1, and that F1."""
    negatives, positives = sorted(negatives), sorted(positives)

    def f1(threshold: float) -> float:
        right = len(positives) - bisect.bisect_left(positives, threshold)
        wrong = len(negatives) - bisect.bisect_left(negatives, threshold)
        return 2 * right / (len(positives) + right + wrong)

    best = max(positives, key=f1)
    return best, f1(best)

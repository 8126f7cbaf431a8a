"""A classifier's labels beside the true ones, as people type them."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from endpoint_handlers.bulk.columns import SCORE, label_scores
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.metrics import (
    Confusion,
    Figures,
    best_threshold,
    label_counts,
    label_figures,
)
from endpoint_handlers.console import Failure, aligned
from endpoint_handlers.tables.header import folded
from endpoint_handlers.tables.table import listed

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0+)?")
BOOLEANS = {"false": "0", "no": "0", "true": "1", "yes": "1"}
_MOST_SHOWN = 30  # labels in the confusion matrix


def label_key(label: Any) -> str:
    """Letter case does not count, and 1, "1" and "1.0" are one label."""
    number = _WHOLE_NUMBER.fullmatch(text := folded(label))
    return str(int(number[1])) if number else text


def match_labels(typed: Iterable[str], labels: Sequence[str], *, in_order: bool) -> dict[str, str]:
    """The model's label for each typed one that has one: by its name, or else by its number."""
    names = {label_key(label): label for label in labels}
    if len(labels) <= 2:
        names = {BOOLEANS.get(key, key): label for key, label in names.items()} | names
    matched = {key: names[key] for key in typed if key in names}
    others = {key: BOOLEANS.get(key, key) if len(labels) <= 2 else key for key in typed}
    numbers = {key: n for key, n in others.items() if key not in names and n.isdecimal()}
    # Numbers past the last label count from 1, or mean something else, and all would be misread.
    by_place = in_order and all(int(number) < len(labels) for number in numbers.values())
    for key, number in numbers.items():
        if label := names.get(f"label_{number}") or names.get(number):
            matched[key] = label
        elif by_place and not any(name.isdecimal() for name in names):
            matched[key] = labels[int(number)]
    return matched


class TrueLabels:
    def __init__(self, typed: Iterable[Any]) -> None:
        self._typed = {label_key(label): str(label).strip() for label in typed if label is not None}
        self._labels: dict[str, None] = {}  # the model's
        self._in_order = True  # whether every result has scored them all, in the same order
        self._checked = False
        self._matched: dict[str, str] | None = None
        self._counts: Confusion = Counter()
        self._scores = array("d"), array("d")  # the second label's, by whether it is the true one

    def check(self, result: ItemResult) -> None:
        """Stop at the first result if the figures would mean nothing."""
        if self._checked:
            return
        if "label" not in result:
            raise Failure("--truth needs labels, and the model's reply holds none.")
        labels = list(label_scores(result))
        if len(labels) > 1 and not self._fits(labels):
            raise Failure(
                f"The true labels are {listed(self._typed.values())}, and the model's are "
                f"{listed(labels)}. Use its names, or numbers from 0. The classifier gives "
                "its config's names with -p label_names=true."
            )
        self._checked = True

    def _fits(self, labels: list[str]) -> bool:
        return bool(match_labels(self._typed, labels, in_order=True))

    def learn_labels(self, result: ItemResult) -> None:
        if "label" in result:
            scored = list(label_scores(result))
            self._labels.update(dict.fromkeys([*scored, str(result["label"])]))
            self._in_order &= scored == list(self._labels)

    def add(self, typed: Any, result: ItemResult) -> bool | None:
        """Count a row, and say whether the model was right. Call it after every `learn_labels`."""
        if typed is None or "label" not in result:
            return None
        if self._matched is None:
            self._matched = match_labels(self._typed, list(self._labels), in_order=self._in_order)
        key, predicted = label_key(typed), str(result["label"])
        true = self._matched.get(key, self._typed[key])
        self._counts[true, predicted] += 1
        if len(self._labels) == 2 and self._in_order:
            _, second = self._labels
            self._scores[true == second].append(result[SCORE + second])
        return true == predicted

    def report(self, total: int) -> str:
        if not self._counts:
            return "No row has both a true label and a result."
        seen = {label for pair in self._counts for label in pair}
        labels = [label for label in self._labels if label in seen]
        unknown = sorted(seen - set(labels))
        labels += unknown
        correct, counted = sum(self._counts[one, one] for one in labels), self._counts.total()
        lines = [f"Accuracy: {correct / counted:.4f} ({correct:,} of {counted:,} rows)"]
        if left_out := total - counted:
            lines.append(f"Rows with no true label or no result are left out: {left_out:,}")
        if unknown:
            lines.append(f"The model never gave the true labels {listed(unknown)}.")
        for key, label in (self._matched or {}).items():
            if label_key(label) not in (key, f"label_{key}"):
                lines.append(f"The true label {self._typed[key]} is read as {label}.")
        figures = label_figures(labels, *label_counts(self._counts))
        lines += ["", *figure_lines(figures), "", *_matrix(labels, self._counts)]
        if all(self._scores):
            threshold, f1 = best_threshold(*self._scores)
            rule = f"{SCORE}{list(self._labels)[1]} >= {threshold}"
            lines += ["", f"Best threshold: {rule} gives F1 {f1:.4f}"]
        return "\n".join(lines)


def figure_lines(rows: Sequence[Figures]) -> list[str]:
    cells = [[name, *(f"{x:.4f}" for x in figures), f"{true:,}"] for name, figures, true in rows]
    return aligned([["Label", "Precision", "Recall", "F1", "Rows"], *cells])


def _matrix(labels: Sequence[str], counts: Confusion) -> list[str]:
    if len(labels) > _MOST_SHOWN:  # too wide to read, so each cell that is not 0 gets a line
        cells = [[*pair, f"{count:,}"] for pair, count in counts.most_common()]
        return aligned([["True", "Predicted", "Rows"], *cells])
    rows = [[true, *(f"{counts[true, given]:,}" for given in labels)] for true in labels]
    return aligned([["True \\ predicted", *labels], *rows])

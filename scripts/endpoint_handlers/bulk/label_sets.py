"""A multi-label head's labels beside the true ones, of which a row may have any number."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.metrics import label_figures, micro_average
from endpoint_handlers.bulk.truth import BOOLEANS, TrueLabels, figure_lines, label_key, match_labels
from endpoint_handlers.tables.table import listed

_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_SEPARATOR = re.compile(r"[,;|]|(?<=[\d.])\s+(?=\d)")


def _hashable(cell: Any) -> Hashable:
    return tuple(map(str, cell)) if isinstance(cell, list) else str(cell).strip()


def split_labels(cell: Hashable, known: Iterable[str]) -> list[str]:
    """A cell is a list, the name of one label, or a list as JSON, Python or a person writes it."""
    if isinstance(cell, tuple):
        return list(cell)
    text = str(cell)
    if label_key(text) in map(label_key, known):
        return [text]
    if text.startswith("[") and text.endswith("]"):
        with contextlib.suppress(ValueError):
            return list(map(str, json.loads(text)))
        if quoted := _QUOTED.findall(text := text[1:-1]):
            return list(map("".join, quoted))
    return [part.strip() for part in _SEPARATOR.split(text) if part.strip()]


class TrueLabelSets(TrueLabels):
    def __init__(self, typed: Iterable[Any]) -> None:
        super().__init__(())
        self._cells = {_hashable(cell) for cell in typed if cell is not None}
        self._sets: dict[Hashable, set[str]] | None = None
        self._right, self._true, self._given = Counter[str](), Counter[str](), Counter[str]()
        self._rows = self._exact = 0

    def _read(self, labels: list[str]) -> dict[Hashable, set[str]]:
        """The true labels that each cell stands for."""
        split = {cell: split_labels(cell, labels) for cell in self._cells}
        keys = {cell: list(map(label_key, parts)) for cell, parts in split.items()}
        flags = {cell: [BOOLEANS.get(key, key) for key in own] for cell, own in keys.items()}
        # A 0 or a 1 for each label in turn, as transformers trains on.
        if self._in_order and all(
            len(own) == len(labels) and {*own} <= {"0", "1"} for own in flags.values()
        ):
            return {
                cell: {label for label, flag in zip(labels, own, strict=True) if flag == "1"}
                for cell, own in flags.items()
            }
        self._typed = {label_key(part): part for parts in split.values() for part in parts}
        names = self._typed | match_labels(self._typed, labels, in_order=self._in_order)
        return {cell: {names[key] for key in own} for cell, own in keys.items()}

    def _fits(self, labels: list[str]) -> bool:
        true = set().union(*self._read(labels).values())
        return not true or not true.isdisjoint(labels)

    def add(self, typed: Any, result: ItemResult) -> bool | None:
        """Count a row, and say whether the model gave exactly its labels."""
        if typed is None or "labels" not in result:
            return None
        if self._sets is None:
            self._sets = self._read(list(self._labels))
        true, given = self._sets[_hashable(typed)], set(result["labels"])
        self._right.update(true & given)
        self._true.update(true)
        self._given.update(given)
        self._rows += 1
        self._exact += true == given
        return true == given

    def report(self, total: int) -> str:
        if not self._rows:
            return "No row has both true labels and a result."
        share = self._exact / self._rows
        lines = [f"Exact matches: {share:.4f} ({self._exact:,} of {self._rows:,} rows)"]
        if left_out := total - self._rows:
            lines.append(f"Rows with a blank cell or no result are left out: {left_out:,}")
            lines.append("A row that has none of the labels needs [] in its cell.")
        if unknown := sorted(self._true.keys() - self._labels.keys()):
            lines.append(f"The model never gave the true labels {listed(unknown)}.")
        counts = self._right, self._true, self._given
        rows = [*label_figures([*self._labels, *unknown], *counts), micro_average(*counts)]
        return "\n".join([*lines, "", *figure_lines(rows)])

"""A handler's reply as columns. Its shape decides them, so that a new model needs no code here."""

from collections.abc import Collection, Iterable
from typing import Any

from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.tables.header import folded

SCORE = "score_"  # and then a label
SENTENCE_COLUMNS = ("sentence_number", "sentence", "start", "end")

_LAST_COLUMNS = ("labels", "correct", "plain_text", "error")


def to_columns(reply: Any) -> ItemResult:
    if isinstance(reply, dict) and reply.keys() == {"text", "sentences"}:  # an HTML advert
        return {"sentences": reply["sentences"], "plain_text": reply["text"]}
    if isinstance(reply, dict):
        return {name: value for name, value in reply.items() if name != "error"}
    if not (isinstance(reply, list) and reply and all(isinstance(one, dict) for one in reply)):
        return {"result": reply}
    if "scores" in reply[0]:
        return {"sentences": reply}
    if "label" in reply[0] and "score" in reply[0]:
        best = max(reply, key=lambda one: one["score"])
        scores = {f"{SCORE}{one['label']}": one["score"] for one in reply}
        return {"label": best["label"], "score": best["score"], **scores}
    if len(reply) == 1:
        return to_columns(reply[0])
    numbered = enumerate(reply, 1)
    return {f"{name}_{number}": value for number, one in numbered for name, value in one.items()}


def label_scores(result: ItemResult) -> dict[str, float]:
    scored = (name for name in result if name.startswith(SCORE) and "label" in result)
    return {name.removeprefix(SCORE): result[name] for name in scored}


def has_scores(result: ItemResult) -> bool:
    return bool(result.get("sentences") or label_scores(result))


def with_labels(result: ItemResult, threshold: float) -> ItemResult:
    """Add `labels`, for those that score at least the threshold, to a text or to its sentences."""

    def passing(scored: ItemResult) -> list[str]:
        return [label for label, score in label_scores(scored).items() if score >= threshold]

    if "sentences" in result:
        parts = [
            one | {"labels": passing(to_columns(one["scores"]))} for one in result["sentences"]
        ]
        return result | {"sentences": parts}
    return result | {"labels": passing(result)} if label_scores(result) else result


def by_sentence(result: ItemResult, cell: Any, *, plain_text: bool) -> list[ItemResult]:
    """A row for each sentence. A text with no sentences keeps one row."""
    names = ("plain_text", "error") if plain_text else ("error",)
    shared = {name: result[name] for name in names if name in result}
    # The model got the cell trimmed, and offsets are of more use in the cell itself.
    trimmed = 0 if "plain_text" in result else len(str(cell)) - len(str(cell).lstrip())
    return [
        {
            "sentence_number": number,
            "sentence": sentence["text"],
            "start": sentence["start"] + trimmed,
            "end": sentence["end"] + trimmed,
            **to_columns(sentence["scores"]),
            **({"labels": sentence["labels"]} if "labels" in sentence else {}),
            **shared,
        }
        for number, sentence in enumerate(result.get("sentences", ()), 1)
    ] or [shared]


def in_column_order(found: Collection[str]) -> list[str]:
    """The results' keys as they first appeared, except those that end a row, as `error` does."""
    last = [name for name in _LAST_COLUMNS if name in found or name == "error"]
    return [*(name for name in found if name not in _LAST_COLUMNS), *last]


def new_names(names: Iterable[str], existing: Iterable[str]) -> dict[str, str]:
    """A name for each new column, where a table's own `label` keeps its name and its values."""
    taken, chosen = set(map(folded, existing)), {}
    for name in names:
        free = name
        while folded(free) in taken:
            free = f"result_{free}"
        taken.add(folded(free))
        chosen[name] = free
    return chosen

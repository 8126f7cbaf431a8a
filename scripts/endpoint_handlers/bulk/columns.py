"""A handler's reply as columns. Its shape decides them, so that a new model needs no code here."""

from collections.abc import Iterable
from typing import Any

from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.tables.header import folded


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
        scores = {f"score_{one['label']}": one["score"] for one in reply}
        return {"label": best["label"], "score": best["score"], **scores}
    if len(reply) == 1:
        return to_columns(reply[0])
    numbered = enumerate(reply, 1)
    return {f"{name}_{number}": value for number, one in numbered for name, value in one.items()}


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

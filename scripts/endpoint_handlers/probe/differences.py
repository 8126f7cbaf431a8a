"""How two answers differ, in the model's own terms. The replies' shape decides the terms."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jiwer

from endpoint_handlers.bulk.references import plain_words
from endpoint_handlers.client.models import Answer
from endpoint_handlers.client.transcripts import as_transcript, is_transcript, spoken_text

KINDS = ("status", "shape", "label", "sentence", "words", "score")  # worst first

_WORD = re.compile(r"\s*\S+|\s+")  # with the space before it, so that spacing counts too
_SHOWN = 300  # characters of a value


class TextSpan(NamedTuple):
    text: str
    differs: bool


@dataclass(frozen=True)
class Difference:
    kind: str
    size: float  # the share of the words, the distance between the scores, or else 1
    summary: str
    old: Sequence[TextSpan]
    new: Sequence[TextSpan]

    @property
    def rank(self) -> tuple[int, float]:
        return KINDS.index(self.kind), -self.size


def _whole(kind: str, summary: str, old: Any, new: Any, size: float = 1) -> Difference:
    def shown(value: Any) -> list[TextSpan]:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return [TextSpan(text[:_SHOWN], True)] if text else []

    return Difference(kind, size, summary, shown(old), shown(new))


def _aligned(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[bool, slice, slice]]:
    """Stretches that are equal or not, by the fewest edits."""
    numbers: dict[str, str] = {}  # jiwer splits at spaces, which these may hold
    lines = [
        " ".join(numbers.setdefault(x, str(len(numbers))) for x in side) for side in (old, new)
    ]
    for one in jiwer.process_words(lines[0], lines[1]).alignments[0]:
        sides = slice(one.ref_start_idx, one.ref_end_idx), slice(one.hyp_start_idx, one.hyp_end_idx)
        yield one.type == "equal", *sides


def _words(old: Sequence[str], new: Sequence[str]) -> Iterator[Difference]:
    if old == new:
        return
    stretches = [(equal, old[left], new[right]) for equal, left, right in _aligned(old, new)]
    edits = sum(max(len(left), len(right)) for equal, left, right in stretches if not equal)
    yield Difference(
        "words",
        edits / max(len(old), 1),
        f"Words changed, added or dropped: {edits:,}, against {len(old):,} in all",
        [TextSpan("".join(left), not equal) for equal, left, _ in stretches if left],
        [TextSpan("".join(right), not equal) for equal, _, right in stretches if right],
    )


def _scores(old: list[Any], new: list[Any], subject: str = "") -> Iterator[Difference]:
    before, after = ({str(one["label"]): one["score"] for one in side} for side in (old, new))
    was, now = (max(side, key=side.__getitem__) for side in (before, after))
    gaps = {label: abs(before[label] - after[label]) for label in before if label in after}
    moved = max(gaps, key=gaps.__getitem__, default=was)
    gap = round(gaps.get(moved, 1), 9)  # so that 0.85 less 0.8 is within 0.05

    def found(kind: str, summary: str, left: str, right: str) -> Difference:
        context = [TextSpan(f"{subject} ", False)] if subject else []
        sides = [
            [*context, TextSpan(f"{x} {side[x]}", True)]
            for x, side in ((left, before), (right, after))
        ]
        return Difference(kind, gap, summary, *sides)

    if was != now:
        yield found("label", f"The label changed from {was} to {now}", was, now)
    elif len(before) != len(after):
        yield _whole("shape", "The number of labels changed", list(before), list(after))
    elif gap:
        yield found("score", f"The score of {moved} moved by {gap:.6g}", moved, moved)
    elif before.keys() != after.keys():
        yield _whole("shape", "The labels changed", list(before), list(after))


def _sentences(old: list[Any], new: list[Any]) -> Iterator[Difference]:
    for equal, left, right in _aligned(*([one["text"] for one in side] for side in (old, new))):
        if equal:
            for was, now in zip(old[left], new[right], strict=True):
                yield from _scores(was["scores"], now["scores"], was["text"])
            continue
        before, after = (
            " | ".join(one["text"] for one in side) for side in (old[left], new[right])
        )
        change = "changed" if before and after else "dropped" if before else "added"
        count = max(len(old[left]), len(new[right]))
        yield _whole("sentence", f"Sentences {change}: {count}", before, after, count)


def _all_have(items: Any, *keys: str) -> bool:
    return isinstance(items, list) and all(
        isinstance(one, dict) and all(key in one for key in keys) for one in items
    )


def _are_scores(items: Any) -> bool:
    labelled = items and _all_have(items, "label", "score")
    return bool(labelled) and all(isinstance(one["score"], int | float) for one in items)


def _fields(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Difference]:
    """Only a missing field is a difference, since a new one breaks no client."""
    if lost := [name for name in old if name not in new]:
        yield _whole("shape", f"Fields are missing: {', '.join(lost)}", old, new)


def _values(old: Any, new: Any) -> Iterator[Difference]:
    if old == new:
        return
    if _are_scores(old) and _are_scores(new):
        yield from _scores(old, new)
    elif _all_have(old, "text", "scores") and _all_have(new, "text", "scores"):
        yield from _sentences(old, new)
    elif isinstance(old, dict) and isinstance(new, dict):
        yield from _fields(old, new)
        names = [name for name in old if name in new]
        if _are_scores([old]) and _are_scores([new]):
            yield from _scores([old], [new])
            names = [name for name in names if name not in ("label", "score")]
        for name in names:
            yield from _values(old[name], new[name])
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _values(*pair)
    elif isinstance(old, str) and isinstance(new, str):
        yield from _words(_WORD.findall(old), _WORD.findall(new))
    elif {type(old), type(new)} <= {int, float}:
        gap = round(abs(old - new), 9)
        yield _whole("score", f"A number moved by {gap:.6g}", old, new, gap)
    else:
        yield _whole("shape", "The reply has another form", old, new)


def _transcripts(old: Any, new: Any) -> Iterator[Difference]:
    def words(reply: Any) -> list[str]:
        return [f"{word} " for word in plain_words(spoken_text(as_transcript(reply)))]

    if isinstance(old, dict) and isinstance(new, dict):
        yield from _fields(old, new)
    elif type(old) is not type(new):
        yield _whole("shape", "The reply has another form", old, new)
    yield from _words(words(old), words(new))


def _outcome(answer: Answer) -> str:
    status = f"HTTP {answer.status}" if answer.status else ""
    if answer.error is None:
        return status or "a reply"
    return f"{status} with an error" if answer.status == 200 else status or "an error"


def find_differences(old: Answer, new: Answer, *, speech: bool) -> list[Difference]:
    """Worst first. The wording of an error does not count."""
    failed = old.error is not None, new.error is not None
    if not any(failed):
        spoken = speech and is_transcript(old.reply) and is_transcript(new.reply)
        found = (_transcripts if spoken else _values)(old.reply, new.reply)
        return sorted(found, key=lambda one: one.rank)
    # A handler on this machine has no status.
    if all(failed) and (old.status == new.status or None in (old.status, new.status)):
        return []
    summary = f"The status changed from {_outcome(old)} to {_outcome(new)}"
    before, after = (one.reply if one.error is None else one.error for one in (old, new))
    return [_whole("status", summary, before, after, 0.5 if all(failed) else 1)]

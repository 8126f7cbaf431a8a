"""What a publish or a rollback changes: pure functions of file lists and history."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from endpoint_handlers.project.files import Digest

Listing = Mapping[str, Digest]

# Rollback finds its way by these titles, so they are a stored format.
PUBLISH_TITLE = "Publish {model} with endpoint-handlers"
ROLLBACK_TITLE = "Roll back to {commit} with endpoint-handlers"

_PUBLISH = re.compile(PUBLISH_TITLE.format(model=".+"))
_ROLLBACK = re.compile(ROLLBACK_TITLE.format(commit="([0-9a-f]+)"))


@dataclass(frozen=True)
class CommitPlan:
    added: list[str]
    changed: list[str]
    removed: list[str]
    foreign: list[str]  # changed or removed, though a publish did not leave them as they are

    @property
    def written(self) -> list[str]:
        return self.added + self.changed

    @property
    def empty(self) -> bool:
        return not (self.written or self.removed)


@dataclass(frozen=True)
class Commit:
    id: str
    title: str
    retitled: bool = False  # a publish that was merged under another title
    date: str = ""  # in ISO 8601

    @property
    def is_publish(self) -> bool:
        return self.retitled or _PUBLISH.match(self.title) is not None

    @property
    def rolls_back_to(self) -> str | None:
        found = _ROLLBACK.match(self.title)
        return found[1] if found else None


def still_ours(recorded: Listing, present: Listing) -> dict[str, Digest]:
    """The files that a publish wrote, and that nobody has touched since."""
    return {name: digest for name, digest in recorded.items() if digest.matches(present.get(name))}


def _plan(
    wanted: Listing, present: Listing, removed: list[str], ours: Collection[str]
) -> CommitPlan:
    added = sorted(wanted.keys() - present.keys())
    changed = sorted(n for n in wanted.keys() & present.keys() if not wanted[n].matches(present[n]))
    return CommitPlan(
        added, changed, removed, [name for name in changed + removed if name not in ours]
    )


def plan_publish(
    wanted: Listing, present: Listing, ours: Collection[str], kept: Collection[str]
) -> CommitPlan:
    removed = sorted(name for name in ours if name not in wanted and name not in kept)
    return _plan(wanted, present, removed, ours)


def plan_rollback(target: Listing, present: Listing, records: Sequence[Listing]) -> CommitPlan:
    """`records` are the files written by each publish, from the present one back to the target's.

    What no publish in between changed stays as its owner has it now.
    """
    ours = still_ours(records[0], present)
    published = {name for record in records for name in record}
    touched = {
        name
        for name in published
        if name in ours or any(record.get(name) != records[0].get(name) for record in records)
    }
    removed = sorted(name for name in touched if name in present and name not in target)
    return _plan({name: target[name] for name in touched if name in target}, present, removed, ours)


def before_last_publish(history: Sequence[Commit]) -> str | None:
    """History is newest first. Publishes that were rolled back already are passed over."""
    ids = [commit.id for commit in history]
    position = 0
    while position < len(history) - 1:
        commit = history[position]
        if commit.is_publish:
            return ids[position + 1]
        earlier = commit.rolls_back_to
        position = (
            ids.index(earlier) if earlier and earlier in ids[position + 1 :] else position + 1
        )
    return None


def before_first_publish(history: Sequence[Commit]) -> str | None:
    pairs = reversed(list(pairwise(history)))
    return next((parent.id for commit, parent in pairs if commit.is_publish), None)

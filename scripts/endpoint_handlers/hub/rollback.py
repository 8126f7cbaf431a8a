"""`rollback`: put back what publishing changed, in a new commit."""

from collections.abc import Sequence
from typing import Any

from endpoint_handlers.console import Failure, indented, say, warn
from endpoint_handlers.hub import commits, plans
from endpoint_handlers.hub.history import read_history
from endpoint_handlers.hub.plans import Commit, CommitPlan, Listing
from endpoint_handlers.project import hub_client, record
from endpoint_handlers.project.files import digests
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.record import PublishRecord
from endpoint_handlers.project.weights import weight_like

ORIGINAL = "original"


def _choose(history: Sequence[Commit], to: str | None, repo: str) -> str:
    if to is None or to == ORIGINAL:
        found = (plans.before_first_publish if to else plans.before_last_publish)(history)
        problem = f"{repo} has no publish to undo."
    else:
        named = [commit.id for commit in history if commit.id.startswith(to.lower())]
        found = named[0] if len(named) == 1 else None
        problem = f"{to} does not name one commit of {repo}."
    if found is None:
        recent = indented(f"{commit.id[:8]} {commit.title}" for commit in history[:10])
        raise Failure(f"{problem} TO= (--to) takes `{ORIGINAL}` or a commit:\n{recent}")
    return found


def _published_files(snapshot: Snapshot, stored: PublishRecord) -> Listing:
    itself = {name: file for name, file in snapshot.files.items() if name == record.NAME}
    return stored.files | digests(itself)


def _guard_weights(
    head: Snapshot, plan: CommitPlan, records: Sequence[PublishRecord], *, force: bool
) -> None:
    """Refuse to leave the repo with no weights. Smoke weights do not count."""
    code = {name for each in records for name in each.files.keys() - each.weight_files}
    if weight_like({*head.files, *plan.added} - {*plan.removed} - code):
        return
    if not force:
        raise Failure(
            f"This would leave {head.repo} with no weights, so nothing was changed. "
            "To go ahead, add FORCE=1 (--force)."
        )
    warn(f"This leaves {head.repo} with no weights.")


def roll_back(
    folder: Folder, repo: str | None, to: str | None, *, dry_run: bool, force: bool
) -> dict[str, Any]:
    if not dry_run:
        hub_client.require_token()
    head = Snapshot.read(hub_client.full_name(repo or folder.repo))
    history = read_history(head)
    commit = _choose(history, to, head.repo)
    target = Snapshot.read(head.repo, commit)
    since = history[1 : [each.id for each in history].index(commit)]
    between = (Snapshot.read(head.repo, each.id) for each in since if each.is_publish)
    snapshots = [head, *between, target]
    records = [PublishRecord.parse(each.content(record.NAME), head.repo) for each in snapshots]
    published = list(map(_published_files, snapshots, records))

    plan = plans.plan_rollback(digests(target.files), digests(head.files), published)
    if plan.empty:
        say(f"Nothing to roll back: {head.repo} already has the files of {commit}.")
        return commits.report(head, plan)
    say(f"Going back to {commit}")
    _guard_weights(head, plan, records, force=force)
    commits.guard_foreign(head.repo, plan.foreign, force=force)
    commits.show(plan, target.files, head.repo)
    if dry_run:
        say("This was a dry run: nothing was written.")
        return commits.report(head, plan)
    message = commits.Message(plans.ROLLBACK_TITLE.format(commit=commit), records[-1])
    made, address = commits.commit(head, plan, target.files, message)
    say(f"Rolled back in {address}")
    if "handler.py" in target.files:
        commits.say_how_to_deploy(folder.name, head.repo, made)
    return commits.report(head, plan, made, address)

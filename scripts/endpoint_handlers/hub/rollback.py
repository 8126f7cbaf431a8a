"""`rollback`: put back what publishing changed, in a new commit."""

from collections.abc import Sequence

from endpoint_handlers.console import Failure, indented, say
from endpoint_handlers.hub import commits, plans
from endpoint_handlers.hub.plans import Commit, Listing
from endpoint_handlers.project import hub_client, record
from endpoint_handlers.project.files import digests
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.record import Record

ORIGINAL = "original"


def _history(head: Snapshot) -> list[Commit]:
    with hub_client.attempt(f"read the history of {head.repo}"):
        listed = hub_client.api().list_repo_commits(head.repo, revision=head.revision)
    return [Commit(commit.commit_id, commit.title) for commit in listed]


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


def _published_files(snapshot: Snapshot) -> Listing:
    written = Record.parse(snapshot.content(record.NAME), snapshot.repo).files
    itself = {name: file for name, file in snapshot.files.items() if name == record.NAME}
    return written | digests(itself)


def roll_back(
    folder: Folder, repo: str | None, to: str | None, *, dry_run: bool, force: bool
) -> None:
    if not dry_run:
        hub_client.require_token()
    head = Snapshot.read(hub_client.full_name(repo or folder.name))
    history = _history(head)
    commit = _choose(history, to, head.repo)
    target = Snapshot.read(head.repo, commit)
    since = history[1 : [each.id for each in history].index(commit)]
    between = (Snapshot.read(head.repo, each.id) for each in since if each.is_publish)
    records = [_published_files(snapshot) for snapshot in (head, *between, target)]

    plan = plans.plan_rollback(digests(target.files), digests(head.files), records)
    if plan.empty:
        return say(f"Nothing to roll back: {head.repo} already has the files of {commit}.")
    say(f"Going back to {commit}")
    commits.guard_foreign(head.repo, plan.foreign, force=force)
    commits.show(plan, target.files, head.repo)
    if dry_run:
        return say("This was a dry run: nothing was written.")
    made, address = commits.commit(
        head, plan, target.files, plans.ROLLBACK_TITLE.format(commit=commit)
    )
    say(f"Rolled back in {address}")
    if "handler.py" in target.files:
        commits.say_how_to_deploy(folder.name, head.repo, made)

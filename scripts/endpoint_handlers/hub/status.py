"""`status`: whether publishing would change a repo, and what was published to it."""

from typing import Any

from endpoint_handlers.console import Failure, indented, printable, say
from endpoint_handlers.hub.history import read_history
from endpoint_handlers.hub.kept_weights import keep_weights
from endpoint_handlers.hub.publishing import plan_changes
from endpoint_handlers.hub.target import TargetRepo
from endpoint_handlers.project import hub_client, record
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.processes import staging_folder
from endpoint_handlers.project.record import PublishRecord
from endpoint_handlers.project.staging import stage_code

_RECENT_PUBLISHES = 5
_FILES_SHOWN = 5


def _staleness(folder: Folder, target: TargetRepo) -> tuple[str | None, list[str]]:
    """Why a publish would change the repo, if it would, and which files, where that is known."""
    if target.head.revision is None:
        return "it does not exist, or the token cannot see it", []
    if target.needs_conversion(folder):
        return "its pickled weights have not been converted", []
    with staging_folder() as scratch:
        staged = stage_code(folder, scratch)
        if not target.holds_weights(staged.code):
            return "it has no weights", []
        plan, _ = plan_changes(keep_weights(staged, target, force=False), target)
    if not (files := sorted(plan.written + plan.removed)):
        return None, []
    more = f" and {len(files) - _FILES_SHOWN} more" * (len(files) > _FILES_SHOWN)
    return f"a publish would change {', '.join(files[:_FILES_SHOWN])}{more}", files


def _recent_publishes(head: Snapshot) -> list[dict[str, Any]]:
    """With the rollbacks among them. Newest first."""
    history = read_history(head) if head.revision else []
    publishes = []
    for commit in [c for c in history if c.is_publish or c.rolls_back_to][:_RECENT_PUBLISHES]:
        content = Snapshot.read(head.repo, commit.id).content(record.NAME)
        source = PublishRecord.parse(content, head.repo).source_commit
        publishes.append(
            {
                "commit": commit.id,
                "date": commit.date,
                "title": commit.title,
                "source_commit": source,
            }
        )
    return publishes


def status(folder: Folder, repo: str | None) -> dict[str, Any]:
    head = Snapshot.read(hub_client.full_name(repo or folder.repo), missing_ok=True)
    target = TargetRepo.read(head)
    earlier = target.earlier
    if earlier.model not in (None, folder.name):
        raise Failure(f"{head.repo} holds {earlier.model}, not {folder.name}. Choose another repo.")
    reason, files = _staleness(folder, target)
    say(f"{head.repo} is stale: {reason}." if reason else f"{head.repo} is up to date.")
    if publishes := _recent_publishes(head):
        say(f"Its source commit is {earlier.source_commit or 'unknown'}. Recent publishes:")
        lines = (
            f"{one['commit'][:8]}  {one['date'][:10]}  {one['title']}, "
            f"from {one['source_commit'] or 'an unknown commit'}"
            for one in publishes
        )
        say(indented(map(printable, lines)))
    return {
        "repo": head.repo,
        "commit": head.revision,
        "stale": reason is not None,
        "reason": reason,
        "files": files,
        "source_commit": earlier.source_commit,
        "folder_commit": earlier.folder_commit,
        "publishes": publishes,
    }

"""Show a plan, and make it one commit on a known parent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationCopy, CommitOperationDelete
from huggingface_hub.errors import FileDuplicationError, HfHubHTTPError
from rich.filesize import decimal

from endpoint_handlers.console import Failure, indented, say, warn
from endpoint_handlers.hub.plans import CommitPlan
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.files import Digest, File, HubFile, digests, size_of
from endpoint_handlers.project.hub_client import Snapshot
from endpoint_handlers.project.record import PublishRecord

CONSOLE = "https://endpoints.huggingface.co"

# In place of the repo's own .gitignore, which would drop files without a word.
_IGNORE_NOTHING = "# nothing\n"


@dataclass(frozen=True)
class Message:
    title: str
    record: PublishRecord  # of the files that the commit leaves

    @property
    def description(self) -> str:
        named = {"Source": self.record.source_commit, "Folder": self.record.folder_commit}
        return "\n".join(f"{kind}-commit: {commit}" for kind, commit in named.items() if commit)


def report(
    head: Snapshot, plan: CommitPlan, made: str | None = None, address: str | None = None
) -> dict[str, Any]:
    """For --json. `commit` is the one that holds the files: null if a dry run left them out."""
    return {
        "repo": head.repo,
        "commit": made or (head.revision if plan.empty else None),
        "committed": made is not None,
        "url": address,
        "changes": {"added": plan.added, "changed": plan.changed, "removed": plan.removed},
    }


def show(plan: CommitPlan, files: Mapping[str, File], repo: str) -> None:
    counts = f"{len(plan.added)} added, {len(plan.changed)} changed, {len(plan.removed)} removed"
    say(f"Changes to {repo}: {counts}")
    for verb, names in (("add", plan.added), ("change", plan.changed)):
        for name in names:
            file = files[name]
            copied = isinstance(file, HubFile) and file.repo != repo and file.copyable
            origin = ", copied on the Hub" if copied else ""
            say(f"  {verb:<7}{name} ({decimal(size_of(file))}{origin})")
    for name in plan.removed:
        say(f"  {'remove':<7}{name}")


def guard_foreign(repo: str, listed: list[str], *, force: bool) -> None:
    """Replace the owner's own files only when told to."""
    if not listed:
        return
    message = f"these files in {repo}, which a publish did not write, or which were edited since:"
    if not force:
        raise Failure(
            f"This would replace {message}\n{indented(listed)}\nNothing was changed. To go ahead, "
            "add FORCE=1 (--force). They stay in the repo's history, for `rollback` to restore."
        )
    warn(f"This replaces {message}\n{indented(listed)}")


def say_how_to_deploy(model: str, repo: str, commit: str) -> None:
    say(
        f"To create an endpoint: {CONSOLE}/new?repository={quote(repo, safe='')}\n"
        f"A running endpoint stays on its commit. To move it, set its revision to {commit} in its "
        f"settings.\nOr, for either: endpoint-handlers deploy {model} --repo {repo}"
    )


def _operation(name: str, file: File, repo: str) -> CommitOperationAdd | CommitOperationCopy:
    if isinstance(file, HubFile) and file.repo == repo:
        return CommitOperationCopy(file.path, name, file.revision)
    if isinstance(file, HubFile) and file.copyable:
        return CommitOperationCopy(file.path, name, file.revision, file.repo, "model")
    if isinstance(file, HubFile):
        warn(f"The Hub cannot copy {name}, so it passes through this machine.")
    return CommitOperationAdd(name, hub_client.download(file))


def _send(
    head: Snapshot, files: Mapping[str, File], removed: list[str], message: Message, create_pr: bool
) -> tuple[str, str]:
    api = hub_client.api()
    writes = [_operation(name, file, head.repo) for name, file in files.items()]
    api.preupload_lfs_files(
        head.repo,
        [write for write in writes if isinstance(write, CommitOperationAdd)],
        create_pr=create_pr,
        free_memory=False,
        gitignore_content=_IGNORE_NOTHING,
    )
    try:
        made = api.create_commit(
            head.repo,
            [*writes, *(CommitOperationDelete(name) for name in removed)],
            commit_message=message.title,
            commit_description=message.description,
            parent_commit=head.revision,
            create_pr=create_pr,
        )
    except (FileDuplicationError, HfHubHTTPError) as error:
        if not _copy_was_refused(error):
            raise
        warn("The Hub cannot copy the weights, so they pass through this machine.")
        local = {name: hub_client.download(file) for name, file in files.items()}
        return _send(head, local, removed, message, create_pr)
    return made.oid, made.pr_url or made.commit_url


def _copy_was_refused(error: Exception) -> bool:
    """The Hub refuses to copy a file between storage regions."""
    if not isinstance(error, HfHubHTTPError):
        return True
    to_copy = error.response.url.path.endswith("/lfs-files/duplicate")
    return to_copy and error.response.status_code in (400, 403, 404, 422)


def _has_landed(now: Snapshot, wanted: Mapping[str, Digest], removed: list[str]) -> bool:
    present = digests(now.files)
    written = all(digest.matches(present.get(name)) for name, digest in wanted.items())
    return written and not present.keys() & removed


def commit(
    head: Snapshot,
    plan: CommitPlan,
    files: Mapping[str, File],
    message: Message,
    *,
    create_pr: bool = False,
) -> tuple[str, str]:
    """The new commit's id, and its address. After a failure, says where the repo stands."""
    written = {name: files[name] for name in plan.written}
    try:
        with hub_client.attempt(f"commit to {head.repo}"):
            return _send(head, written, plan.removed, message, create_pr)
    except Failure as failure:
        try:
            now = Snapshot.read(head.repo)
        except Failure:
            raise Failure(
                f"{failure}\n{head.repo} has either all of the changes or none of them. "
                "`--dry-run` shows which."
            ) from failure
        if _has_landed(now, digests(written), plan.removed):  # only the reply was lost
            made = str(now.revision)
            return made, f"{hub_client.api().endpoint}/{head.repo}/commit/{made}"
        raise Failure(f"{failure}\n{head.repo} has none of the changes.") from failure

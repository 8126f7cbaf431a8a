"""Reading from the Hub, and its failures in plain words."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from endpoint_handlers.console import Failure
from endpoint_handlers.project.files import Digest, File, HubFile

LOG_IN = "Run `hf auth login`, or set HF_TOKEN to a token that can write."

_SILENCE_SECONDS = 600
_STATUS_MEANINGS = {
    401: f"the token was refused. {LOG_IN}",
    403: "access was refused. Run `hf auth login`, or set HF_TOKEN, with a token that is allowed.",
    412: "someone else committed in the meantime. Look at their change, and run again.",
    429: "the Hub is limiting your requests. Wait a few minutes, and run again.",
}


def api() -> HfApi:
    get_session().timeout = _SILENCE_SECONDS  # by default it would wait for ever
    return HfApi(library_name="endpoint-handlers")


def _reason(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, HfHubHTTPError | OfflineModeIsEnabled):
        error = error.__cause__
    if isinstance(error, GatedRepoError):
        return "the repo is gated. Accept its terms on the Hub, and log in."
    if isinstance(error, RevisionNotFoundError):
        return "the repo has no such commit."
    if isinstance(error, RepositoryNotFoundError):
        return "there is no such repo, or the token cannot see it."
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set."
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        meaning = "the Hub failed. Run again." if status >= 500 else "the request was refused."
        said = f": {error.server_message}" if error.server_message else ""
        return f"{_STATUS_MEANINGS.get(status, meaning)} (HTTP {status}{said})"
    if isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith(
        ("http", "socket", "ssl")
    ):
        return f"the connection failed. Run again. ({error})"
    return str(error)


@contextlib.contextmanager
def attempt(action: str) -> Iterator[None]:
    """Turn whatever the Hub's client raises into "Could not <action>: <why, and what to do>"."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"Could not {action}: {_reason(error)}") from error


def is_missing(error: HfHubHTTPError) -> bool:
    if isinstance(error, GatedRepoError | RevisionNotFoundError):
        return False
    return isinstance(error, RepositoryNotFoundError) or error.response.status_code == 404


def is_repo_id(text: str) -> bool:
    try:
        validate_repo_id(text)
    except HFValidationError:
        return False
    return True


def require_token() -> None:
    if not get_token():
        raise Failure(f"You are not logged in to the Hub. {LOG_IN}")


@functools.cache  # the Hub limits this request strictly
def user_name() -> str:
    require_token()
    with attempt("find out whose token this is"):
        return str(api().whoami()["name"])


def full_name(repo: str) -> str:
    """owner/name, where the owner defaults to the user."""
    if not is_repo_id(repo):
        raise Failure(f"{repo!r} is not a repo id. Write it as owner/name.")
    return repo if "/" in repo else f"{user_name()}/{repo}"


def download(file: File, cache: Path | None = None) -> Path:
    if isinstance(file, Path):
        return file
    with attempt(f"download {file.path} from {file.repo}"):
        return Path(
            api().hf_hub_download(file.repo, file.path, revision=file.revision, cache_dir=cache)
        )


def read(file: File) -> bytes:
    """A small file's bytes, leaving nothing in the cache."""
    with tempfile.TemporaryDirectory() as cache, disable_progress_bars():
        return download(file, Path(cache)).read_bytes()


@dataclass(frozen=True)
class Snapshot:
    """A repo at one commit. One that does not exist has no revision, and no files."""

    repo: str
    revision: str | None = None
    files: dict[str, HubFile] = field(default_factory=dict)
    restricted: bool = False  # private or gated

    @classmethod
    def read(
        cls, repo: str, revision: str | None = None, *, missing_ok: bool = False
    ) -> "Snapshot":
        with attempt(f"read {repo}"):
            try:
                info = api().model_info(repo, revision=revision)
            except HfHubHTTPError as error:
                if missing_ok and is_missing(error):
                    return cls(repo)
                raise
            if (commit := info.sha) is None:
                return cls(repo)
            tree = api().list_repo_tree(repo, recursive=True, revision=commit)
            entries = [entry for entry in tree if isinstance(entry, RepoFile)]
        files = {entry.path: _file(repo, commit, entry) for entry in entries}
        return cls(repo, commit, files, bool(info.private or info.gated))

    def content(self, name: str) -> bytes | None:
        return read(self.files[name]) if name in self.files else None


def _file(repo: str, commit: str, entry: RepoFile) -> HubFile:
    digest = Digest(sha256=entry.lfs.sha256) if entry.lfs else Digest(git_blob=entry.blob_id)
    return HubFile(repo, commit, entry.path, entry.size, digest, entry.xet_hash is not None)

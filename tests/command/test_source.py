"""Whose code is staged, and which commits the record names."""

import json
import shutil
import tomllib

import pytest

from endpoint_handlers.project import folders
from support import host
from support.handlers import ROOT
from support.toy import REPO, append, swap, write


def commit_all(path):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        host.run("git", *arguments, cwd=path)
    return host.run("git", "rev-parse", "HEAD", cwd=path).stdout.strip()


@pytest.fixture
def fork(toy, tmp_path):
    """A checkout that is not the command's own, with the toy as one of its folders."""
    path = write(tmp_path / "fork", {"docs/a/index.md": "", "LICENSE": "Ours."})
    shutil.copytree(ROOT / "shared", path / "shared", ignore=shutil.ignore_patterns("__pycache__"))
    append(path / "shared/errors.py", "# forked\n")
    shutil.move(toy, path)
    return path


def commits(cli, model, out):
    cli("stage", model, "--out", out)
    record = json.loads((out / "endpoint-handlers.json").read_bytes())
    return record["source_commit"], record["folder_commit"]


@pytest.mark.parametrize("inside", ["docs/a", "toy/smoke", "shared"])
def test_a_checkout_is_found_from_inside_it(cli, hub, fork, monkeypatch, no_rehearsal, inside):
    commit = commit_all(fork)
    monkeypatch.chdir(fork / inside)
    output = cli("publish", "toy").output
    assert hub.files(REPO)["shared/errors.py"].endswith(b"# forked\n")
    assert f"{fork / 'toy'} (commit {commit})" in output
    assert f"{fork / 'shared'} (commit {commit})" in output


def test_hub_commits_and_status_name_the_source_commit(cli, hub, fork, monkeypatch, no_rehearsal):
    monkeypatch.chdir(fork)
    sources = []
    for _ in range(2):
        append(fork / "toy/handler.py", "# better\n")
        sources.append(commit_all(fork))
        cli("publish", "toy")
    cli("rollback", "toy")
    sources.append(sources[0])
    assert [commit.description for commit in hub.repos[REPO].commits[1:]] == [
        f"Source-commit: {source}\nFolder-commit: {source}" for source in sources
    ]
    (report,) = json.loads(cli("status", "--json", ok=False).stdout)["repos"]
    assert report["source_commit"] == sources[0]
    assert [one["source_commit"] for one in report["publishes"]] == sources[::-1]


def test_the_version_is_the_commands_own_wherever_it_runs(cli, fork, monkeypatch):
    commit_all(fork)
    monkeypatch.chdir(fork)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    commit = (folders.source_commit(ROOT) or "unknown").removesuffix("-dirty")
    assert cli("--version").stdout.startswith(f"endpoint-handlers {version} (commit {commit}")


def test_publish_all_follows_each_folders_repo(cli, hub, fork, monkeypatch, no_rehearsal):
    monkeypatch.chdir(fork)
    for name, repo in (("broken", "not a repo"), ("other", "team/second"), ("toy", "team/first")):
        if name != "toy":
            shutil.copytree(fork / "toy", fork / name)
        swap(fork / name / "endpoint.toml", "shared = []", f'repo = "{repo}"\nshared = []')
    broken, *reports = json.loads(cli("publish", "all", "--json", ok=False).stdout)["repos"]
    assert "not a repo id" in broken["error"]
    assert [(one["repo"], one["commit"]) for one in reports] == [
        (name, hub.repos[name].head.id) for name in ("team/second", "team/first")
    ]
    shutil.rmtree(fork / "broken")
    assert cli("status").output.count("is up to date") == 2


def test_a_folder_deep_in_a_checkout_takes_that_checkouts_code(cli, fork, tmp_path):
    cli("stage", shutil.move(fork / "toy", fork / "docs/a"), "--out", "out")
    assert (tmp_path / "out/shared/errors.py").read_text().endswith("# forked\n")


def test_a_folder_that_anyone_can_write_to_is_no_checkout(fork, monkeypatch):
    fork.chmod(0o1777)
    monkeypatch.chdir(fork / "docs")
    assert folders.project_root() == ROOT


def test_both_commits_are_recorded_and_each_is_marked_alone(cli, fork, tmp_path, monkeypatch):
    (tmp_path / "mine/models").mkdir(parents=True)
    own, out = tmp_path / "mine/models/toy", tmp_path / "out"
    shutil.move(fork / "toy", own)
    project = commit_all(fork)
    monkeypatch.chdir(fork)
    assert commits(cli, own, out) == (project, None)
    mine = commit_all(tmp_path / "mine")
    assert commits(cli, own, out) == (project, mine)
    write(own, {"toy_new.py": ""})
    assert commits(cli, own, out) == (project, f"{mine}-dirty")
    (own / "toy_new.py").unlink()
    append(fork / "shared/errors.py", "# again\n")
    assert commits(cli, own, out) == (f"{project}-dirty", mine)


def test_staging_into_a_checkout_does_not_mark_it(cli, fork):
    commit = commit_all(fork)
    assert commits(cli, fork / "toy", fork / "out") == (commit, commit)


def test_a_checkout_inside_a_git_repo_has_its_commit_unless_it_is_ignored(fork, tmp_path):
    write(tmp_path, {".gitignore": "vendor/\n", "vendor/code.py": ""})
    commit = commit_all(tmp_path)
    assert folders.source_commit(fork) == commit
    assert folders.source_commit(tmp_path / "vendor") is None

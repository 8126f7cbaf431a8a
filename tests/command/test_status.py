"""What a team's CI asks: `status`, and `--json` on the commands that commit."""

import json

import pytest

from endpoint_handlers.check import preflight
from support.toy import REPO, append, swap, toy_weights


@pytest.fixture
def ask(cli, toy, no_rehearsal):
    def run(*arguments, ok=True):
        outcome = cli(*arguments, "--json", ok=ok)
        assert outcome.stderr
        return json.loads(outcome.stdout)

    return run


def test_a_repo_is_stale_exactly_when_a_publish_would_commit(ask, hub, toy):
    edits = [
        (lambda: None, "does not exist"),
        (lambda: append(toy / "handler.py", "# better\n"), "would change handler.py"),
        (lambda: hub.push(REPO, {"notes.txt": "Mine"}), None),
        (lambda: hub.push(REPO, toy_weights()), None),
        (lambda: hub.push(REPO, {"serve.sh": None}), "would change serve.sh"),
    ]
    for edit, reason in edits:
        edit()
        written = len(hub.called("commit", "create_repo", "upload"))
        report = ask("status", "toy", ok=reason is None)
        assert len(hub.called("commit", "create_repo", "upload")) == written
        assert reason in report["reason"] if reason else report["reason"] is None
        assert ask("publish", "toy")["committed"] == report["stale"] == bool(reason)


def test_status_neither_runs_nor_fetches_weights(ask, hub, toy, monkeypatch):
    ask("publish", "toy")
    monkeypatch.delattr(preflight, "rehearse")
    append(toy / "handler.py", "# better\n")
    hub.calls.clear()
    assert ask("status", "toy", ok=False)["files"] == ["handler.py"]
    hub.push(REPO, {"model.safetensors": None})
    assert ask("status", "toy", ok=False)["reason"] == "it has no weights"
    hub.push(REPO, {"pytorch_model.bin": b"never opened"})
    assert "not been converted" in ask("status", "toy", ok=False)["reason"]
    assert not [line for line in hub.called("resolve") if line.endswith((".bin", ".safetensors"))]


def test_json_gives_the_commit_that_holds_the_files(ask, hub, toy):
    first = ask("publish", "toy")
    assert (first["repo"], first["commit"]) == (REPO, hub.repos[REPO].head.id)
    again = ask("publish", "toy")
    assert (again["commit"], again["committed"]) == (first["commit"], False)
    append(toy / "handler.py", "# better\n")
    dry = ask("publish", "toy", "--dry-run")
    assert dry["commit"] is None and "handler.py" in dry["changes"]["changed"]
    assert ask("publish", "toy", "--create-pr")["url"].endswith("/discussions/1")
    ask("publish", "toy")
    assert ask("rollback", "toy")["commit"] == hub.repos[REPO].head.id
    assert "not name one commit" in ask("rollback", "toy", "--to", "zz", ok=False)["error"]


def test_the_option_overrides_the_folders_repo_and_a_misplaced_one_is_refused(ask, toy):
    swap(toy / "endpoint.toml", "shared = []", 'repo = "team/first"\nshared = []')
    assert ask("status", "toy", ok=False)["repo"] == "team/first"
    assert ask("status", "toy", "--repo", "other", ok=False)["repo"] == "alice/other"
    append(toy / "endpoint.toml", 'repo = "team/second"')
    assert "Move `repo` from [deploy]" in ask("publish", "toy", ok=False)["error"]

"""Whatever fails, a repo is left at its old commit or its new one, and a second run finishes."""

import pytest

from support.hub import READ_TOKEN
from support.loopback import DROP, LOSE_REPLY
from support.toy import REPO, append, read, toy_weights

pytestmark = pytest.mark.usefixtures("no_rehearsal", "toy")

PUBLISH = ("publish", "toy", "--weights", "lab/model")
STEPS = [
    *("whoami", "info", "tree", "resolve", "create_repo", "validate_yaml", "preupload"),
    *("lfs_batch", "upload", "paths_info", "duplicate", "commit"),
]
MESSAGES = {DROP: "the connection failed", 503: "the Hub failed", 429: "limiting your requests"}


@pytest.fixture(autouse=True)
def source(hub):
    hub.push("lab/model", toy_weights(licence="mit"))


def assert_finishes(cli, hub, tmp_path, commits=2):
    hub.faults.clear()
    cli(*PUBLISH)
    cli("stage", "toy", "--out", "out", "--weights", "lab/model")
    assert read(tmp_path / "out").items() <= hub.files(REPO).items()
    assert len(hub.repos[REPO].commits) == commits


@pytest.mark.parametrize("fault", MESSAGES)
@pytest.mark.parametrize("step", STEPS)
def test_a_failure_at_each_step(cli, hub, tmp_path, step, fault):
    hub.faults[step] = fault
    output = cli(*PUBLISH, ok=False).output
    assert MESSAGES[fault] in output
    assert "run again" in output.lower()
    assert "Traceback" not in output
    assert REPO not in hub.repos or hub.files(REPO).keys() == {".gitattributes"}
    assert_finishes(cli, hub, tmp_path)


@pytest.mark.parametrize("step", ["create_repo", "upload", "duplicate"])
def test_a_step_that_worked_but_whose_reply_was_lost(cli, hub, tmp_path, step):
    hub.faults[step] = LOSE_REPLY
    assert "the connection failed" in cli(*PUBLISH, ok=False).output
    assert_finishes(cli, hub, tmp_path)


def test_a_commit_whose_reply_was_lost_is_found(cli, hub, tmp_path):
    hub.faults["commit"] = LOSE_REPLY
    output = cli(*PUBLISH).output
    assert f"Published {hub.url}/{REPO}/commit/{hub.repos[REPO].head.id}" in output
    assert_finishes(cli, hub, tmp_path)


def test_a_hub_that_goes_away_during_the_commit(cli, hub, tmp_path):
    hub.faults["validate_yaml"] = lambda: hub.faults.update(commit=LOSE_REPLY, info=DROP)
    assert "either all of the changes or none" in cli(*PUBLISH, ok=False).output
    assert_finishes(cli, hub, tmp_path)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("", "not logged in"),
        (READ_TOKEN, "access was refused"),
        ("hf_" + "x" * 34, "the token was refused"),
        ("an-odd-token", "the token was refused"),
    ],
)
def test_a_token_that_cannot_write(cli, hub, toy, tmp_path, monkeypatch, token, message, published):
    if published:
        cli(*PUBLISH)
        append(toy / "handler.py", "# better\n")
    before = {name: repo.head.id for name, repo in hub.repos.items()}
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", token)
        output = cli(*PUBLISH, ok=False).output
    assert message in output
    assert "hf auth login" in output
    assert not token or token not in output
    assert {name: repo.head.id for name, repo in hub.repos.items()} == before
    assert_finishes(cli, hub, tmp_path, commits=2 + published)


@pytest.mark.parametrize("step", ["create_repo", "preupload", "commit"])
def test_someone_elses_commit_in_between(cli, hub, tmp_path, step):
    hub.faults[step] = lambda: hub.push(REPO, {"notes.txt": "theirs"})
    assert "someone else" in cli(*PUBLISH, ok=False).output.lower()
    assert hub.files(REPO).keys() == {".gitattributes", "notes.txt"}
    assert_finishes(cli, hub, tmp_path, commits=3)
    assert hub.files(REPO)["notes.txt"] == b"theirs"

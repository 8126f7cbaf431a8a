import pytest

from support.loopback import DROP
from support.toy import OLD_HANDLER, OWN_CARD, REPO, append, toy_weights, write

pytestmark = pytest.mark.usefixtures("no_rehearsal")


@pytest.fixture
def states(cli, hub, toy, tmp_path):
    """The owner's repo and then three publishes, each as (commit, files)."""
    theirs = {"handler.py": OLD_HANDLER, "toy_model.py": "# theirs", "README.md": OWN_CARD}
    found = [(hub.push(REPO, toy_weights() | theirs), hub.files(REPO))]

    def publish(*options):
        append(toy / "handler.py", "# better\n")
        cli("publish", "toy", "--force", *options)
        found.append((hub.repos[REPO].head.id, hub.files(REPO)))

    write(toy, {"toy_model.py": "# ours"})
    publish()
    (toy / "toy_model.py").unlink()
    publish("--weights", write(tmp_path / "new", toy_weights(7.0)))
    publish()
    hub.calls.clear()
    return found


def test_each_rollback_goes_one_publish_further_back(cli, hub, states):
    for _, files in reversed(states[:-1]):
        commits = len(hub.repos[REPO].commits)
        cli("rollback", "toy")
        assert hub.files(REPO) == files
        assert len(hub.repos[REPO].commits) == commits + 1
    assert "no publish to undo" in cli("rollback", "toy", ok=False).output
    assert not hub.called("upload")


def test_any_commit_can_be_restored_and_published_over(cli, hub, states):
    for commit, files in (states[1], states[3], states[2]):
        cli("rollback", "toy", "--to", commit[:8], "--force")
        assert hub.files(REPO) == files
    assert "Nothing to roll back" in cli("rollback", "toy", "--to", states[2][0]).output
    cli("publish", "toy")
    assert hub.files(REPO) == states[3][1]
    cli("rollback", "toy")
    assert hub.files(REPO) == states[2][1]


def test_the_original_comes_back_and_is_the_owners_again(cli, hub, states):
    cli("rollback", "toy", "--to", "original")
    assert hub.files(REPO) == states[0][1]
    assert "FORCE=1" in cli("rollback", "toy", "--to", states[1][0], ok=False).output
    cli("rollback", "toy", "--to", states[1][0], "--force")
    assert hub.files(REPO) == states[1][1]


def test_what_the_owner_did_since_is_kept(cli, hub, states):
    since = {"results.csv": b"1", **toy_weights(9.0)}
    hub.push(REPO, since)
    cli("rollback", "toy")
    assert hub.files(REPO) == states[2][1] | since


def test_the_owners_edit_of_a_file_to_restore_needs_force(cli, hub, states):
    hub.push(REPO, {"handler.py": "# a hot fix"})
    assert "\n  handler.py\n" in cli("rollback", "toy", ok=False).output
    cli("rollback", "toy", "--force")
    assert hub.files(REPO) == states[2][1]


def test_an_edit_that_a_forced_publish_replaced_comes_back(cli, hub, states):
    hub.push(REPO, {"handler.py": "# a hot fix"})
    before = hub.files(REPO)
    cli("publish", "toy", "--force")
    cli("rollback", "toy")
    assert hub.files(REPO) == before


def test_a_dry_run_a_wrong_commit_and_failures_change_nothing(cli, hub, states):
    assert "change handler.py" in cli("rollback", "toy", "--dry-run").output
    assert states[1][0][:8] in cli("rollback", "toy", "--to", "v1", ok=False).output
    for step in ("history", "paths_info", "commit"):
        hub.faults = {step: DROP}
        assert "the connection failed" in cli("rollback", "toy", ok=False).output
    assert hub.repos[REPO].head.id == states[3][0]
    hub.faults = {"commit": lambda: hub.push(REPO, {"notes.txt": ""})}
    assert "someone else committed" in cli("rollback", "toy", ok=False).output


def test_a_retried_rollback_does_not_empty_a_new_repo(cli, hub, toy):
    cli("publish", "toy")
    first = hub.files(REPO)
    append(toy / "handler.py", "# better\n")
    cli("publish", "toy")
    cli("rollback", "toy")
    for options in ([], ["--to", "original"], ["--dry-run"]):
        assert "with no weights" in cli("rollback", "toy", *options, ok=False).output
    assert hub.files(REPO) == first
    cli("rollback", "toy", "--force")
    assert hub.files(REPO).keys() == {".gitattributes"}


def test_smoke_weights_and_training_state_are_not_weights_to_roll_back_to(cli, hub, toy):
    cli("publish", "toy")
    hub.push(REPO, {"model.safetensors": None, "optimizer.pt": "state"})
    cli("publish", "toy", "--weights", "toy/smoke")
    assert "with no weights" in cli("rollback", "toy", ok=False).output


@pytest.mark.parametrize("retitled", [[-1], [-2], [-1, -2, -3]])
def test_a_publish_that_was_merged_under_another_title_is_found(cli, hub, states, retitled):
    for position in retitled:
        hub.repos[REPO].commits[position].title = "Better handler (#4)"
    hub.push(REPO, {"notes.txt": b"mine"})
    for _, files in reversed(states[:-1]):
        cli("rollback", "toy")
        assert hub.files(REPO) == files | {"notes.txt": b"mine"}

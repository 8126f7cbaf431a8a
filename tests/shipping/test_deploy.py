import io

import pytest
from huggingface_hub import constants

from endpoint_handlers import deploying
from support.endpoints import Endpoints
from support.loopback import DROP, Reply
from support.toy import REPO, append

DEPLOY = ("deploy", "toy", "--yes")


@pytest.fixture(autouse=True)
def endpoints(cli, toy, no_rehearsal, monkeypatch):
    """The endpoints API, with the toy published."""
    with Endpoints() as stand_in:
        monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", f"{stand_in.url}/v2")
        monkeypatch.setattr(deploying, "POLL_SECONDS", 0.001)
        cli("publish", "toy")
        yield stand_in


@pytest.fixture
def next_commit(cli, hub, toy, endpoints):
    """A publish that the running endpoint has not been moved to."""
    cli(*DEPLOY, "--instance-type", "nvidia-t4")
    append(toy / "handler.py", "# better\n")
    cli("publish", "toy")
    endpoints.start_up = ["updating", "running"]
    return hub.repos[REPO].head.id


def test_it_creates_the_recommended_endpoint_waits_and_sends_the_sample(cli, hub, endpoints):
    output = cli(*DEPLOY).output
    made = endpoints.settings["alice/toy"]
    assert made["compute"] == {
        "accelerator": "cpu",
        "instanceType": "intel-spr",
        "instanceSize": "x1",
        "geoRegion": "us",
        "scaling": {"minReplica": 0, "maxReplica": 1, "scaleToZeroTimeout": 15},
    }
    assert made["model"]["revision"] == hub.repos[REPO].head.id
    assert made["model"]["image"] == {"huggingface": {}}
    assert made["type"] == "authenticated"
    assert endpoints.samples == [{"inputs": "It works, and it is fast.", "parameters": {}}]
    assert all(words in output for words in ("costs money", "initializing", '"positive"'))


def test_a_folder_can_bring_its_own_container(cli, toy, endpoints):
    container = (
        'image = "lab/image:1"\nport = 8000\ncommand = ["sh", "-c", "a b"]\nenv = { A = "1" }'
    )
    append(toy / "endpoint.toml", container)
    cli(*DEPLOY, "--name", "big", "--namespace", "team")
    model = endpoints.settings["team/big"]["model"]
    image = {"url": "lab/image:1", "port": 8000, "healthRoute": "/health"}
    assert model["image"] == {"custom": image}
    assert (model["command"], model["env"]) == (["sh", "-c", "a b"], {"A": "1"})

    model["env"]["MINE"] = "2"
    cli(*DEPLOY, "--name", "big", "--namespace", "team", "--reset")
    assert model["env"] == {"A": "1", "MINE": "2"}


@pytest.mark.parametrize(
    ("typed", "terminal", "deployed"),
    [("y\n", True, True), ("n\n", True, False), ("\n", True, False), ("y\n", False, False)],
)
def test_it_asks_first(cli, endpoints, monkeypatch, typed, terminal, deployed):
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdin", keyboard)
    assert "costs money" in cli("deploy", "toy", ok=deployed).output
    assert bool(endpoints.settings) == deployed


def test_an_update_changes_only_the_revision(cli, endpoints, next_commit):
    assert "--yes" in cli("deploy", "toy", ok=False).output
    cli(*DEPLOY)
    cli(*DEPLOY)
    assert endpoints.updates == [{"model": {"revision": next_commit}}]
    assert endpoints.settings["alice/toy"]["compute"]["accelerator"] == "gpu"


def test_an_update_changes_more_when_asked(cli, endpoints, next_commit):
    cli(*DEPLOY, "--instance-size", "x4")
    assert endpoints.updates[0]["compute"] == {"instanceSize": "x4"}
    cli(*DEPLOY, "--reset")
    assert endpoints.settings["alice/toy"]["compute"]["instanceType"] == "intel-spr"


@pytest.mark.parametrize("state", ["paused", "scaledToZero", "failed"])
def test_an_endpoint_that_is_not_running_is_started(cli, endpoints, state):
    cli(*DEPLOY)
    endpoints.states = [state]
    assert "will be started" in cli(*DEPLOY).output
    assert len(endpoints.samples) == 2


@pytest.mark.parametrize("state", ["failed", "updateFailed"])
def test_a_failure_gives_its_reason(cli, endpoints, state):
    if state == "updateFailed":
        cli(*DEPLOY)
    endpoints.start_up = ["initializing", state]
    output = cli(*DEPLOY, "--reset", ok=False).output
    assert "out of memory" in output
    assert "hf endpoints pause toy" in output


def test_a_time_out_says_that_billing_may_go_on_and_a_second_run_waits(cli, endpoints):
    endpoints.start_up = ["initializing"]
    output = cli(*DEPLOY, "--timeout", "0", ok=False).output
    assert "still initializing" in output
    assert "may still be billed" in output
    endpoints.states = ["initializing", "running"]
    cli(*DEPLOY)
    assert len(endpoints.called("create", "update")) == 1


def test_waiting_ends_only_after_many_lost_polls(cli, endpoints):
    endpoints.faults["health"] = DROP
    assert "the connection failed" in cli(*DEPLOY, ok=False).output
    assert len(endpoints.called("health")) == 12


@pytest.mark.parametrize(
    "reply",
    [Reply({"error": "Oh no"}, 400), Reply({"error": "Oh no"}), Reply([{"error": "Oh no"}])],
)
def test_a_failed_sample_fails_the_deploy(cli, endpoints, reply):
    endpoints.reply = reply
    assert "Oh no" in cli(*DEPLOY, ok=False).output


def test_what_is_not_published_or_runs_another_repo_is_refused(cli, hub, endpoints):
    hub.push("alice/bare", {"config.json": "{}"})
    assert "Publish it first" in cli(*DEPLOY, "--repo", "bare", ok=False).output
    cli(*DEPLOY)
    cli("publish", "toy", "--repo", "team/toy")
    assert "Choose another name" in cli(*DEPLOY, "--repo", "team/toy", ok=False).output
    assert not endpoints.updates

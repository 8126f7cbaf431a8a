import io
import os
import subprocess

import pytest

from support.loopback import DROP, Reply
from support.toy import REPO, append, write

DEPLOY = ("deploy", "toy", "--yes")

pytestmark = pytest.mark.usefixtures("endpoints")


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
    assert made["type"] == "private"
    assert made["model"]["framework"] == "pytorch"
    assert not made["model"].keys() & {"command", "env"}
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


def scaling(endpoints):
    return endpoints.settings["alice/toy"]["compute"]["scaling"]


@pytest.mark.parametrize("access", ["authenticated", "Public"])
def test_an_open_endpoint_is_warned_of_until_it_is_closed(cli, endpoints, access):
    assert "anyone" in cli(*DEPLOY, "--access", access).output
    assert endpoints.settings["alice/toy"]["type"] == access.lower()
    for options in ([], ["--reset"]):
        assert "To close it, add --access private" in cli(*DEPLOY, *options).output
        assert endpoints.settings["alice/toy"]["type"] == access.lower()
    assert "Warning" not in cli(*DEPLOY, "--access", "private").output
    assert endpoints.updates[-1] == {"type": "private"}
    assert "Warning" not in cli(*DEPLOY).output


def test_a_platform_that_ignores_a_change_of_access_fails_the_deploy(cli, monkeypatch):
    cli(*DEPLOY, "--access", "public")
    monkeypatch.setattr("support.endpoints._merge", lambda settings, changes: None)
    assert "left the endpoint public" in cli(*DEPLOY, "--access", "private", ok=False).output


def test_replicas_are_set_and_an_end_that_is_not_given_stays_in_order(cli, endpoints):
    assert "billed until you pause it" in cli(*DEPLOY, "--min-replicas", 2).output
    assert scaling(endpoints) == {"minReplica": 2, "maxReplica": 2, "scaleToZeroTimeout": None}
    for option, count, expected in [("max", 5, (2, 5)), ("min", 3, (3, 5)), ("max", 1, (1, 1))]:
        cli(*DEPLOY, f"--{option}-replicas", count)
        assert (scaling(endpoints)["minReplica"], scaling(endpoints)["maxReplica"]) == expected
    cli(*DEPLOY, "--min-replicas", 0)
    assert scaling(endpoints) == {"minReplica": 0, "maxReplica": 1, "scaleToZeroTimeout": 15}
    assert "is above" in cli(*DEPLOY, "--min-replicas", 3, "--max-replicas", 2, ok=False).output


@pytest.mark.parametrize("existing", [False, True])
def test_the_servers_image_follows_the_hardware(cli, toy, endpoints, existing):
    append(toy / "endpoint.toml", 'gpu_env = { ENGINE = "vllm" }')
    if existing:
        cli(*DEPLOY)
    cli(*DEPLOY, "--server")
    model = endpoints.settings["alice/toy"]["model"]
    image = {"url": "python:3.14-slim", "port": 8000, "healthRoute": "/health"}
    env = {"MODEL_ID": "/repository", "PORT": "8000"}
    assert (model["image"], model["env"]) == ({"custom": image}, env)
    assert model["command"] == ["sh", "/repository/serve.sh"]

    cli(*DEPLOY, "--instance-type", "nvidia-l4")
    assert model["image"]["custom"]["url"].startswith("vllm/vllm-openai:")
    assert model["env"] == env | {"ENGINE": "vllm"}
    cli(*DEPLOY, "--instance-type", "intel-spr")
    assert (model["image"], model["env"]) == ({"custom": image}, env)


def test_the_server_is_told_to_listen_on_every_interface(cli, hub, endpoints, tmp_path):
    cli(*DEPLOY, "--server")
    model, repo = endpoints.settings["alice/toy"]["model"], write(tmp_path / "r", hub.files(REPO))
    # In place of the image's Python, which would install packages and open the port.
    write(tmp_path, {"python3": '#!/bin/sh\necho "$INTERFACE $*"'})
    (tmp_path / "python3").chmod(0o755)
    command = [part.replace("/repository", str(repo)) for part in model["command"]]
    environment = model["env"] | {"PATH": f"{tmp_path}:{os.defpath}"}
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed.splitlines()[-1].startswith("0.0.0.0 handler.py --serve")


def test_reset_restores_hardware_container_and_scaling(cli, endpoints):
    cli(*DEPLOY, "--name", "fresh")
    fresh = endpoints.settings["alice/fresh"]
    options = ("--server", "--instance-type", "nvidia-t4", "--min-replicas", 2, "--max-replicas", 4)
    cli(*DEPLOY, *options)
    changed = endpoints.settings["alice/toy"]
    changed["model"] |= {"args": ["--old"], "env": changed["model"]["env"] | {"MINE": "1"}}
    cli(*DEPLOY, "--reset")
    assert changed["compute"] == fresh["compute"]
    assert changed["model"] == fresh["model"] | {"command": [], "args": [], "env": {"MINE": "1"}}


def test_the_server_needs_a_commit_that_has_its_start_script(cli, hub, endpoints):
    hub.push("alice/old", {"handler.py": "# published before there was a start script"})
    assert "has no serve.sh" in cli(*DEPLOY, "--repo", "old", "--server", ok=False).output
    assert not endpoints.settings

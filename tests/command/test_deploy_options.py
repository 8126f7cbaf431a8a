"""Settings, secrets, scaling and hardware, and what `deploy` catches before it costs money."""

import json
import logging
import re

from huggingface_hub import HfApi, constants

from endpoint_handlers.project.folders import Folder, list_files
from endpoint_handlers.project.setting_names import find_settings
from support.handlers import ROOT
from support.host import FOLDERS
from support.loopback import Reply
from support.server import serving
from support.toy import REPO, append, swap

DEPLOY = ("deploy", "toy", "--yes")
SECRET = 'correct "horse" battery stäple'


def test_each_option_arrives_as_huggingface_hub_sends_it(cli, hub, endpoints, monkeypatch):
    monkeypatch.setenv("HF_OTHER", SECRET)
    options = "--region eu --instance-type nvidia-t4 --access authenticated --max-replicas 3"
    options += " --scale-on pending --scale-threshold 2.5 --idle-minutes 30"
    cli(*DEPLOY, *options.split(), "--env", "MAX_CHARACTERS=9", "--secret", "HF_OTHER")
    HfApi().create_inference_endpoint(
        "direct",
        repository=REPO,
        revision=hub.repos[REPO].head.id,
        framework="pytorch",
        task="custom",
        region="eu",
        accelerator="gpu",
        instance_type="nvidia-t4",
        instance_size="x1",
        type="authenticated",
        min_replica=0,
        max_replica=3,
        scaling_metric="pendingRequests",
        scaling_threshold=2.5,
        scale_to_zero_timeout=30,
        env={"MAX_CHARACTERS": "9"},
        secrets={"HF_OTHER": SECRET},
    )
    assert endpoints.settings["alice/toy"] == endpoints.settings["alice/direct"] | {"name": "toy"}

    options = "--scale-on hardware --scale-threshold 70 --idle-minutes 60 --env DTYPE=float32"
    cli(*DEPLOY, *options.split(), "--unset", "MAX_CHARACTERS", "--unset", "HF_OTHER")
    HfApi().update_inference_endpoint(
        "direct",
        scaling_metric="hardwareUsage",
        scaling_threshold=70,
        scale_to_zero_timeout=60,
        env={"DTYPE": "float32"},
        secrets={},
    )
    assert endpoints.updates[0] == endpoints.updates[1]

    cli(*DEPLOY, *options.split(), "--scale-on", "hardware")
    assert len(endpoints.updates) == 2  # the same options again restart nothing
    cli(*DEPLOY, "--scale-threshold", 50, "--env", "THREADS=2")
    assert endpoints.updates[-1] == {
        "compute": {"scaling": {"measure": {"hardwareUsage": 50}}},
        "model": {"env": {"DTYPE": "float32", "THREADS": "2"}},
    }


def test_no_secret_is_printed_or_logged(cli, endpoints, monkeypatch, caplog):
    monkeypatch.setenv("HF_OTHER", SECRET)
    monkeypatch.setattr(constants, "HF_DEBUG", True)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    given = (*DEPLOY, "--secret", "HF_OTHER")
    printed = [cli(*given, "--dry-run"), cli(*given, "--json")]
    endpoints.reply = Reply({"error": f"{'x' * 460} cannot use {SECRET}"}, 400)
    printed.append(cli(*given, "--json", ok=False))
    assert "<secret>" in json.loads(printed[-1].stdout)["error"]
    for mistake in (["--secret", f"HF_OTHER={SECRET}"], ["--env", f"API_KEY={SECRET}"]):
        printed.append(cli(*DEPLOY, *mistake, ok=False))
    printed.append(cli(*DEPLOY, "--secret", "correct_horse", ok=False))
    assert "/v2/endpoint/alice" in caplog.text
    assert "correct" not in "".join(one.output for one in printed) + caplog.text


def test_an_update_loses_no_secret(cli, endpoints, monkeypatch):
    for name in ("HF_ONE", "HF_TWO"):
        monkeypatch.setenv(name, f"the value of {name}")
    cli(*DEPLOY, "--secret", "HF_ONE", "--env", "HF_TWO=in the open")
    assert "could lose HF_ONE" in cli(*DEPLOY, "--secret", "HF_TWO", ok=False).output
    cli(*DEPLOY, "--secret", "HF_TWO", "--secret", "HF_ONE")
    cli(*DEPLOY, "--max-replicas", 2)
    model = endpoints.settings["alice/toy"]["model"]
    assert (model["env"], sorted(model["secrets"])) == ({}, ["HF_ONE", "HF_TWO"])
    monkeypatch.setattr("support.endpoints._merge", lambda settings, changes: None)
    output = cli(*DEPLOY, "--unset", "HF_ONE", "--secret", "HF_TWO", ok=False).output
    assert "kept the secret HF_ONE" in output


def test_a_real_server_takes_the_key_and_says_what_it_serves(cli, toy, endpoints, monkeypatch):
    monkeypatch.setenv("API_KEY", "open-sesame")
    given = (*DEPLOY, "--secret", "API_KEY", "--access", "public")
    assert "anyone could call" in cli(*given, ok=False).output
    with serving(toy, PYTHONPATH=str(ROOT), API_KEY="open-sesame") as server:
        endpoints.address = server.url
        (card,) = server.http.get("/v1/models").json()["data"]
        outcome = cli(*given, "--server", "--json")
        assert (
            f"serves {card['root']}, with the fingerprint {card['fingerprint']}" in outcome.stderr
        )
        report = json.loads(outcome.stdout)
        assert (report["url"], report["fingerprint"]) == (server.url, card["fingerprint"])
        assert "The sample was not sent" in cli(*DEPLOY).output
        assert "anyone could call" in cli(*DEPLOY, "--reset", ok=False).output
        output = cli(*given, "--access", "private").output
        assert "API_KEY in X-API-Key" in output and "The sample request gave" in output


def test_mistakes_are_refused_before_anything_is_made(cli, endpoints):
    for options, said in [
        ("--env MAX_CHARACTER=5", "Did you mean MAX_CHARACTERS?"),
        ("--env log_level=DEBUG", "Did you mean LOG_LEVEL?"),
        ("--env TORCH_COMPILE_MOD=default", "Did you mean TORCH_COMPILE_MODE?"),
        ("--env DTYPE=flaot32 --env THREADS=2000", "got 'flaot32'.\nTHREADS must be"),
        ("--env RAISE_ERRORS=maybe", "true or false"),
        ("--env DTYPE", "NAME=VALUE"),
        ("--env DTYPE=int8 --unset DTYPE", "only one of"),
        ("--secret NOT_EXPORTED", "NOT_EXPORTED is not set"),
        ("--server --env PORT=80", "on port 8000"),
        ("--scale-threshold 2", "needs --scale-on"),
        ("--scale-on hardware --scale-threshold 0.8", "a percentage"),
        ("--scale-on pending --scale-threshold nan", "above 0"),
        ("--min-replicas 1 --idle-minutes 20", "never sleeps"),
        ("--region eu --instance-type nvidia-l4", "only in us"),
        ("--region eu --instance-type nvidia-l4", "nvidia-t4 --instance-size x1  16 GB  $0.50"),
        ("--instance-type intel-icl", "not offered in us"),
        ("--instance-size x3", "intel-spr --instance-size x4"),
        ("--region mars", "Choose eu or us"),
    ]:
        assert said in cli(*DEPLOY, *options.split(), ok=False).output
    assert not endpoints.settings
    cli(*DEPLOY, "--env", "MAX_CHARACTER=5", "--force")
    assert endpoints.settings["alice/toy"]["model"]["env"] == {"MAX_CHARACTER": "5"}


def test_doubtful_options_are_warned_of(cli, endpoints):
    for options, said in [
        ("--env COLOUR=red", "does not read COLOUR"),
        ("--env MAX_BODY_MB=20", "no effect without --server"),
        ("--unset DTYPE", "changes nothing"),
        ("--scale-on pending", "nothing scales"),
        ("--instance-type nvidia-l4 --instance-size x4", "3 would stay idle. --instance-size x1"),
        ("--instance-type nvidia-l4 --max-replicas 9", "room for 8 of the 9"),
    ]:
        assert said in cli(*DEPLOY, *options.split(), "--dry-run").stderr
    quiet = ("--server", "--env", "MAX_BODY_MB=20", "--env", "OMP_PROC_BIND=true")
    assert "Warning" not in cli(*DEPLOY, *quiet, "--dry-run").output


def test_the_known_settings_are_those_of_the_commit_that_will_run(cli, toy, endpoints):
    swap(toy / "handler.py", "MAX_CHARACTERS", "MAX_CHARACTER_COUNT")
    given = (*DEPLOY, "--dry-run", "--env", "MAX_CHARACTER_COUNT=5")
    assert "Did you mean MAX_CHARACTERS?" in cli(*given, ok=False).output
    cli("publish", "toy")
    assert "Warning" not in cli(*given).output


def test_every_documented_setting_is_found_in_the_source():
    folders = [ROOT / name for name in ("shared", *FOLDERS)]
    files = (file for one in folders for file in list_files(one).values() if file.suffix == ".py")
    found = find_settings({str(file.relative_to(ROOT)): file.read_bytes() for file in files})
    pages = [ROOT / "docs/api.md", ROOT / "docs/speakers.md"]
    pages += [Folder.read(one).path / "README.md" for one in folders[1:]]
    cells = [c for page in pages for c in re.findall(r"(?m)^\| ([^|]*)", page.read_text())]
    documented = {name for cell in cells for name in re.findall("`([A-Z][A-Z_]{3,})`", cell)}
    assert len(documented) > 30 and documented - found.keys() == set()


def test_a_dry_run_shows_the_changes_and_the_price_and_sends_nothing(cli, hub, toy, endpoints):
    swap(toy / "endpoint.toml", '"x1"', '"x4"')
    options = ("--instance-type", "nvidia-l4", "--min-replicas", 1, "--max-replicas", 4)
    output = cli("deploy", "toy", *options, "--dry-run").output
    assert "$0.80 an hour, so 4 cost $3.20. A month costs from $584 to $2,336." in output
    assert not endpoints.settings
    assert "$0.132 an hour" in cli("deploy", "toy", ok=False).output  # before it asks

    cli(*DEPLOY)
    endpoints.settings["alice/toy"]["model"]["env"] = {"OLD": "unseen", "KEPT": "unseen"}
    options = ("--max-replicas", 2, "--env", "THREADS=2", "--unset", "OLD", "--access", "public")
    outcome = cli("deploy", "toy", *options, "--dry-run", "--json")
    report = json.loads(outcome.stdout)
    changes = ["max replicas: 1 -> 2", "access: private -> public", "set THREADS=2", "unset OLD"]
    assert (report["changes"], report["deployed"]) == (changes, False)
    assert (report["commit"], report["price_per_hour"]) == (hub.repos[REPO].head.id, 0.132)
    assert "unseen" not in outcome.output and not endpoints.updates


def test_an_endpoint_is_updated_on_withdrawn_hardware_and_without_the_list(cli, endpoints):
    cli(*DEPLOY)
    endpoints.settings["alice/toy"]["compute"]["instanceType"] = "intel-icl"
    assert "$0.032 an hour" in cli(*DEPLOY, "--max-replicas", 2).output
    endpoints.faults["hardware"] = 500
    assert "price is not known" in cli(*DEPLOY, "--max-replicas", 3).output
    assert len(endpoints.updates) == 2


def test_an_older_image_is_pointed_out_and_moving_it_keeps_the_settings(cli, toy, endpoints):
    append(toy / "endpoint.toml", 'env = { DTYPE = "int8" }')
    cli(*DEPLOY, "--server", "--env", "DTYPE=float32")
    model = endpoints.settings["alice/toy"]["model"]
    model["image"]["custom"]["url"] = "python:3.12-slim"
    assert "on its image, python:3.12-slim, and a new one" in cli(*DEPLOY).stderr
    assert "Warning" not in cli(*DEPLOY, "--server").output
    assert (model["image"]["custom"]["url"], model["env"]["DTYPE"]) == (
        "python:3.14-slim",
        "float32",
    )

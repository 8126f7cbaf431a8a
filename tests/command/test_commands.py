"""The Makefile, and the commands that only start a handler."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import host
from support.host import make
from support.toy import REPO, read, swap, toy_weights, write

BIN = Path(sys.executable).parent


def test_make_publish_lands_exactly_what_make_stage_writes(hub, toy, tmp_path):
    weights = write(tmp_path / "Ann's best model", toy_weights())
    common = (f"MODEL={toy}", f"WEIGHTS={weights}")
    make("stage", *common, f"OUT={tmp_path / 'out'}")
    make("publish", *common, f"REPO={REPO}", "DRY_RUN=0")
    landed = hub.files(REPO)
    del landed[".gitattributes"]
    assert landed == read(tmp_path / "out")


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        (["smoke"], "smoke"),
        (["publish", "MODEL=all", "DRY_RUN=1", "FORCE=0"], "publish all --dry-run"),
        (["publish", "MODEL=a", "FORCE=1", "CREATE_PR=1"], "publish a --force --create-pr"),
        (["rollback", "MODEL=a", "TO=original"], "rollback a --to original"),
        (["deploy", "MODEL=a", "YES=no", "ARGS=--reset"], "deploy a --reset"),
        (["deploy", "MODEL=a", "DRY_RUN=1"], "deploy a --dry-run"),
        (["status", "ARGS=--json"], "status --json"),
        (["stage", "MODEL=a/"], "stage a/ --out build/a"),
        (["serve", "MODEL=a", "PORT=9"], "serve a --port 9"),
    ],
)
def test_make_passes_its_variables_on(variables, arguments):
    assert make("CLI=echo", *variables) == f"{arguments}\n"


def test_smoke_fails_on_a_wrong_answer_and_takes_any_from_a_users_weights(cli, toy, tmp_path):
    assert "negative" in cli("smoke", "toy", "--weights", write(tmp_path, toy_weights())).output
    swap(toy / "endpoint.toml", '"positive"', '"negative"')
    assert "toy failed its smoke test" in cli("smoke", "toy", ok=False).output


@pytest.mark.parametrize(
    ("command", "arguments"),
    [("smoke", []), ("serve", ["--serve", "--port", "8000"])],
)
def test_handlers_start_without_the_variables_that_would_make_them_serve(toy, command, arguments):
    report = "print(json.dumps([sys.argv[1:], os.getenv('MODEL_ID'), os.getenv('PORT')]))"
    write(toy, {"handler.py": f"import json, os, sys, shared.entry\n{report}"})
    line = (BIN / "endpoint-handlers", command, "toy", "--weights", "a/b")
    printed = host.run(*line, cwd=toy.parent, MODEL_ID="/repository", PORT="80").stdout
    assert json.loads(printed) == [["--weights", "a/b", *arguments], None, None]


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", BIN / "endpoint-handlers", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "publish" in done.stdout
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"huggingface_hub", "numpy", "torch", "yaml"}


@pytest.mark.parametrize("name", ["My Model", "../up", "all", "shared", "toy"])
def test_new_refuses_a_bad_or_taken_name(cli, toy, name):
    before = read(toy.parent)
    assert name in cli("new", name, ok=False).output
    assert read(toy.parent) == before

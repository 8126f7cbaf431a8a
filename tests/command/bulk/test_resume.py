"""An interrupted run ends as an unbroken one does."""

import fcntl
import functools
import json
import os
import random
import signal
import subprocess
import time

import psutil
import pytest

from support.bulk import COMMAND, lists_folder, numbered, peak_megabytes, rows_of
from support.server import wait_until
from support.toy import append, swap, write

INTERRUPTED = 130


@pytest.fixture
def stopped(run, lists, tmp_path):
    """The arguments of a run that stopped after 8 rows of 20."""
    arguments = (lists, numbered(tmp_path / "a.csv", 20), "--out", "b.csv")
    err = run(*arguments, status=INTERRUPTED, STOP_AT="row 9").err
    assert "Stopped after 8 rows" in err
    assert not (tmp_path / "b.csv").exists()
    return arguments


def test_killed_at_random_moments(run, lists, tmp_path):
    source, journal = numbered(tmp_path / "a.csv", 2000), tmp_path / "b.csv.resume"
    append(source, "2000,refused\n2001,last\n")
    unbroken = run(lists, source, status=3).out
    draw = random.Random(0)
    for kill in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        size = journal.stat().st_size if journal.exists() else 0
        line = [COMMAND, "run", lists, source, "--out", "b.csv"]
        with subprocess.Popen(
            line,
            env=os.environ | {"PAUSE": "0.004"},
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            wait_until(lambda size=size: journal.exists() and journal.stat().st_size > size)
            time.sleep(draw.uniform(0, 0.1))
            process.send_signal(kill)
            assert b"Traceback" not in process.communicate()[1]
        assert process.returncode in (-kill, INTERRUPTED)
    assert "Resuming after" in run(lists, source, "--out", "b.csv", status=3).err
    assert (tmp_path / "b.csv").read_text() == unbroken
    assert [row["id"] for row in rows_of(unbroken)] == list(map(str, range(2002)))
    assert not journal.exists()


def test_a_journal_cut_anywhere_resumes(run, stopped, tmp_path):
    unbroken, journal = run(*stopped[:2]).out, tmp_path / "b.csv.resume"
    whole = journal.read_bytes()
    ends = [place + step for place, byte in enumerate(whole) if byte == 10 for step in (0, 1, 2)]
    for cut in (0, *ends, *random.Random(0).sample(range(len(whole)), 10)):
        journal.write_bytes(whole[:cut])
        run(*stopped, status=INTERRUPTED, STOP_AT="row 17")
        run(*stopped)
        assert (tmp_path / "b.csv").read_text() == unbroken


def test_version_1_is_read_and_finished_rows_are_not_asked_again(run, lists, tmp_path):
    write(tmp_path, {"a.txt": "a\nb\nc\nd\ne\n"})
    facts = {
        "input": "179bc162c806c71f314cb2d7c41629ebe0cff4fb57fe1aae6943dcde4938177e",
        "parameters": {},
        "model": ["lists", 4],
        "weights": {
            "model.safetensors": "6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b"
        },
        "settings": {},
    }
    lines = [{"version": 1, "run": facts}, [{"length": 7}, {}, {"error": "No"}, {"length": 9}]]
    write(tmp_path, {"b.csv.resume": "".join(f"{json.dumps(line)}\n" for line in lines)})
    assert "line 3: No" in run(lists, "a.txt", "--out", "b.csv", status=3).err
    rows = rows_of((tmp_path / "b.csv").read_text())
    assert [row["length"] for row in rows] == ["7", "", "", "9", "1"]


@pytest.mark.parametrize(
    ("file", "old", "new", "arguments", "environment", "reason"),
    [
        ("a.csv", "row 19", "row 91", [], {}, "the input changed"),
        ("a.csv", "id", "id", ["--column", "id"], {}, "the input changed"),
        ("a.csv", "id", "id", ["-p", "scale=2"], {}, "the parameters changed"),
        ("a.csv", "id", "id", [], {"DTYPE": "float32"}, "the settings changed"),
        ("lists/w/model.safetensors", "1", "2", [], {}, "the weights changed"),
        ("b.csv.resume", '"lists"', '"other"', [], {}, "the model changed"),
        ("b.csv.resume", '"version":3', '"version":4', [], {}, "not in a format"),
    ],
)
def test_a_changed_run_is_refused(
    run, stopped, tmp_path, file, old, new, arguments, environment, reason
):
    swap(tmp_path / file, old, new)
    journal = (tmp_path / "b.csv.resume").read_bytes()
    assert reason in run(*stopped, *arguments, status=1, **environment).err
    assert (tmp_path / "b.csv.resume").read_bytes() == journal
    run(*stopped, *arguments, "--restart", **environment)
    assert (tmp_path / "b.csv").read_text() == run(*stopped[:2], *arguments, **environment).out


ADAPTER = {
    "adapter_config.json": '{"base_model_name_or_path": "base"}',
    "adapter_model.safetensors": "1",
}
TINY_AUDIO = {"config.json": '{"text_model_id": "base"}', "model.safetensors": "1"}


@pytest.mark.parametrize(
    ("weights", "files", "changed", "reason"),
    [
        ("tuned", ADAPTER, "base/model.safetensors", "base models"),
        ("tuned", ADAPTER, "base/tokenizer.json", "base models"),
        ("tuned/adapter_model.safetensors", ADAPTER, "base/model.safetensors", "base models"),
        (
            "tuned",
            {f"checkpoint-5/{n}": x for n, x in ADAPTER.items()},
            "base/config.json",
            "base models",
        ),
        ("tuned", TINY_AUDIO, "base/model.safetensors", "base models"),
        ("tuned/ckpt.pt", {"ckpt.pt": "1"}, "tuned/meta.pkl", "companions"),
        ("tuned", ADAPTER, "words/vocab.txt", "TOKENIZER"),
        ("tuned", ADAPTER, "voices.onnx", "SPEAKER_MODEL"),
    ],
)
def test_a_change_to_what_the_weights_load_with_is_refused(
    run, lists, tmp_path, weights, files, changed, reason
):
    write(tmp_path / "tuned", files)
    write(tmp_path, {"base/model.safetensors": "1", changed: "1"})
    arguments = (lists, numbered(tmp_path / "a.csv", 9), "--weights", weights, "--out", "b.csv")
    again = functools.partial(run, *arguments, TOKENIZER="words", SPEAKER_MODEL="voices.onnx")
    again(status=INTERRUPTED, STOP_AT="row 5")
    write(tmp_path, {changed: "2"})
    assert f"the {reason} changed" in again(status=1).err
    write(tmp_path, {changed: "1", "base/notes.md": "not a model's file"})
    assert "Resuming after 4 of 9" in again().err


# It starts an engine's process and a temporary folder, and waits where the test tells it to.
SLOW = """
import multiprocessing, pathlib, tempfile
from endpoint_handlers.tables.xlsx import workbook_writer

def wait(*arguments):
    pathlib.Path("engine").write_text(f"{engine.pid}\\n")
    time.sleep(600)

merged = tempfile.TemporaryDirectory()
engine = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
engine.start()
if os.environ["WAIT_IN"] == "loading":
    wait()
workbook_writer._plain = wait
"""


@pytest.mark.parametrize(
    ("stage", "number", "left"),
    [("loading", signal.SIGTERM, []), ("writing", signal.SIGHUP, ["b.xlsx.resume"])],
)
def test_a_signal_leaves_no_temporary_file_or_child(lists, tmp_path, stage, number, left):
    append(lists / "handler.py", SLOW)
    scratch, told = tmp_path / "scratch", tmp_path / "engine"
    scratch.mkdir()
    line = [COMMAND, "run", lists, numbered(tmp_path / "a.csv", 2), "--out", scratch / "b.xlsx"]
    with subprocess.Popen(
        line,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch), "WAIT_IN": stage},
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: told.exists() and told.read_text().endswith("\n"))
        engine = psutil.Process(int(told.read_text()))
        process.send_signal(number)
    if survived := engine.is_running():
        engine.kill()
    assert (process.returncode, survived, os.listdir(scratch)) == (-number, False, left)


def test_the_resume_file_is_as_private_as_the_output(run, lists, tmp_path):
    (tmp_path / "b.csv").touch(0o600)
    source = numbered(tmp_path / "a.csv", 9)
    run(lists, source, "--out", "b.csv", status=INTERRUPTED, STOP_AT="row 5")
    assert (tmp_path / "b.csv.resume").stat().st_mode & 0o777 == 0o600


def test_another_block_size_resumes(run, stopped, tmp_path):
    swap(tmp_path / "lists/endpoint.toml", "= 4", "= 3")
    assert "Resuming after 8 of 20" in run(*stopped, STOP_AT="row 7").err
    rows = rows_of((tmp_path / "b.csv").read_text())
    assert [row["length"] for row in rows] == ["5"] * 10 + ["6"] * 10


def test_two_runs_cannot_share_an_output(run, stopped, tmp_path):
    with (tmp_path / "b.csv.resume").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in run(*stopped, "--restart", status=1).err
    assert "Resuming after 8 of 20" in run(*stopped).err


def test_a_dead_model_stops_the_run_and_standard_output_gets_what_was_done(run, lists, tmp_path):
    outcome = run(lists, numbered(tmp_path / "a.csv", 20), status=1, DIE_AT="row 9")
    assert "The model has stopped" in outcome.err
    assert [row["id"] for row in outcome.rows] == list(map(str, range(8)))


@pytest.mark.long
@pytest.mark.parametrize("out", ["b.csv", "b.xlsx"])
def test_200_000_rows_run_in_flat_memory(tmp_path, out):
    folder = lists_folder(tmp_path, batch=2048)

    def peak(count):
        source = numbered(tmp_path / "a.csv", count)
        return peak_megabytes(COMMAND, "run", folder, source, "--out", out, cwd=tmp_path)

    small = peak(10_000)
    assert peak(200_000) < small + 10
    if out == "b.csv":
        rows = rows_of((tmp_path / out).read_text())
        assert [row["id"] for row in rows] == list(map(str, range(200_000)))

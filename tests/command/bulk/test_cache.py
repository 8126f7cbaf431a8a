"""`--cache`."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import zlib

import pytest

from support.bulk import COMMAND, Container, handler_of, numbered, rows_of
from support.handlers import ROOT
from support.server import serving, wait_until
from support.toy import append, read, write

CACHE = ("--cache", "cache.db")


def query(text, file="cache.db"):
    with contextlib.closing(sqlite3.connect(file, timeout=30)) as base, base:
        return base.execute(text).fetchall()


def test_only_new_texts_are_asked_and_the_bytes_are_the_same(run, toy, lists, tmp_path):
    source = write(tmp_path, {"a.txt": "good\nbad\n"}) / "a.txt"
    assert run(toy, source, *CACHE).out == run(toy, source).out
    assert "Loading" not in run(toy, source, *CACHE).err
    append(source, " good\nfast\n")
    assert run(toy, source, *CACHE).out == run(toy, source).out
    run(lists, source, *CACHE)
    append(source, "new\nrefused\n")
    run(lists, source, *CACHE, status=3, STOP_AT="bad")
    run(lists, source, *CACHE, status=130, STOP_AT="refused")  # a failure is tried again


@pytest.mark.parametrize(
    ("file", "arguments", "environment"),
    [
        ("lists/w/model.safetensors", [], {}),
        ("lists/handler.py", [], {}),
        ("tuned/checkpoint-5/model.safetensors", ["--weights", "tuned"], {}),
        ("notes.md", ["-p", "scale=2"], {}),
        ("notes.md", [], {"DTYPE": "float32"}),
    ],
)
def test_it_never_answers_for_another_model(run, lists, tmp_path, file, arguments, environment):
    tuned = dict.fromkeys(["config.json", "model.safetensors"], "1")
    write(tmp_path / "tuned/checkpoint-5", tuned)
    write(tmp_path, {"a.txt": "one", "notes.md": ""})
    run(lists, "a.txt", *CACHE, *(arguments if "tuned" in file else []))
    append(tmp_path / file, "\n")
    run(lists, "a.txt", *CACHE, *arguments, status=130, STOP_AT="one", **environment)


def test_a_recording_counts_by_its_content(run, ears, tmp_path):
    write(tmp_path, {"a.wav": "one", "copy.wav": "one"})
    run(ears, "a.wav", *CACHE)
    assert run(ears, "copy.wav", *CACHE, STOP_AT="one").out == "one\n"
    write(tmp_path, {"a.wav": "two"})
    assert run(ears, "a.wav", *CACHE).out == "two\n"


def test_a_long_reply_is_compressed(run, ears, tmp_path):
    write(tmp_path, {"a.wav": "é word" * 500})
    assert run(ears, "a.wav", *CACHE).out == run(ears, "a.wav", *CACHE).out == "é word" * 500 + "\n"
    ((stored,),) = query("SELECT reply FROM replies")
    assert json.loads(zlib.decompress(stored)) == {"text": "é word" * 500}


def test_an_endpoint_must_have_a_fingerprint(run, toy, lists, tmp_path):
    write(tmp_path, {"a.txt": "good\nbad\n"})
    with Container(handler_of(lists)).serving() as stand_in:
        err = run(lists, "a.txt", "--url", stand_in.url, *CACHE, status=1).err
    assert "says what its weights are" in err
    with serving(toy, PYTHONPATH=str(ROOT)) as server:
        arguments = (toy, "a.txt", "--url", server.url, *CACHE)
        assert "positive" in run(*arguments).out
        query("UPDATE replies SET reply = replace(reply, 'positive', 'cached')")
        assert "cached" in run(*arguments).out


def test_what_is_not_a_cache_is_left_alone(run, lists, tmp_path):
    run(lists, numbered(tmp_path / "a.csv", 2), *CACHE)
    query("PRAGMA user_version = 2")
    query("CREATE TABLE accounts (sum)", "other.db")
    before = read(tmp_path)
    for cache, message in {
        "cache.db": "version 2",
        "other.db": "another program's",
        "a.csv": "not a database",
        "b.csv": "both the cache and an output",
    }.items():
        assert message in run(lists, "a.csv", "--cache", cache, "--out", "b.csv", status=1).err
    assert read(tmp_path) == before


def test_two_runs_at_once_and_a_kill(run, lists, tmp_path):
    line = [COMMAND, "run", lists, numbered(tmp_path / "a.csv", 400), *CACHE]
    run(lists, numbered(tmp_path / "b.csv", 1), *CACHE)
    options = {"env": os.environ | {"PAUSE": "0.004"}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, **options) as first, subprocess.Popen(line, **options) as second:
        wait_until(lambda: query("SELECT count(*) FROM replies")[0][0] > 60)
        first.send_signal(signal.SIGKILL)
        rows = rows_of(second.communicate()[0])
    assert second.returncode == 0 and query("PRAGMA integrity_check") == [("ok",)]
    assert [row["length"] for row in rows] == [str(len(row["text"])) for row in rows]
    assert len(rows) == 400 and "Loading" not in run(*line[2:]).err

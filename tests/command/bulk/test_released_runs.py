"""Runs that earlier releases began, on inputs that they misread, finish today."""

import json
import os
import shutil

import pytest

from support.bulk import lists_folder, rows_of
from support.handlers import ROOT
from support.toy import append, read, swap, write

RUNS = ROOT / "tests/released/stored/runs"
RUNS_2 = ROOT / "tests/released/stored/runs_2"


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(RUNS, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("batch", [4, 3])
@pytest.mark.parametrize(
    ("name", "setting", "options", "status", "column", "values"),
    [
        ("ids.xlsx", "", [], 0, "id", ["00121", "00122", "00123"]),
        ("prompts.txt", "verbatim = true", [], 0, "length", ["4", "1", "4"]),
        ("prompts.csv", "verbatim = true", [], 0, "length", ["4", "1", "4"]),
        ("inches.tsv", "", [], 0, "text", ['"Big', 'of 27"', "kept"]),
        ("header.csv", "", ["--column", "comment"], 3, "length", ["5", "", "4"]),
        ("pairs.jsonl", "pairs = true", [], 0, "length", ["9", "", "4"]),
    ],
)
def test_it_ends_as_a_new_run_does(
    run, tmp_path, batch, name, setting, options, status, column, values
):
    arguments = (lists_folder(tmp_path, batch, setting), name, *options, "--format", "csv")
    out = tmp_path / f"{name}.csv"
    # The model would stop at "kept", had its earlier result not been used.
    run(*arguments, "--out", out, status=130, STOP_AT="last")
    assert "Resuming after" in run(*arguments, "--out", out, status=status, STOP_AT="kept").err
    resumed, fresh = rows_of(out.read_text()), run(*arguments, status=status).rows
    assert [row | {"mates": ""} for row in resumed] == [row | {"mates": ""} for row in fresh]
    assert [row[column] for row in resumed[:3]] == values
    assert not (tmp_path / f"{name}.csv.resume").exists()


def test_a_changed_input_is_still_refused(run, lists, tmp_path):
    swap(tmp_path / "prompts.txt", "one", "two")
    assert "input changed" in run(lists, "prompts.txt", "--out", "prompts.txt.csv", status=1).err


def test_subtitles_finish_although_they_are_now_timed_by_word(run, ears, tmp_path):
    append(ears / "endpoint.toml", "word_times = true\n")
    write(tmp_path / "in", {"a.wav": "kept", "b.wav": "two", "c.wav": "stop"})
    assert json.loads((RUNS / "subtitles.resume").read_text().partition("\n")[0])["version"] == 1
    write(tmp_path, {"out/.resume": (RUNS / "subtitles.resume").read_bytes()})
    run(ears, "in", "--out", "out", "--format", "srt", STOP_AT="kept")
    last_lines = [text.split()[-1] for _, text in sorted(read(tmp_path / "out").items())]
    assert last_lines == [b"kept", b"two", b"stop"]


@pytest.mark.parametrize(
    ("out", "inputs", "setting", "lengths"),
    [
        ("merged.xlsx.csv", ["merged.xlsx"], "", "3 7 5 4"),
        ("prompts.txt.csv", ["prompts.txt"], "verbatim = true", "4 1 4 5"),
        ("adapter.csv", ["five.txt", "--weights", "adapter"], "", "3 3 4 4"),
        ("linked.csv", ["short.txt", "again.txt", "last.txt"], "", "3 4 5 4"),
    ],
)
def test_version_2_ends_as_a_new_run_does(run, tmp_path, out, inputs, setting, lengths):
    shutil.copytree(RUNS_2, tmp_path, dirs_exist_ok=True)
    texts = {"five": "one two kept four stop", "short": "one kept three", "last": "four five stop"}
    write(tmp_path, {f"{name}.txt": text.replace(" ", "\n") for name, text in texts.items()})
    config = '{"base_model_name_or_path": "lists/w"}'
    write(tmp_path / "adapter", {"adapter_model.safetensors": "1", "adapter_config.json": config})
    os.symlink("short.txt", "again.txt")
    arguments = (lists_folder(tmp_path, run=setting), *inputs, "--format", "csv")
    assert "settings changed" in run(*arguments, "--out", out, status=1, DTYPE="int8").err
    assert "Resuming after" in run(*arguments, "--out", out, STOP_AT="kept").err
    resumed, fresh = rows_of((tmp_path / out).read_text()), run(*arguments).rows
    assert [row | {"mates": ""} for row in resumed] == [row | {"mates": ""} for row in fresh]
    assert [row["length"] for row in resumed[:4]] == lengths.split()


def test_a_run_of_version_2_can_be_interrupted_again(run, lists, tmp_path):
    shutil.copytree(RUNS_2, tmp_path, dirs_exist_ok=True)
    arguments = (lists, "merged.xlsx", "--out", "merged.xlsx.csv")
    run(*arguments, status=130, STOP_AT="last")
    assert "Resuming after 8 of 9" in run(*arguments, STOP_AT="seven").err
    rows = rows_of((tmp_path / "merged.xlsx.csv").read_text())
    assert [row["firm"] for row in rows[:4]] == ["Acme", "Acme", "Acme", "Bolt"]


def test_subtitles_of_version_2_finish(run, ears, tmp_path):
    write(tmp_path / "in", {"a.wav": "kept", "b.wav": "two", "c.wav": "stop"})
    write(tmp_path, {"out/.resume": (RUNS_2 / "subtitles.resume").read_bytes()})
    run(ears, "in", "--out", "out", "--format", "srt", STOP_AT="kept")
    last_lines = [text.split()[-1] for _, text in sorted(read(tmp_path / "out").items())]
    assert last_lines == [b"kept", b"two", b"stop"]

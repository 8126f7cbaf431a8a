"""Columns, formats, failed items, and where results go."""

import errno
import itertools
import json
import os
import resource
import subprocess
from unittest import mock

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from endpoint_handlers.bulk.blocks import BLOCK_SIZE, InputItem, in_blocks
from endpoint_handlers.bulk.columns import to_columns
from endpoint_handlers.client.parameters import parse_parameters
from endpoint_handlers.console import Failure
from endpoint_handlers.file_names import output_names
from endpoint_handlers.outputs import write_text
from endpoint_handlers.tables.formats import write_table
from endpoint_handlers.tables.xlsx import workbook_writer
from support.bulk import COMMAND, numbered, rows_of, sheet_rows
from support.toy import read, write

RISKY = ["=1+1", "+cmd|x", "- a bullet", "@SUM(A1)", "#N/A", "-5.5", "bell\a _x0041_"]


def test_text_stays_text_in_a_spreadsheet(run, toy, tmp_path):
    write(tmp_path, {"a.csv": "text,=name\n" + "\n".join(RISKY)})
    rows = run(toy, "a.csv").rows
    assert [row["text"] for row in rows] == [f"'{text}" for text in RISKY[:4]] + RISKY[4:]
    assert "'=name" in rows[0]
    run(toy, "a.csv", "--out", "b.xlsx")
    sheet = openpyxl.load_workbook("b.xlsx").active
    assert {cell.data_type for cell in (*sheet["A"], sheet["B1"])} == {"s"}
    again = run(toy, "b.xlsx", "--format", "jsonl").out.splitlines()
    assert [json.loads(line)["text"] for line in again] == RISKY


@pytest.mark.parametrize("long", ["x" * 70_000, "😀" * 20_000, "=\a" * 10_000], ids=list("abc"))
def test_a_cell_too_long_for_excel_is_whole_on_another_sheet(run, lists, tmp_path, long):
    write(tmp_path, {"a.txt": f"one\n{long}\nthree"})
    assert "too long for Excel" in run(lists, "a.txt", "--out", "b.xlsx").err
    rows = sheet_rows("b.xlsx")
    assert [row["length"] for row in rows] == [3, len(long), 5]
    assert [bool(row["error"]) for row in rows] == [False, True, False]
    assert "whole on the sheet 'long cells', from row 2" in rows[1]["error"]
    parts = sheet_rows("b.xlsx", "long cells")
    assert {part["cell"] for part in parts} == {"A3"}
    assert "".join(unescape(part["content"]) for part in parts) == long


def test_rows_past_a_sheets_end_go_on_in_another(run, lists, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook_writer, "_EXCEL_ROWS", 2)
    run(lists, numbered(tmp_path / "a.csv", 5), "--out", "b.xlsx")
    sheets = [sheet_rows("b.xlsx", title) for title in ("results", "results 2", "results 3")]
    assert [[row["id"] for row in rows] for rows in sheets] == [["0", "1"], ["2", "3"], ["4"]]


@pytest.mark.parametrize(
    ("given", "options", "separator", "score"),
    [
        (",", [], ",", "0.880797"),
        (";", [], ";", "0,880797"),
        (",", ["--decimal-comma"], ";", "0,880797"),
        (";", ["--decimal-point"], ",", "0.880797"),
    ],
)
def test_csv_for_excel(run, toy, tmp_path, given, options, separator, score):
    write(tmp_path, {"a.csv": f'ID{given}text\n1{given}"=good; é,\nü"\n'})
    run(toy, "a.csv", "--out", "b.csv", "--excel", *options)
    lines = ["\ufeffID|text|label|score|error", f'1|"\'=good; é,\nü"|positive|{score}|', ""]
    assert (tmp_path / "b.csv").read_bytes().decode() == "\r\n".join(lines).replace("|", separator)


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("a.csv/b.csv", "Not a directory"),
        ("a.csv/deep/", "Not a directory"),
        ("x" * 252 + ".csv", "File name too long"),
        ("loop.csv", "Too many levels of symbolic links"),
    ],
)
def test_an_output_that_cannot_be_written_is_named_at_once(run, lists, tmp_path, out, cause):
    os.symlink("loop.csv", "loop.csv")
    err = run(lists, numbered(tmp_path / "a.csv", 2), "--out", out, status=1).err
    assert out in err and f"cannot be written: {cause}" in err and "Loading" not in err


def test_a_full_disk_is_named_and_loses_no_work(run, lists, tmp_path):
    arguments = (lists, numbered(tmp_path / "a.csv", 2), "--out", "x" * 251 + ".csv")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert "x.csv cannot be written: No space left" in run(*arguments, status=1).err
    assert "Loading" not in run(*arguments).err


def test_an_output_keeps_its_mode_and_its_links(run, toy, tmp_path):
    write(tmp_path, {"a.txt": "good", "kept/b.csv": "old", "c.csv": "old"})
    os.chmod("kept/b.csv", 0o640)
    os.symlink("kept/b.csv", "soft.csv")
    os.link("c.csv", "hard.csv")
    for out in ("soft.csv", "hard.csv"):
        run(toy, "a.txt", "--out", out)
    assert os.readlink("soft.csv") == "kept/b.csv"
    assert os.stat("kept/b.csv").st_mode & 0o777 == 0o640
    files = read(tmp_path)
    assert files["kept/b.csv"] == files["c.csv"] == files["hard.csv"] != b"old"


@pytest.mark.parametrize("out", ["b.xlsx", "b.csv", "b.tsv", "b.jsonl", "out/"])
def test_a_file_that_is_replaced_is_backed_up(run, toy, tmp_path, out):
    name = out.replace("/", "/a.tsv")
    write(tmp_path, {"a.txt": "good", name: "the accounts"})
    assert ".~1~" in run(toy, "a.txt", "--out", out).err
    run(toy, "a.txt", "--out", out)  # nothing changes
    write(tmp_path, {"a.txt": "bad"})
    run(toy, "a.txt", "--out", out, "--overwrite")
    backups = {name: content for name, content in read(tmp_path).items() if name.endswith("~")}
    assert backups == {f"{name}.~1~": b"the accounts"}


@pytest.mark.parametrize("backup", [True, False])
@pytest.mark.parametrize(("old", "new"), [(5_000, 50_000), (50_000, 30_000)])
def test_a_disk_that_fills_leaves_a_linked_output_whole(tmp_path, old, new, backup):
    write(tmp_path, {"a.txt": "o" * old})
    os.link(tmp_path / "a.txt", tmp_path / "b.txt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(descriptor):  # once the new output is whole, the system refuses to write past 20 kB
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    try:
        with mock.patch("os.fsync", fill), pytest.raises(Failure, match="cannot be written"):
            write_text(tmp_path / "a.txt", "n" * new, backup=backup)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {*read(tmp_path).values()} == {b"o" * old}
    before = read(tmp_path)
    write_text(tmp_path / "a.txt", "n" * new)
    assert read(tmp_path) == before | dict.fromkeys(["a.txt", "b.txt"], b"n" * new)


@pytest.mark.parametrize("again", ["sub/../a.csv", "{}/a.csv", "soft.csv", "hard.csv"])
def test_the_same_table_twice_runs_once(run, toy, tmp_path, again):
    write(tmp_path, {"a.csv": "text\ngood\n", "sub/x": ""})
    os.symlink("a.csv", "soft.csv")
    os.link("a.csv", "hard.csv")
    once = run(toy, "a.csv").out
    assert run(toy, "a.csv", again.format(tmp_path)).out == once
    run(toy, "a.csv", again.format(tmp_path), "--out", "out/")
    assert read(tmp_path / "out") == {"a.csv": once.encode()}


def test_the_same_recording_twice_runs_once(run, ears, tmp_path):
    write(tmp_path, {"in/a.wav": "one"})
    os.symlink("in", "link")
    assert run(ears, "in", "in/a.wav", tmp_path / "in/a.wav", "link").out == "one\n"


def test_a_tables_own_columns_are_kept(run, toy, tmp_path):
    write(tmp_path, {"a.csv": ",text,Label,x,x\n0,good,mine,1,2\n"})
    assert run(toy, "a.csv").out == (
        "column_1,text,Label,x,x_2,result_label,score,error\n0,good,mine,1,2,positive,0.880797,\n"
    )


def test_several_files_make_one_table_or_a_folder(run, toy, tmp_path):
    write(tmp_path, {"x/a.csv": "id,text\n1,good\n", "x/a.txt": "bad\n"})
    rows = run(toy, "x/a.csv", "x/a.txt").rows
    assert [(row["file"], row["label"]) for row in rows] == [
        ("a.csv", "positive"),
        ("a.txt", "negative"),
    ]
    run(toy, "x/a.csv", "x/a.txt", "--out", "out/")
    assert read(tmp_path / "out") == {
        "a.csv.csv": b"id,text,label,score,error\n1,good,positive,0.880797,\n",
        "a.txt.tsv": b"text\tlabel\tscore\terror\nbad\tnegative\t0.119203\t\n",
    }


@pytest.mark.parametrize("out", ["a.csv", "./sub/../a.csv", "soft.csv", "hard.csv", "."])
def test_an_input_is_never_overwritten(run, toy, tmp_path, out):
    write(tmp_path, {"a.csv": "text\ngood\n", "sub/x": ""})
    os.symlink("a.csv", "soft.csv")
    os.link("a.csv", "hard.csv")
    before = read(tmp_path)
    assert "would overwrite the input" in run(toy, "a.csv", "--out", out, status=1).err
    assert read(tmp_path) == before


def test_bad_items_are_found_within_their_blocks(run, lists, tmp_path):
    texts = ["a", "refused", "ccc", "dddd", "crash", "ff"]
    write(tmp_path, {"a.txt": "\n".join(texts)})
    outcome = run(lists, "a.txt", "--format", "csv", "-p", "scale=2", status=3)
    assert [row["length"] for row in outcome.rows] == ["2.0", "", "6.0", "8.0", "", "4.0"]
    assert outcome.rows[4]["error"] == "ArithmeticError: overflow"
    assert "a.txt, line 2: That text is refused" in outcome.err
    assert "2 of 6 rows failed" in outcome.err
    assert "row/s" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "sclae=2"], "Unknown parameters: 'sclae'"),
        (["-p", "scale=99"], "scale must be a number between 0 and 10"),
        (["-p", "scale"], "NAME=VALUE"),
        (["--format", "srt"], "--format must be one of csv"),
        (["--format", "tsv"], "but --out ends in .csv"),
        (["--weights", "./no/such/weights"], "no/such/weights"),
        (["--references", "a.csv"], "is for speech"),
        (["--each", "segment"], "is for speech"),
        (["--pair-column", "id"], "needs a model that takes pairs"),
        (["--truth", "id"], "--truth needs labels"),
        (["--truth", "answer"], "no column 'answer' for --truth. Its columns are 'id', 'text'"),
        (["--decimal-comma"], "needs --excel"),
        (["--url", "127.0.0.1"], "starts with https://"),
        (["missing.csv"], "There is no file missing.csv"),
    ],
)
def test_a_mistake_stops_the_run_and_leaves_nothing(run, lists, tmp_path, arguments, message):
    numbered(tmp_path / "a.csv", 50)
    err = run(lists, "a.csv", "--out", "b.csv", *arguments, status=1).err
    assert message in err
    assert err.count("Error") == 1
    assert not list(tmp_path.glob("*b.csv*"))


def test_standard_output_holds_only_results_in_any_locale(lists, tmp_path):
    write(tmp_path, {"a.csv": "text\n日本語\n"})
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    line = [COMMAND, "run", lists, tmp_path / "a.csv"]
    done = subprocess.run(line, capture_output=True, check=True, env=plain, cwd=tmp_path)
    assert [(row["text"], row["length"]) for row in rows_of(done.stdout.decode())] == [
        ("日本語", "3")
    ]
    assert b"chatter" in done.stderr


@pytest.mark.parametrize(
    ("reply", "columns"),
    [
        (
            [{"label": "no", "score": 0.25}, {"label": "yes", "score": 0.75}],
            {"label": "yes", "score": 0.75, "score_no": 0.25, "score_yes": 0.75},
        ),
        ([{"generated_text": "a"}], {"generated_text": "a"}),
        ([{"t": "a"}, {"t": "b"}], {"t_1": "a", "t_2": "b"}),
        ([{"text": "a", "scores": []}], {"sentences": [{"text": "a", "scores": []}]}),
        ([0.5, 1.5], {"result": [0.5, 1.5]}),
    ],
)
def test_a_replys_shape_decides_its_columns(reply, columns):
    assert to_columns(reply) == columns


def test_a_parameter_is_json_or_else_text():
    pairs = ["a=1", "b=true", 'c=["\\n"]', "d=x=y", "e=NaN"]
    assert parse_parameters(pairs) == {"a": 1, "b": True, "c": ["\n"], "d": "x=y", "e": "NaN"}


def test_a_list_is_json_or_repeated(capsys):
    pairs = ["a[]=2024", "a[]=x, y", 'b=["c"]', "b[]=d", "e=1", "e=2"]
    assert parse_parameters(pairs) == {"a": ["2024", "x, y"], "b": ["c", "d"], "e": 2}
    assert "Only the last -p e counts" in capsys.readouterr().err


ENDINGS = ("", ".wav", ".WAV", ".mp3", ".txt")
NAMES = list(map("".join, itertools.product("aA", ("", "-2"), ENDINGS, ENDINGS)))


@given(st.lists(st.sampled_from(NAMES)))
def test_no_two_inputs_share_an_output(names):
    outputs = output_names(names, ["txt"] * len(names))
    assert len({name.lower() for name in outputs}) == len(names)


@given(st.lists(st.integers(0, 2 * BLOCK_SIZE)), st.integers(1, 5))
def test_blocks_keep_every_item_within_their_bounds(sizes, most):
    items = [InputItem("", number, "", size) for number, size in enumerate(sizes)]
    blocks = list(in_blocks(items, most))
    assert [item for block in blocks for item in block] == items
    for block in blocks:
        assert 1 <= len(block) <= most
        assert len(block) == 1 or sum(item.size for item in block) <= BLOCK_SIZE


@given(st.lists(st.text('a,\t"\r\n\0 é')), st.sampled_from([("csv", ","), ("tsv", "\t")]))
def test_any_text_stays_in_its_cell(tmp_path_factory, texts, layout):
    file = tmp_path_factory.getbasetemp() / "cells"
    rows = [{"a": text, "b": text} for text in texts]
    write_table(file, layout[0], ["a", "b"], rows)
    assert rows_of(file.read_bytes().decode(), layout[1]) == rows

"""Columns, formats, failed items, and where results go."""

import json
import os
import subprocess

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers.bulk.blocks import BLOCK_SIZE, Item, in_blocks
from endpoint_handlers.bulk.columns import to_columns
from endpoint_handlers.bulk.options import parse_parameters
from endpoint_handlers.bulk.places import output_names
from endpoint_handlers.bulk.writers import write_table
from support.bulk import COMMAND, numbered, rows_of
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


def test_a_cell_too_long_for_excel_loses_no_work(run, lists, tmp_path):
    write(tmp_path, {"a.txt": "x" * 200_000})
    assert "Excel holds 32,767" in run(lists, "a.txt", "--out", "b.xlsx", status=1).err
    assert not list(tmp_path.glob("*b.xlsx")) + list(tmp_path.glob("*.partial"))
    os.rename("b.xlsx.resume", "b.jsonl.resume")
    assert "Loading" not in run(lists, "a.txt", "--out", "b.jsonl").err
    assert json.loads((tmp_path / "b.jsonl").read_text())["length"] == 200_000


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


@given(st.lists(st.from_regex(r"[aA](-2)?(\.wav|\.WAV|\.mp3|\.txt){0,2}", fullmatch=True)))
def test_no_two_inputs_share_an_output(names):
    outputs = output_names(names, ["txt"] * len(names))
    assert len({name.lower() for name in outputs}) == len(names)


@given(st.lists(st.integers(0, 2 * BLOCK_SIZE)), st.integers(1, 5))
def test_blocks_keep_every_item_within_their_bounds(sizes, most):
    items = [Item("", number, "", size) for number, size in enumerate(sizes)]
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

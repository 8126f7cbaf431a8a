"""Files as people save them give the clean file's result, or a message that names the cause."""

import csv
import io
import json
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers.console import Failure
from endpoint_handlers.tables.formats import read_table
from endpoint_handlers.tables.table import Reading
from support.bulk import Container, handler_of, lists_folder, workbook
from support.toy import write

HEADER = ["id", "text", "city"]
ROWS = [
    ["1", "It works, and it is fast; really.", "Paris"],
    ["2", "Très slow café\nand “bad” – for 5 €", "Orléans"],
    ["3", 'A "good" one', "Köln"],
]
SCORES = ["0.952574", "0.047426", "0.880797"]
LINES = ["It works, and it is fast; really.", "Très slow café, “bad”", '"Good" one']


def table(rows=ROWS, header=HEADER, separator=",", **settings):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator="\n", **settings).writerows(
        [header, *rows]
    )
    return stream.getvalue()


SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-16, no byte-order mark": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n\n{text}  \n\n".encode(),
}
LAID_OUT = {
    "a title": lambda s: f"Adverts, 2026; all\n\n{table(separator=s)}",
    "a title that is the column's name": lambda s: f"Text\n{table(separator=s)}",
    "a title with a stray quote": lambda s: f'"Adverts\n{table(separator=s)}',
    "export details": lambda s: f"By{s}Ann{s}\nRows{s}3{s}\n{s}{s}\n{table(separator=s)}",
    "group names": lambda s: f"Advert{s}{s}Place\n{table(separator=s)}",
    "Excel's sep line": lambda s: f"sep={s}\n{table(separator=s)}",
    "empty rows": lambda s: table([ROWS[0], [], ["", "", ""], *ROWS[1:], [""] * 9], separator=s),
    "all in quotes": lambda s: table(separator=s, quoting=csv.QUOTE_ALL),
    "an empty column": lambda s: table([[*row, ""] for row in ROWS], [*HEADER, ""], s),
    "padded names": lambda s: table(header=[f" {name} " for name in HEADER], separator=s),
}


def clean_result():
    labels = ["positive", "negative", "positive"]
    rows = [[*row, *new, ""] for row, *new in zip(ROWS, labels, SCORES, strict=True)]
    return table(rows, [*HEADER, "label", "score", "error"])


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "separator"), [("a.CSV", ";"), ("a.tsv", "\t"), ("a.txt", "\t")])
def test_a_table_however_saved(run, toy, tmp_path, saved, name, separator):
    write(tmp_path, {name: SAVED[saved](table(separator=separator))})
    assert run(toy, name, "--format", "csv").out == clean_result()


@pytest.mark.parametrize("layout", LAID_OUT)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_however_laid_out(run, toy, tmp_path, layout, separator):
    write(tmp_path, {"a.csv": LAID_OUT[layout](separator)})
    assert run(toy, "a.csv").out == clean_result()


@pytest.mark.parametrize("saved", SAVED)
def test_lines_however_saved(run, toy, tmp_path, saved):
    records = (json.dumps({"Text": line}, ensure_ascii=False) for line in LINES)
    for name, lines in {"a.txt": LINES, "a.jsonl": records}.items():
        write(tmp_path, {name: SAVED[saved]("\n".join(lines) + "\n")})
        rows = run(toy, name, "--format", "csv").rows
        assert [next(iter(row.values())) for row in rows] == LINES
        assert [row["score"] for row in rows] == SCORES


def test_a_column_is_found_in_any_case_and_accent_form(run, toy, tmp_path):
    write(tmp_path, {"a.csv": table(header=["id", unicodedata.normalize("NFD", "ÉNONCÉ"), "x"])})
    assert [row["score"] for row in run(toy, "a.csv", "--column", "énoncé").rows] == SCORES


def test_texts_that_look_alike_reach_the_model_alike(run, lists, tmp_path):
    write(tmp_path, {"a.csv": 'text\nun café\n" un\xa0cafe\u0301 "\n'})
    assert [row["length"] for row in run(lists, "a.csv").rows] == ["7", "7"]


def test_a_lone_column_keeps_its_commas_and_a_plain_tsv_its_quotes(run, toy, tmp_path):
    files = {"a.csv": "text\n", "a.tsv": "text\tid\n"}
    for name, header in files.items():
        write(tmp_path, {name: header + "\n".join(LINES)})
        assert [row["text"] for row in run(toy, name, "--format", "csv").rows] == LINES


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
def test_one_windows_byte_in_utf_8_is_refused_with_its_line(run, toy, tmp_path, name):
    write(tmp_path, {name: '"text"\n"café"\n"déjà l'.encode() + b'\x92an"\n'})
    outcome = run(toy, name, status=1)
    assert f"{name}, line 3: the byte 0x92, after '\"déjà l', cannot be read" in outcome.err
    assert not outcome.out


@given(st.integers(0, 3000), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_a_stray_byte_is_found_on_any_line(tmp_path_factory, before, end, mark):
    file = tmp_path_factory.getbasetemp() / "stray.txt"
    file.write_bytes(f"{mark}{f'un café{end}' * before}".encode() + b"caf\xe9" + b"\nmore" * 9)
    with pytest.raises(Failure, match=f", line {before + 1}: the byte 0xE9"):
        read_table(file, Reading())


@pytest.mark.parametrize("text", ["\x95Project management ñ", "\x1b[31mcafé\0", "é"])
def test_a_short_or_odd_text_is_not_taken_for_another_encoding(tmp_path, text):
    write(tmp_path, {"a.txt": text.encode()})
    assert [row[2] for row in read_table(tmp_path / "a.txt", Reading())] == [text]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет", "cp1251"), ("Praca w Łodzi", "cp1250"), ("Café", "mac-roman"), ("5 €", "cp1252")],
)
def test_a_code_page_is_never_guessed(run, toy, tmp_path, text, encoding):
    write(tmp_path, {"a.csv": f"id;text\r\n1;{text}\r\n".encode(encoding)})
    assert re.search("line 2: .* --encoding cp1252", run(toy, "a.csv", status=1).err)
    assert "unknown encoding" in run(toy, "a.csv", "--encoding", "elvish", status=1).err
    assert run(toy, "a.csv", "--encoding", encoding).rows[0]["text"] == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "id,text\n", "has no rows"),
        ("a.csv", "id,text\n1,\n", "has no text in its column 'text'"),
        ("a.csv", "Title\nid;body\n1;good\n2;bad\n", "seem to be 'id', 'body'"),
        ("a.csv", "kind,body\ntext,good\n", "seem to be 'kind', 'body'"),
        ("a.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("a.csv", 'T\nid,text\n1,ok\n2,"never closed\n3,ok\n', "line 4: a quote does not enclose"),
        ("a.jsonl", '[{"text": "a"}]', "holds a JSON array"),
        ("a.jsonl", '[\n{"text": "a"},\n]', "holds a JSON array"),
        ("a.jsonl", '{\n"text": "a"\n}', "line 1: It is not JSON"),
        ("a.jsonl", '{"body": "a"}', "seem to be 'body'"),
        ("a.xlsx", "id,text\n", "it is another kind of file"),
        ("a.xlsx", "", "a.xlsx is empty"),
        ("a.xlsx", b"PK\x03\x04", "it is cut off"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0", "it has a password, or the old .xls format"),
        ("a.xls", "", "ends in one of"),
    ],
)
def test_doubt_stops_the_run_before_the_model_loads(run, toy, tmp_path, name, content, message):
    write(tmp_path, {name: content})
    outcome = run(toy, name, status=1)
    assert message in outcome.err
    assert "Loading" not in outcome.err


def test_a_malformed_row_is_kept_and_reported(run, toy, tmp_path):
    write(tmp_path, {"a.csv": "id,text\n1,slow, but good\n2,\n3,good\n"})
    outcome = run(toy, "a.csv", status=3)
    assert "a.csv, line 2: It has 3 cells and the header has 2" in outcome.err
    seen = [(row["column_3"], row["label"], bool(row["error"])) for row in outcome.rows]
    assert seen == [("but good", "", True), ("", "", False), ("", "positive", False)]

    write(tmp_path, {"a.jsonl": '{"text": "good", "n": [1]}\n{oops\n"bad \\ud800"\n'})
    first, second, third = map(json.loads, run(toy, "a.jsonl", status=3).out.splitlines())
    assert (first["n"], first["label"], third["text"]) == ([1], "positive", "bad \ud800")
    assert (second["line"], second["label"]) == ("{oops", None)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize(
    ("lines", "options", "texts"),
    [
        (
            "name,comment/ann,first/cat,comment,extra/dan,last",
            "--column comment",
            "first comment last",
        ),
        ("name,comment,/ann,first,x/cat,comment,extra", "--column comment", "first comment"),
        ("text,2023,2024/good,1,2", "", "good"),
        ("Sales/text,2023,2024/good,1,2", "", "good"),
        (",text/0,good/1,text", "", "good text"),
        ("Text,,/By,Ann,/id,text,city/1,good,Rome", "", "good"),
        ("Column,text/id,text,city/1,good,Rome", "", "good"),
        ("By,Ann//id,text/1,good", "", "good"),
        ("kind,body,sender/image,,ann/text,hello,bob", "--column body", "None hello"),
        ("a,text/id,text/1,good", "--header 2", "good"),
        ("x/" * 120 + "id,text/1,good", "--header 121", "good"),
    ],
)
def test_which_row_is_the_header(tmp_path, name, lines, options, texts):
    option, _, value = options.partition(" ")
    header = int(value) if option == "--header" else None
    file = save(tmp_path / name, lines)
    read = read_table(file, Reading(column=value if option == "--column" else None, header=header))
    assert [text or "None" for _, _, text, _ in read] == texts.split()


def save(file, lines):
    if file.suffix == ".xlsx":
        workbook(file, S=[line.split(",") for line in lines.split("/")])
    else:
        file.write_text(lines.replace("/", "\n"))
    return file


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("more", ["", "/text,bye,cy", "/image,,di"])
def test_a_value_is_not_taken_for_the_header(run, toy, tmp_path, name, more):
    save(tmp_path / name, f"kind,body,sender/image,,ann/text,hello there,bob{more}")
    message = "seem to be 'kind', 'body', 'sender'. Name one with --column"
    assert message in run(toy, name, status=1).err
    assert "seem to be 'image', 'ann'" in run(toy, name, "--header", 2, status=1).err
    assert "Row 9 of" in run(toy, name, "--header", 9, status=1).err


def test_rows_above_the_header_are_not_left_out_silently(run, toy, tmp_path):
    assert "the header is row 2" in run(toy, save(tmp_path / "a.csv", "Title/id,text/1,a")).err


@pytest.mark.parametrize(
    "rows",
    [
        [["1", '"Big screen', "a"], ["2", "plain", "b"], ["3", 'a monitor of 27"', "c"]],
        [["1", '"Big screen', "a"], ["2", "plain", '27"']],
        [["1", '"Big screen', '27"'], ["2", "plain", "b"]],
        [["1", '"Big screen'], ["2", 'a monitor of 27"']],
    ],
)
def test_a_quote_and_an_inch_mark_join_no_rows_of_a_tsv(run, toy, tmp_path, rows):
    write(tmp_path, {"a.tsv": "\n".join(map("\t".join, [HEADER, *rows]))})
    outcome = run(toy, "a.tsv", "--format", "csv")
    assert [row["text"] for row in outcome.rows] == [row[1] for row in rows]
    assert "line 2: a quote joins" in outcome.err
    assert "\t" in run(toy, "a.tsv", "--format", "csv", "--quotes").rows[0]["text"]


@pytest.mark.parametrize("content", ['id,text\n1,"Big\n2,of 27"\n', 'text\n"Big\nof 27"\n'])
def test_elsewhere_the_line_is_named(run, toy, tmp_path, content):
    write(tmp_path, {"a.csv": content})
    assert "line 2: a quote joins the lines up to 3" in run(toy, "a.csv").err
    assert [row["text"] for row in run(toy, "a.csv", "--no-quotes").rows] == ['"Big', 'of 27"']


def test_a_tsv_that_needs_its_quotes_keeps_them(run, toy, tmp_path):
    rows = [["1", "Skills\n•\tSQL"], ["2", "Two\nlines"]]
    write(tmp_path, {"a.tsv": table(rows, ["id", "text"], "\t")})
    assert [row["text"] for row in run(toy, "a.tsv", "--format", "csv").rows] == [
        r[1] for r in rows
    ]


@pytest.mark.parametrize("depth", [101, 600, 100_000])
@pytest.mark.parametrize("frame", ["{}", '{{"text": "a", "more": {}}}'])
def test_missing_values_and_deep_lines_in_json(run, toy, tmp_path, depth, frame):
    lines = [frame.format("[" * depth + "]" * depth), '{"text": NaN}', '{"text": "good", "n": NaN}']
    write(tmp_path, {"a.jsonl": "\n".join(lines)})
    outcome = run(toy, "a.jsonl", status=3)
    deep, missing, good = map(json.loads, outcome.out.splitlines())
    assert deep["error"] and "1 of 3 rows failed" in outcome.err
    assert (missing["text"], missing["label"], missing["error"]) == (None, None, None)
    assert (good["label"], good["n"]) == ("positive", None)


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.jsonl", "a.xlsx"])
def test_a_prompt_is_sent_as_it_is(run, tmp_path, name):
    prompts = ["a ", " b", " ", "c\xa0e\u0301", *([] if name == "a.txt" else ["d\n", "\n"])]
    rows = [[None, prompt] for prompt in prompts]
    files = {
        "a.txt": "\n\n".join(prompts) + "\n",
        "a.csv": table(rows, ["id", "text"]),
        "a.tsv": table(rows, ["id", "text"], "\t"),
        "a.jsonl": "\n".join(map(json.dumps, prompts)),
    }
    write(tmp_path, files)
    workbook("a.xlsx", S=[["id", "text"], *rows])
    folder = lists_folder(tmp_path, batch=9, run="verbatim = true")
    with Container(handler_of(folder)).serving() as stand_in:
        run(folder, name, "--url", stand_in.url)
    assert stand_in.requests[-1]["inputs"] == prompts


def test_a_workbook_with_notes_and_a_title(run, toy):
    workbook("a.xlsx", Notes=[["Read me"]], Data=[["Adverts"], [], HEADER, ROWS[0], [], *ROWS[1:]])
    assert run(toy, "a.xlsx").out == clean_result()
    workbook("b.xlsx", May=[["text"], ["bad"]], June=[HEADER, *ROWS])
    assert "'May', 'June'. Name one with --sheet" in run(toy, "b.xlsx", status=1).err
    assert run(toy, "b.xlsx", "--sheet", "june").out == clean_result()


cells = st.text('ab é,;\t|"\n=', max_size=8).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_csv_writes_is_read_back(tmp_path_factory, rows, separator):
    file = tmp_path_factory.getbasetemp() / "written.csv"
    file.write_text(table(rows, separator=separator), encoding="utf-8")
    read = read_table(file, Reading(encoding="utf-8", quotes=True))
    assert [tuple(values.values()) for _, values, _, _ in read] == rows

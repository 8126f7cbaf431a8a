"""Parquet in and out, and folders of shards."""

import datetime
import json
import os
import uuid
from decimal import Decimal
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers.tables.formats import write_table
from endpoint_handlers.tables.parquet import reader, writer
from support import classifier
from support.bulk import COMMAND, lists_folder, parquet, peak_megabytes, sheet_rows
from support.toy import read, write

MOMENT = datetime.datetime(2026, 3, 29, 1, 30, tzinfo=datetime.UTC)
TYPED = {
    "id": pa.array([2**63 + 1, None, 0], pa.uint64()),
    "text": pa.array(["One. Two.", None, "Three"]).dictionary_encode(),
    "pay": pa.array([Decimal("-1.50"), None, Decimal("12345678901234567.89")]),
    "at": pa.array([MOMENT, None, MOMENT], pa.timestamp("ns", "Europe/Paris")),
    "tags": pa.array([[{"k": "a", "v": [1.5, None]}], None, []]),
    "extra": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int8())),
    "view": pa.array(["=x", None, ""], pa.string_view()),
    "key": pa.array([uuid.UUID(int=1).bytes, None, bytes(16)], pa.uuid()),
    "a.b": pa.array([float("inf"), None, 0.5], pa.float32()),
    "raw": pa.array([b"\xff", None, b""]),
    "nothing": pa.nulls(3),
}


def column(file, name):
    return pq.read_table(file)[name].to_pylist()


@pytest.mark.parametrize("group", [None, 1])
def test_every_source_column_is_unchanged(run, lists, group):
    run(lists, parquet("a.parquet", group, **TYPED), "--out", "b.parquet")
    source, out = pq.read_table("a.parquet"), pq.read_table("b.parquet")
    assert out.select(source.column_names).schema == source.schema
    assert out.select(source.column_names).to_pylist() == source.to_pylist()
    assert out.schema.types[-3:] == [pa.int64(), pa.int64(), pa.string()]
    assert out["length"].to_pylist() == [9, None, 5]


def test_sentences_repeat_the_columns_that_are_kept(run, monkeypatch):
    monkeypatch.setattr(writer, "_ROWS_AT_ONCE", 2)
    source = parquet("a.parquet", **TYPED)
    arguments = ("bert_oja_skillless", source, "--weights", classifier.tiny(), "--each", "sentence")
    arguments += ("-p", "html=true", "--out", "b.parquet")
    assert "--keep chooses" in run(*arguments, BACKEND="torch").err
    first, *others = pq.read_table(source).to_pylist()
    assert pq.read_table("b.parquet").select(list(TYPED)).to_pylist() == [first, first, *others]
    run(*arguments, "--keep", "PAY", "--keep", "id", BACKEND="torch")
    out = pq.read_table("b.parquet")
    assert out.column_names[:4] == ["pay", "id", "sentence_number", "sentence"]
    assert out["sentence"].to_pylist() == ["One.", "Two.", None, "Three"]
    assert "plain_text" not in out.column_names
    run(*arguments, "--keep", "plain_text", BACKEND="torch")
    assert column("b.parquet", "plain_text") == ["One. Two.", "One. Two.", None, "Three"]


def test_keep_in_a_text_format(run, lists, tmp_path):
    write(tmp_path, {"a.jsonl": '{"id": 1, "length": 2, "text": "abc"}\n'})
    row = json.loads(run(lists, "a.jsonl", "--keep", "id").out)
    assert (list(row), row["length"]) == (["id", "length", "mates", "error"], 3)
    assert "no column 'di' for --keep" in run(lists, "a.jsonl", "--keep", "di", status=1).err


def test_a_frame_from_pandas_comes_back_as_it_was(run, lists):
    frame = pd.DataFrame(
        {
            "text": pd.Categorical(["a", None, "bb"], ["bb", "a", "unused"], ordered=True),
            "count": pd.array([1, None, 3], "Int8"),
            "pay": [Decimal("1.10"), None, Decimal("2.25")],
            "at": pd.date_range("2026-03-29", periods=3, tz="Europe/Paris", unit="ns"),
            "nested": [{"a": 1}, None, {"a": 2}],
        },
        index=pd.Index(["x", "y", "x"], name="key"),
    )
    frame.to_parquet("a.parquet")
    run(lists, "a.parquet", "--out", "b.parquet")
    out = pd.read_parquet("b.parquet")
    pd.testing.assert_frame_equal(out[frame.columns], pd.read_parquet("a.parquet"))
    run(lists, "a.parquet", "--out", "c.parquet", "--keep", "count")
    assert list(pd.read_parquet("c.parquet")) == ["count", "length", "mates", "error"]


def test_a_dataset_keeps_its_features(run, lists, tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"),
        label=datasets.ClassLabel(names=["no", "yes"]),
        spans=datasets.List({"start": datasets.Value("int32")}),
        pay=datasets.Value("decimal128(5, 2)"),
        at=datasets.Value("timestamp[us, tz=Europe/Paris]"),
    )
    row = {"text": "a", "label": 1, "spans": [{"start": 1}], "pay": Decimal("1.10"), "at": MOMENT}
    datasets.Dataset.from_list([row], features).to_parquet("a.parquet")
    run(lists, "a.parquet", "--out", "b.parquet")
    out = datasets.Dataset.from_parquet("b.parquet", cache_dir=tmp_path / "cache")
    assert {name: out.features[name] for name in features} == features
    assert out[0].items() >= (row | {"length": 1}).items()


def test_typed_values_in_other_formats(run, lists):
    source = parquet("a.parquet", **TYPED, odd=[float("nan"), 1.0, 2.0])
    first, second, _ = map(json.loads, run(lists, source, "--format", "jsonl").out.splitlines())
    assert (first["id"], first["pay"], first["raw"]) == (2**63 + 1, "-1.50", "/w==")
    assert (first["at"], first["odd"], second["tags"]) == ("2026-03-29 03:30:00+02:00", None, None)
    assert run(lists, source).rows[0]["view"] == "'=x"
    run(lists, source, "--out", "b.xlsx")
    assert sheet_rows("b.xlsx")[2]["pay"] == "12345678901234567.89"


def test_text_formats_become_typed_parquet(run, lists, tmp_path):
    rows = [{"text": "a\ud800", "n": 1, "mixed": 1, "empty": {}}, {"text": "b", "mixed": [2]}]
    write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, rows))})
    run(lists, "a.jsonl", "--out", "b.parquet")
    assert pq.read_table("b.parquet").drop_columns("mates").to_pydict() == {
        "text": ["a\\ud800", "b"],
        "n": [1, None],
        "mixed": ["1", "[2]"],
        "empty": ["{}", None],
        "length": [2, 1],
        "error": [None, None],
    }


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text("aé", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(JSON, min_size=1, max_size=4))
def test_any_json_column_can_be_written(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "any.parquet"
    write_table(file, "parquet", ["a"], [{"a": value} for value in values])
    assert [one is None for one in column(file, "a")] == [one is None for one in values]


def test_a_folder_of_shards_gives_a_folder_with_one_schema(run, lists, tmp_path):
    parquet("in/day=1/a.parquet", id=[1, 2], text=["a", "bb"])
    parquet("in/day=1/b.parquet", id=pa.array([], pa.int64()), text=pa.array([], pa.string()))
    parquet("in/day=2/a.parquet", id=[3], text=["refused"])
    litter = ["_SUCCESS", "_temporary/c.parquet", ".a.parquet.crc", "README.txt"]
    write(tmp_path / "in", dict.fromkeys(litter, "x"))
    err = run(lists, "in", "--out", "out", status=3).err
    assert "day=2/a.parquet, row 1: That text is refused" in err and "txt (1)" in err
    names = sorted(read(tmp_path / "out"))
    assert names == ["day=1/a.parquet", "day=1/b.parquet", "day=2/a.parquet"]
    assert len({pq.read_schema(f"out/{name}") for name in names}) == 1
    run(lists, "in", "--out", "out", "-p", "scale=2", status=3)  # the backups are no shards
    assert (column("out", "length"), column("out", "day")) == ([2, 4, None], [1, 1, 2])
    run(lists, "in/*/a.parquet", "--out", "all.parquet", status=3)
    assert column("all.parquet", "file") == ["day=1/a.parquet"] * 2 + ["day=2/a.parquet"]
    assert "would take it for input" in run(lists, "in", "--out", "in/out/", status=1).err


def damage(file, name):
    """Spoil one column's first page, and leave the footer whole."""
    footer = pq.read_metadata(file)
    chunk = footer.row_group(0).column(footer.schema.names.index(name))
    with open(file, "r+b") as stream:
        stream.seek(chunk.data_page_offset)
        stream.write(b"\xff" * 16)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: os.truncate(file, 100), "in/b.parquet cannot be read"),
        (lambda file: os.truncate(file, 0), "in/b.parquet is empty"),
        (lambda file: damage(file, "id"), "in/b.parquet cannot be read"),
        (lambda file: parquet(file, id=[1], text=[1]), "of in/b.parquet holds int64, and not text"),
        (lambda file: parquet(file, id=[1], body=["a"]), "in/b.parquet has no column 'text'"),
        (lambda file: parquet(file, id=["1"], text=["a"]), "in/b.parquet: 'id' is string, and in"),
        (lambda file: parquet(file, text=["a"]), "in/b.parquet: 'id' is missing"),
        (lambda file: Path("in/c.csv").write_text("text\na"), "cannot share one Parquet file"),
    ],
)
def test_a_bad_shard_is_named_before_the_model_loads(run, lists, spoil, message):
    for name in "ab":
        parquet(f"in/{name}.parquet", id=[1], text=["a"])
    spoil("in/b.parquet")
    err = run(lists, "in", "--out", "all.parquet", status=1).err
    assert message in err and "Loading" not in err


def test_shards_that_differ_may_go_to_a_folder_or_keep_what_they_share(run, lists):
    parquet("in/a.parquet", id=[1], text=["a"])
    parquet("in/b.parquet", id=["2"], text=["b"])
    assert "Warning: Shards whose schemas differ" in run(lists, "in", "--out", "out").err
    assert column("out/b.parquet", "id") == ["2"]
    run(lists, "in", "--out", "all.parquet", "--keep", "text")
    assert column("all.parquet", "text") == ["a", "b"]


def test_a_text_that_is_not_utf_8_fails_alone(run, lists):
    parquet("a.parquet", text=pa.array([b"one", b"caf\xe9", b"two"]).view(pa.string()))
    assert "row 2: It is not UTF-8" in run(lists, "a.parquet", "--out", "b.parquet", status=3).err
    assert column("b.parquet", "length") == [3, None, 3]


def test_it_resumes_to_the_same_bytes_unless_a_text_changed(run, lists, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BATCH_ROWS", 3)
    texts = [f"row {n}" for n in range(20)]
    run(lists, parquet("a.parquet", 7, text=texts), "--out", "whole.parquet")
    arguments = (lists, "a.parquet", "--out", "b.parquet")
    run(*arguments, status=130, STOP_AT="row 9")
    parquet("a.parquet", 7, text=texts[::-1])
    assert "the input changed" in run(*arguments, status=1).err
    parquet("a.parquet", 7, text=texts)
    assert "Resuming after 8 of 20" in run(*arguments, STOP_AT="row 1").err
    assert (tmp_path / "b.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()


def test_results_are_announced_only_if_there_are_some(run, lists, ears, tmp_path):
    write(tmp_path, {"a.txt": "refused", "a.wav": "noise"})
    assert "results are in" not in run(lists, "a.txt", "--out", "b.csv", status=3).err
    assert "results are in" not in run(ears, "a.wav", "--out", "b.txt", status=3).err


def test_a_speech_model_takes_a_table_of_paths_or_of_audio(run, ears, tmp_path):
    write(tmp_path, {"in/clips/a.wav": "one TWO", "list.csv": "path\nin/clips/a.wav\nno.wav\n"})
    rows = run(ears, "list.csv", status=3).rows
    assert [row["text"] for row in rows] == ["one TWO", ""] and "no.wav" in rows[1]["error"]
    audio = [{"bytes": b"three", "path": "x.wav"}, {"bytes": None, "path": "clips/a.wav"}, None]
    parquet("in/a.parquet", audio=audio, text=["3", "1 2", None])
    run(ears, "in/a.parquet", "--out", "out/")
    assert column("out", "result_text") == ["three", "one TWO", None]
    assert column("out", "audio") == audio
    arguments = (ears, "in/a.parquet", "--each", "segment", "--out", "b.parquet")
    assert "would repeat its whole recording" in run(*arguments, status=1).err
    run(*arguments, "--keep", "text")
    assert column("b.parquet", "end") == [1, 1, 2, None]
    parquet("shards/a.parquet", audio=[1])
    assert "holds int64, and not recordings" in run(ears, "shards", status=1).err


@pytest.mark.long
def test_two_million_rows_in_one_row_group_run_in_flat_memory(tmp_path):
    folder = lists_folder(tmp_path, batch=4096)

    def peak(count):
        texts = [f"row {n} of a large shard" for n in range(count)]
        source = parquet(tmp_path / "a.parquet", count, id=range(count), text=texts)
        return peak_megabytes(COMMAND, "run", folder, source, "--out", "b.parquet", cwd=tmp_path)

    small = peak(200_000)
    assert peak(2_000_000) < 1.1 * small
    assert column(tmp_path / "b.parquet", "id") == list(range(2_000_000))

"""Recordings in, and transcripts, subtitles and the word error rate out."""

import base64
import json
import os

import pysubs2
import pytest

from support.bulk import Container, handler_of, rows_of, sheet_rows
from support.toy import read, write


def test_a_folder_is_mirrored_and_no_output_is_shared(run, ears, tmp_path):
    names = ["a.wav", "a.MP3", "b.flac", "day 2/a.wav", "._a.wav", "cover.jpg"]
    write(tmp_path / "in", {name: f"in {name}" for name in names} | {"c.wav": "noise"})
    err = run(ears, "in", "in/b.flac", "--out", "out", status=3).err
    assert read(tmp_path / "out") == {
        "a.MP3.txt": b"in a.MP3\n",
        "a.wav.txt": b"in a.wav\n",
        "b.txt": b"in b.flac\n",
        "day 2/a.txt": b"in day 2/a.wav\n",
    }
    assert "c.wav: Invalid or empty audio file" in err
    assert ".jpg (1)" in err


def test_one_recording_in_each_format(run, ears, tmp_path):
    write(tmp_path, {"a.wav": "one <two>"})
    assert run(ears, "a.wav").out == "one <two>\n"
    assert json.loads(run(ears, "a.wav", "--format", "json").out)["chunks"][1] == {
        "text": " <two>",
        "timestamp": [1, 2],
    }
    run(ears, "a.wav", "--out", "a.srt")
    cues = [(cue.start, cue.end, cue.text) for cue in pysubs2.load("a.srt")]
    assert cues == [(0, 1000, "one"), (1000, 2000, "‹two›")]
    by_word = run(ears, "a.wav", "--format", "vtt", "-p", "return_timestamps=word").out
    assert by_word == "WEBVTT\n\n00:00:00.000 --> 00:00:02.000\none &lt;two&gt;\n\n"


def test_speakers_are_in_every_output(run, ears, tmp_path):
    write(tmp_path, {"a.wav": "hello there. GOOD DAY. bye."})

    def output(kind, *options):
        return run(ears, "a.wav", "-p", "speakers=true", "--format", kind, *options).out

    turns = "A: hello there.\nB: GOOD DAY.\nA: bye."
    assert output("txt") == f"{turns}\n"
    assert rows_of(output("csv")) == [{"file": "a.wav", "text": turns, "error": ""}]
    assert [one["speaker"] for one in json.loads(output("json"))["chunks"]] == list("AABBA")
    by_word = ("-p", "return_timestamps=word")
    cues = pysubs2.SSAFile.from_string(output("srt", *by_word))
    assert [cue.text for cue in cues] == turns.split("\n")
    assert "<v B>GOOD DAY." in output("vtt", *by_word)


@pytest.mark.parametrize(
    ("layout", "cues"),
    [
        ([], [(0, 4000, "one two six ten")]),
        (["max_line_width=7"], [(0, 4000, "one two\nsix ten")]),
        (["max_line_width=7", "max_line_count=1"], [(0, 2000, "one two"), (2000, 4000, "six ten")]),
        (["max_cue_seconds=2"], [(0, 2000, "one two"), (2000, 4000, "six ten")]),
        (["min_cue_seconds=6"], [(0, 6000, "one two six ten")]),
    ],
)
def test_the_layout_of_subtitles(run, ears, tmp_path, layout, cues):
    write(tmp_path, {"a.wav": "one two six ten"})
    options = [word for one in ("return_timestamps=word", *layout) for word in ("-p", one)]
    with Container(handler_of(ears), speech=True).serving() as stand_in:
        run(ears, "a.wav", "--out", "a.srt", "--url", stand_in.url, *options)
    assert [(cue.start, cue.end, cue.plaintext) for cue in pysubs2.load("a.srt")] == cues
    assert stand_in.requests[-1]["parameters"] == {"return_timestamps": "word"}


def test_a_bad_layout_or_sample_stops_the_run_at_once(run, ears, tmp_path):
    write(tmp_path, {"a.wav": "one"})
    for parameter in ("max_line_count=0", "known_speaker_references[]=no.wav"):
        err = run(ears, "a.wav", "--format", "srt", "-p", parameter, status=1).err
        assert parameter[:14] in err and "Loading" not in err


def test_a_known_speakers_sample_may_be_a_file(run, ears, tmp_path):
    write(tmp_path, {"a.wav": "one", "ann.mp3": "I am Ann"})
    with Container(handler_of(ears), speech=True).serving() as stand_in:
        run(ears, "a.wav", "--url", stand_in.url, "-p", "known_speaker_references[]=ann.mp3")
    sample = f"data:audio/mpeg;base64,{base64.b64encode(b'I am Ann').decode()}"
    assert stand_in.requests[-1]["parameters"] == {"known_speaker_references": [sample]}


def test_a_folder_becomes_a_sheet_of_timed_lines_and_resumes(run, ears, tmp_path):
    write(tmp_path / "in", {"a.wav": "one TWO", "b.wav": "", "c.wav": "three", "d.wav": "noise"})
    arguments = (ears, "in", "--each", "segment", "-p", "speakers=true", "--out", "lines.xlsx")
    run(*arguments, status=130, STOP_AT="three")
    assert "Resuming after 2 of 4" in run(*arguments, status=3, STOP_AT="one TWO").err
    rows = sheet_rows("lines.xlsx")
    assert list(rows[0]) == ["file", "segment_number", "start", "end", "speaker", "text", "error"]
    assert [tuple(row.values()) for row in rows] == [
        ("a.wav", 1, 0, 1, "A", "one", None),
        ("a.wav", 2, 1, 2, "B", "TWO", None),
        ("b.wav", *[None] * 6),
        ("c.wav", 1, 0, 1, "A", "three", None),
        ("d.wav", *[None] * 5, "Invalid or empty audio file"),
    ]
    assert "earlier one" not in run(*arguments, status=3).err
    assert "writes one table" in run(*arguments[:-1], "out/", status=1).err


def test_a_corrected_transcript_is_kept(run, ears, tmp_path):
    folder = write(
        tmp_path / "in", {"a.wav": "won", "a.txt": "one", "b.wav": "two", "b.txt": "two\n"}
    )
    os.chmod("in/a.txt", 0o600)
    assert "The earlier one is kept as a.txt.~1~" in run(ears, "in", "--out", "in").err
    write(folder, {"a.txt": "One."})
    assert "Not taken" not in run(ears, "in/a.wav", "--out", "in/a.txt").err
    write(folder, {"a.txt": "discarded"})
    run(ears, "in", "--out", "in", "--overwrite")
    assert {name: text for name, text in read(folder).items() if ".txt" in name} == {
        "a.txt": b"won\n",
        "a.txt.~1~": b"one",
        "a.txt.~2~": b"One.",
        "b.txt": b"two\n",
    }
    assert {file.stat().st_mode & 0o777 for file in folder.glob("a.txt*")} == {0o600}


def test_a_long_name_is_written_or_fails_alone(run, ears, tmp_path):
    long, longest = "é" * 122, "x" * 251
    write(tmp_path / "in", {f"{long}.wav": "one", f"{longest}.wav": "two", "z.wav": "three"})
    write(tmp_path / "out", {f"{longest}.txt": "corrected"})
    run(ears, "in", "--out", "out")
    assert sorted(read(tmp_path / "out").values()) == [b"corrected", b"one\n", b"three\n", b"two\n"]
    assert "name is too long" in run(ears, "in", "--out", "json", "--format", "json", status=3).err
    assert set(read(tmp_path / "json")) == {f"{long}.json", "z.json"}


def test_several_recordings_need_a_table_or_a_folder(run, ears, tmp_path):
    write(tmp_path, {"x/a.wav": "one", "y/a.wav": "two"})
    assert run(ears, "x/a.wav", "y").out == "file\ttext\terror\nx/a.wav\tone\t\ny/a.wav\ttwo\t\n"
    assert "Give --out a folder" in run(ears, "x", "y", "--out", "all.srt", status=1).err
    lines = run(ears, "x", "y", "--format", "json").out.splitlines()
    assert [json.loads(line)["file"] for line in lines] == ["x/a.wav", "y/a.wav"]


def test_an_interrupted_folder_resumes_unless_a_recording_changed(run, ears, tmp_path):
    write(tmp_path / "in", {f"{n}.wav": f"clip {n}" for n in range(5)})
    arguments = (ears, "in", "--out", "in")
    run(*arguments, status=130, STOP_AT="clip 3")
    assert (tmp_path / "in/1.txt").read_text() == "clip 1\n"
    write(tmp_path / "in", {"0.wav": "clip 9"})
    assert "the input changed" in run(*arguments, status=1).err
    write(tmp_path / "in", {"0.wav": "clip 0"})
    run(*arguments, STOP_AT="clip 0")
    texts = {name: text for name, text in read(tmp_path / "in").items() if ".wav" not in name}
    assert texts == {f"{n}.txt": f"clip {n}\n".encode() for n in range(5)}


@pytest.mark.parametrize(
    "references",
    [
        {"refs/a.txt": "L'été est là\n".encode("utf-16"), "refs/sub/a.txt": "one two three four"},
        {"refs.csv": "Title\nFile;Text\nin/a;l’été est là\nsub\\A.WAV;One, two three four.\nz;z\n"},
    ],
)
def test_the_word_error_rate(run, ears, tmp_path, references):
    heard = {"a.wav": "L'ÉTÉ est là !", "sub/a.wav": "one too three", "other.wav": "no reference"}
    write(tmp_path / "in", heard)
    write(tmp_path, references)
    outcome = run(ears, "in", "--references", next(iter(references)).partition("/")[0])
    assert "25.00% (2 errors in 8 words, on 2 of 3 files)" in outcome.err
    assert [row["wer"] for row in rows_of(outcome.out, "\t")] == ["0.0", "", "0.5"]


@pytest.mark.parametrize(
    ("reference", "errors"),
    [("A: one two\nAnn Lee: three\n", 0), ("A: one two three", 0), ("Note: one two three", 1)],
)
def test_speakers_names_in_a_reference_are_not_words(run, ears, tmp_path, reference, errors):
    write(tmp_path, {"a.wav": "one two three", "r.txt": reference})
    assert (
        f"({errors} errors in {3 + errors} words" in run(ears, "a.wav", "--references", "r.txt").err
    )


def test_references_are_inputs_too_and_must_be_clear(run, ears, tmp_path):
    write(tmp_path, {"in/x/a.wav": "one", "in/y/a.wav": "two", "in/x/a.txt": "one"})
    assert "overwrite" in run(ears, "in", "--references", "in", "--out", "in", status=1).err
    for row, message in {"a.wav,one": "Give its folder", "z.wav,one": "names none"}.items():
        write(tmp_path, {"r.csv": f"file,text\n{row}\n"})
        assert message in run(ears, "in", "--references", "r.csv", status=1).err

"""Recordings in, and transcripts, subtitles and the word error rate out."""

import json

import pysubs2
import pytest

from support.bulk import rows_of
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


def test_references_are_inputs_too_and_must_be_clear(run, ears, tmp_path):
    write(tmp_path, {"in/x/a.wav": "one", "in/y/a.wav": "two", "in/x/a.txt": "one"})
    assert "overwrite" in run(ears, "in", "--references", "in", "--out", "in", status=1).err
    for row, message in {"a.wav,one": "Give its folder", "z.wav,one": "names none"}.items():
        write(tmp_path, {"r.csv": f"file,text\n{row}\n"})
        assert message in run(ears, "in", "--references", "r.csv", status=1).err

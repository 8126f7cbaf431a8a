"""Who said what, from a real server to the official client."""

import base64
import itertools
import os
import shutil
import subprocess
import sys
from unittest import mock

import openai
import psutil
import pysubs2
import pytest
from openai.types.audio import TranscriptionDiarized, TranscriptionTextSegmentEvent

from support import asr
from support.audio import ENGLISH, RATE, silence, wav, words
from support.handlers import make_handler
from support.server import serving
from support.speakers import DIALOGUE, conversation, data_url, embedding_model, reference
from support.whisper import TINY

AUDIO, SPANS = conversation()
SAID = [words(ENGLISH[clip]) for _, clip in DIALOGUE]
NAME = "<b>Bob</b> & Co --> {x}"
KNOWN = {
    "known_speaker_names": ["Eve", NAME],
    "known_speaker_references": [
        reference("eve", "fr-pbx-invalid"),
        reference("bob", "en-conf-onlyperson"),
    ],
}


def transcribe(server, audio=AUDIO, response_format="diarized_json", stream=False, **fields):
    named = {name: fields.pop(name) for name in KNOWN if name in fields}
    return server.openai().audio.transcriptions.create(
        file=("talk.wav", wav(audio)),
        model="gpt-4o-transcribe-diarize",
        language="en",
        response_format=response_format,
        extra_body=fields,
        **named | ({"stream": True} if stream else {}),
    )


def turns(labelled):
    """From pairs of a speaker and a text, each turn's speaker and words."""
    groups = itertools.groupby(labelled, lambda pair: pair[0])
    return [(name, words(" ".join(text for _, text in group))) for name, group in groups]


def dialogue(second="B"):
    return list(zip(["A", second] * 2, SAID, strict=True))


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A server whose embedding model arrives late, and what was seen of it before then."""
    folder = tmp_path_factory.mktemp("speakers")
    with serving("whisper_vllm", TINY, SPEAKER_MODEL=str(folder / "late.onnx")) as server:
        plain = transcribe(server, response_format="json")
        libraries = [one.path for one in psutil.Process(server.process.pid).memory_maps()]
        with pytest.raises(openai.BadRequestError) as refusal:
            transcribe(server)
        shutil.copy(embedding_model(folder), folder / "late.onnx")
        yield server, plain.text, libraries, refusal.value


@pytest.fixture
def server(started):
    return started[0]


def test_nothing_is_loaded_until_speakers_are_asked_for(started):
    assert not [path for path in started[2] if "kaldi" in path or "scipy/cluster" in path]


def test_a_missing_model_fails_only_its_request(started):
    assert "Set SPEAKER_MODEL" in started[3].message


@pytest.mark.parametrize(
    ("known", "second"),
    [
        pytest.param({}, "B", id="letters", marks=pytest.mark.long),
        pytest.param(KNOWN, NAME, id="known"),
    ],
)
def test_diarized_json_streamed_and_not_has_the_plain_requests_words(started, known, second):
    server, plain, *_ = started
    reply = transcribe(server, chunking_strategy="auto", **known)
    TranscriptionDiarized.model_validate(reply.to_dict())
    assert turns((one.speaker, one.text) for one in reply.segments) == dialogue(second)
    assert reply.text == "".join(one.text for one in reply.segments).strip() == plain
    for one, (start, end) in zip(reply.segments, SPANS, strict=True):
        assert (one.start, one.end) == pytest.approx((start, end), abs=0.6)

    *events, done = transcribe(server, stream=True, **known)
    segments = [event.to_dict() for event in events if event.type == "transcript.text.segment"]
    assert segments == [one.to_dict() for one in reply.segments]
    assert all(map(TranscriptionTextSegmentEvent.model_validate, segments))
    assert (done.type, done.text) == ("transcript.text.done", plain)


def test_verbose_json_labels_segments_and_words_and_a_count_invents_nobody(server):
    fields = {"num_speakers": 9, "timestamp_granularities": ["word", "segment"]}
    reply = transcribe(server, response_format="verbose_json", **fields)
    assert turns((one.speaker, one.text) for one in reply.segments) == dialogue()
    assert turns((one.speaker, one.word) for one in reply.words) == dialogue()


@pytest.mark.long
def test_a_name_stays_text_in_text_and_subtitles(server):
    audio = AUDIO[: round(SPANS[1][1] * RATE)]
    text, srt, vtt = (transcribe(server, audio, kind, **KNOWN) for kind in ("text", "srt", "vtt"))
    assert [line.split(": ")[0] for line in text.splitlines()] == ["A", NAME]
    cues = [cue.plaintext for cue in pysubs2.SSAFile.from_string(srt)]
    assert [cue.split(": ")[0] for cue in cues if ": " in cue] == ["A", "‹b›Bob‹/b› & Co --› (x)"]
    assert "\n<v A>You" in vtt and "\n<v &lt;b&gt;Bob&lt;/b&gt; &amp; Co --&gt; {x}>Please" in vtt


@pytest.mark.long
def test_the_handlers_chunks_are_labelled_for_each_clip_apart(server):
    clips = (AUDIO, silence(1), AUDIO[round(SPANS[3][0] * RATE) :])
    inputs = [base64.b64encode(wav(clip)).decode() for clip in clips]
    parameters = {"speakers": True, "language": "en"}
    replies = server.http.post("/", json={"inputs": inputs, "parameters": parameters}).json()
    found = [turns((one["speaker"], one["text"]) for one in reply["chunks"]) for reply in replies]
    assert found == [dialogue(), [], [("A", SAID[3])]]


@pytest.mark.long
def test_run_writes_the_speakers(server, tmp_path):
    (tmp_path / "talk.wav").write_bytes(wav(AUDIO))
    command = [sys.executable, "-c", "from endpoint_handlers.cli import main; main()", "run"]
    command += ["whisper_vllm", tmp_path / "talk.wav", "--url", server.url, "-p", "speakers=true"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert turns(line.split(": ") for line in lines) == dialogue()


def test_silence_and_half_a_second_get_a_reply(server):
    quiet = transcribe(server, silence(3), num_speakers=2)
    assert (quiet.text, quiet.segments, quiet.duration) == ("", [], 3)
    brief = transcribe(server, AUDIO[RATE // 2 : RATE], num_speakers=2)
    assert {one.speaker for one in brief.segments} == {"A"}


def sample(reference, name="Ann"):
    return {"known_speaker_names": [name], "known_speaker_references": [reference]}


@pytest.mark.parametrize(
    ("fields", "parameter", "said"),
    [
        ({"min_speakers": 3, "max_speakers": 2}, "min_speakers", "at most max_speakers"),
        ({"num_speakers": 3, "max_speakers": 2}, "num_speakers", "at most max_speakers"),
        ({"num_speakers": 1, "min_speakers": 2}, "num_speakers", "at least min_speakers"),
        ({"num_speakers": 0}, "num_speakers", "100"),
        ({"speakers": False}, "speakers", "diarized_json"),
        ({"known_speaker_names": ["Ann"]}, "known_speaker_references", "equally long"),
        (sample("x", "Ann\n\n2"), "known_speaker_names", "one line"),
        (sample("data:audio/wav;base64,AAAA"), "known_speaker_references", "'Ann'"),
        (sample("ann.wav"), "known_speaker_references", "'Ann'"),
        (sample(data_url(silence(3))), "known_speaker_references", "too little speech"),
        (sample(data_url(silence(121))), "known_speaker_references", "at most 120 seconds"),
    ],
)
def test_a_request_that_cannot_be_honoured_gets_a_clear_400(server, fields, parameter, said):
    with pytest.raises(openai.BadRequestError) as refusal:
        transcribe(server, silence(1), **fields)
    assert refusal.value.param == parameter and said in refusal.value.body["message"]


@pytest.mark.long
@pytest.mark.parametrize("folder", ["asr_llm", "whisper_fr"])
def test_the_other_folders_give_a_chunk_for_each_turn(tmp_path, folder):
    handler = make_handler(folder, asr.SMOKE if folder == "asr_llm" else TINY, DEVICE="cpu")
    parameters = {"speakers": True} | ({"language": "en"} if folder == "whisper_fr" else {})
    with mock.patch.dict(os.environ, SPEAKER_MODEL=embedding_model(tmp_path)):
        chunks = handler({"inputs": wav(AUDIO), "parameters": parameters})["chunks"]
    assert [chunk["speaker"] for chunk in chunks] == list("ABAB")
    for chunk, span in zip(chunks, SPANS, strict=True):
        assert chunk["timestamp"] == pytest.approx(span, abs=0.6)

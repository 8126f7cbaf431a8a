"""All that the pipeline offers, with real models behind a real server."""

import difflib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pysubs2
import pytest

from support import audio, frames, realtime, speakers
from support.audio import ENGLISH, FRENCH, joined, wav, words
from support.handlers import make_handler
from support.live import transcripts
from support.server import serving

CLIP, TEXT = "en-conf-onlyperson", ENGLISH["en-conf-onlyperson"]


@pytest.fixture(
    scope="module", params=[frames.WAV2VEC2, pytest.param(frames.PARAKEET, marks=pytest.mark.long)]
)
def server(request, tmp_path_factory):
    """A deployed whisper_vllm may have ENGINE set from the Whisper that it served before."""
    model = speakers.embedding_model(tmp_path_factory.mktemp("speakers"))
    with serving("whisper_vllm", request.param, ENGINE="vllm", SPEAKER_MODEL=model) as running:
        yield running


def transcribe(server, samples, **fields):
    return server.openai().audio.transcriptions.create(model="x", file=wav(samples), **fields)


def assert_says(text, expected):
    """wav2vec2 has no language model, and misspells a word here and there."""
    letters = ("".join(words(one)) for one in (text, expected))
    assert difflib.SequenceMatcher(None, *letters, autojunk=False).ratio() > 0.9, text


def test_a_long_recording_has_every_word_at_its_time(server):
    names = [*ENGLISH] * 3
    samples, spans = joined(names, 1)
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    reply = transcribe(server, samples, language="en", **fields)
    for name, (start, end) in zip(names, spans, strict=True):
        own = (one.word for one in reply.words if start - 0.2 <= one.start <= one.end <= end + 0.4)
        assert_says(" ".join(own), ENGLISH[name])
    assert reply.duration > 30 and reply.language == "en"
    assert all(0 < one.probability <= 1 for one in reply.words)


def test_subtitles_and_streams_hold_the_plain_text(server):
    samples = joined([*ENGLISH][:2], 1.5)[0]
    text = transcribe(server, samples).text
    cues = pysubs2.SSAFile.from_string(transcribe(server, samples, response_format="srt"))
    assert len(cues) > 1 and words(" ".join(cue.plaintext for cue in cues)) == words(text)
    *deltas, done = transcribe(server, samples, stream=True)
    assert "".join(one.delta for one in deltas) == done.text == text


def test_speakers_and_channels(server):
    reply = transcribe(server, speakers.conversation()[0], response_format="diarized_json")
    assert "".join(dict.fromkeys(one.speaker for one in reply.segments)) == "AB"
    left, right = audio.samples(CLIP), audio.samples("en-agent-pass")
    call = np.stack([np.pad(left, (0, len(right))), np.pad(right, (len(left), 0))], 1)
    fields = {"response_format": "diarized_json", "extra_body": {"channels": "separate"}}
    first, *_, last = transcribe(server, call, **fields).segments
    assert_says(first.text, TEXT)
    assert (first.speaker, last.speaker) == ("A", "B")


def test_live_turns(server):
    clips = [joined([name], 1.5)[0] for name in ENGLISH]
    heard = transcripts(realtime.speak(server, clips, paced=False))
    assert_says(" ".join(heard), " ".join(ENGLISH.values()))


def test_requests_that_share_a_batch_get_what_they_get_alone(server):
    clips = [*map(audio.samples, ENGLISH)] * 2
    with ThreadPoolExecutor(len(clips)) as pool:
        together = [*pool.map(lambda clip: transcribe(server, clip).text, clips)]
    assert together == [transcribe(server, clip).text for clip in clips[:4]] * 2


def test_silence_has_no_words_and_a_keyword_that_is_not_said_changes_none(server):
    assert transcribe(server, audio.silence(2), extra_body={"keywords": "Karlsruhe"}).text == ""
    plain = transcribe(server, audio.samples(CLIP)).text
    assert (
        transcribe(server, audio.samples(CLIP), extra_body={"keywords": "Karlsruhe"}).text == plain
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"task": "translate"}, "translate"),
        ({"prompt": "a"}, "prompt"),
        ({"multilingual": True}, "multilingual"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(server, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        transcribe(server, audio.samples(CLIP), extra_body=fields)


def test_whisper_frs_default_beams_do_not_make_it_refuse(tmp_path):
    handler = make_handler("whisper_fr", frames.random_checkpoint("parakeet_tdt", tmp_path))

    def ask(**parameters):
        return handler({"inputs": audio.samples(), "parameters": parameters})

    assert ask()["transcription"] and ask() == ask(num_beams=6) == ask(num_beams=1)
    assert "num_beams" in ask(num_beams=3)["error"]


@pytest.mark.long
def test_parakeet_writes_french_in_whisper_fr():
    handler = make_handler("whisper_fr", frames.PARAKEET)
    replies = handler({"inputs": [*map(audio.samples, FRENCH)]})
    assert [words(one["transcription"]) for one in replies] == [*map(words, FRENCH.values())]
    assert (
        "language"
        in handler({"inputs": audio.samples(), "parameters": {"language": "ja"}})["error"]
    )

"""A live session's decisions, with the real voice detector and texts that the test writes."""

import functools
import itertools
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.errors import RequestError
from shared.speech.family import Outcome
from shared.speech.live.agreement import Agreement
from shared.speech.live.config import ConfigReader
from shared.speech.live.session import Session
from shared.speech.live.stream import AudioFormat
from support import live
from support.audio import ENGLISH, RATE, joined, noise, samples, silence
from support.live import CLEAR, COMMIT, PCM_16K, append, encoded, kind, only, transcripts, update

pipeline = functools.cache(lambda: live.Handler().pipeline)
CLIP = samples("en-conf-onlyperson")
UNBROKEN = joined(list(ENGLISH) * 5, 0)[0]  # 53 s
FORMATS = [("audio/pcm", 24_000), ("audio/pcm", 44_100), ("audio/pcmu", 8000), ("audio/pcma", 8000)]


def said(text, language="en", truncated=False):
    return Outcome([SimpleNamespace(text=text)], truncated, language)


def beta_update(**session):
    return {"type": "transcription_session.update", "session": session}


class Client:
    def __init__(self, strict=False, **fields):
        reader = ConfigReader(live.read_options, pipeline(), strict)
        self.session = Session(reader, reader.initial({}), pipeline().chunker.detector)
        self.events, self.jobs = [self.session.created()], []
        self.send(update(**{"format": PCM_16K} | fields))

    def send(self, *events):
        for event in events:
            self.events += itertools.chain.from_iterable(self.session.receive(event))
        return self

    def decode(self, language="en"):
        while job := self.session.next_final():
            self.jobs.append(job)
            text = f" {zlib.crc32(job.chunk.samples)}"
            self.events += self.session.finish(job, said(text, language))
        return list(map(live.validated, self.events))


def spans(events):
    pairs = zip(only(events, "speech_started"), only(events, "speech_stopped"), strict=True)
    return [(start["audio_start_ms"] / 1000, stop["audio_end_ms"] / 1000) for start, stop in pairs]


def test_the_server_finds_turns_and_completes_them_in_order():
    audio, clips = joined(list(ENGLISH), 2)
    events = Client().send(append(silence(3)), append(audio)).decode()
    for (start, stop), (first, last) in zip(spans(events), clips, strict=True):
        assert -0.35 < start - 3 - first < 0.1 and 0.2 < stop - 3 - last < 0.7
    ids = [event["item_id"] for event in only(events, "speech_started")]
    for name in ("speech_stopped", "committed", "completed"):
        assert [event["item_id"] for event in only(events, name)] == ids
    assert [event["previous_item_id"] for event in only(events, "committed")] == [None, *ids[:-1]]
    assert len({event["event_id"] for event in events}) == len(events)


def test_the_clients_threshold_padding_and_silence_are_used():
    audio = append(np.concatenate([silence(2), CLIP, silence(1), CLIP, silence(3)]))

    def turns(**fields):
        return spans(Client(turn_detection={"type": "server_vad", **fields}).send(audio).decode())

    (start, _), (_, stop) = turns()
    expected = pytest.approx((start - 1, stop + 1.5), abs=0.04)
    assert turns(prefix_padding_ms=1300, silence_duration_ms=2000) == [expected]
    assert turns(threshold=1) == []


@pytest.mark.parametrize("detection", [{"type": "server_vad"}, None])
def test_unbroken_speech_is_cut_at_pauses_and_no_sample_is_lost_or_doubled(detection):
    client = Client(turn_detection=detection).send(append(UNBROKEN), COMMIT)
    events, chunks = client.decode(), [job.chunk for job in client.jobs]
    assert len(chunks) > 2 and all(2 <= chunk.seconds <= 20 for chunk in chunks[:-1])
    assert all(chunk.voice[-2:].min() < 0.35 for chunk in chunks[:-1])
    heard = np.concatenate([chunk.samples for chunk in chunks])
    assert chunks[0].start == 0 and np.allclose(heard, UNBROKEN, atol=1e-4)
    assert len(transcripts(events)) == (len(chunks) if detection else 1)
    assert len(" ".join(transcripts(events)).split()) == len(chunks)
    seconds = sum(event["usage"]["seconds"] for event in only(events, "completed"))
    assert seconds == pytest.approx(len(UNBROKEN) / RATE, abs=0.01)


def test_a_cut_in_a_turns_closing_silence_begins_no_empty_turn():
    client = Client(turn_detection={"silence_duration_ms": 10_000})
    events = client.send(append(UNBROKEN[: 12 * RATE]), append(silence(12))).decode()
    assert len(spans(events)) == len(client.jobs) == len(transcripts(events)) == 1


@functools.cache
def two_turns(name, rate):
    return encoded(joined(list(ENGLISH)[:2], 0.7)[0], name, rate)


@functools.cache
def heard_in_messages(audio_format, commits, sizes):
    content, (name, rate) = two_turns(*audio_format), audio_format
    client = Client(format={"type": name, "rate": rate}, turn_detection=None if commits else {})
    start, sizes = 0, itertools.cycle((*sizes, 2001))
    while start < len(content):
        client.send(append(content[start : (start := start + next(sizes))]))
    events = client.send(COMMIT).decode()
    return transcripts(events), spans(events)


@settings(max_examples=25)
@given(
    st.sampled_from(FORMATS),
    st.booleans(),
    st.lists(st.integers(0, 9) | st.integers(0, 60_000), min_size=1, max_size=6).map(tuple),
)
def test_the_division_into_messages_changes_no_sample_of_any_turn(audio_format, commits, sizes):
    whole = heard_in_messages(audio_format, commits, (10**9,))
    assert len(list(filter(None, whole[0]))) == (1 if commits else 2)
    assert heard_in_messages(audio_format, commits, sizes) == whole


@pytest.mark.parametrize("name", ["audio/pcmu", "audio/pcma"])
def test_telephone_formats_decode_to_what_was_encoded(name):
    decoded = AudioFormat(name, 8000).decode(encoded(CLIP, name))
    assert np.abs(decoded - CLIP).max() < 0.02


@pytest.mark.parametrize("detection", [{}, None])
def test_a_minute_of_silence_or_noise_reaches_no_model(detection):
    hum = 0.2 * np.sin(np.arange(10 * RATE, dtype=np.float32) * (2 * np.pi * 50 / RATE))
    for audio in (silence(60), noise(60), noise(10, 0.001), hum):
        client = Client(turn_detection=detection).send(append(audio))
        assert not client.session.partial_is_due
        events = client.send(COMMIT).decode()
        assert not client.jobs and not spans(events) and transcripts(events) == [""]


def test_a_quiet_microphone_is_heard():
    assert len(spans(Client().send(append(CLIP / 300), append(silence(1))).decode())) == 1


def test_clear_drops_the_open_turn_and_its_chunks_but_the_clock_goes_on():
    client = Client(turn_detection=None).send(append(CLIP), COMMIT, append(UNBROKEN), append(b"x"))
    client.send(CLEAR)
    with pytest.raises(RequestError, match="no audio"):
        client.send(COMMIT)
    client.send(update(turn_detection={}), append(CLIP), append(silence(1)))
    events = client.decode()
    assert len(client.jobs) == len(transcripts(events)) == 2
    assert spans(events)[0][0] == pytest.approx((len(CLIP) + len(UNBROKEN)) / RATE, abs=0.1)


def test_a_turn_survives_changes_of_format_and_of_turn_detection():
    client = Client(turn_detection=None).send(append(CLIP[:RATE]))
    client.send(update(format={"type": "audio/pcmu"}, turn_detection={}))
    client.send(append(encoded(np.concatenate([CLIP[RATE:], silence(1)]), "audio/pcmu", 8000)))
    assert len(spans(client.decode())) == 1
    assert np.corrcoef(client.jobs[0].chunk.samples[: len(CLIP)], CLIP)[0, 1] > 0.98


def test_the_language_prompt_and_keywords_carry_through():
    client = Client(turn_detection=None, transcription={"prompt": "Hi.", "keywords": ["Oja"]})
    short, long = [append(CLIP[:RATE]), COMMIT], [append(CLIP), COMMIT]
    client.send(*short, *long, *short).decode("fr")
    client.send(update(transcription={"language": "en"}), *short).decode()
    client.send(update(transcription={"languages": ["en", "fr"]}), *long, *long).decode()
    options = [job.options for job in client.jobs]
    assert [one.assumed_language for one in options] == [None, None, "fr", "en", None, None]
    assert options[2].language is None  # so a later turn may be in another
    assert {(one.prompt, one.keywords) for one in options} == {("Hi.", ("Oja",))}
    assert only(client.events, "completed")[0]["languages"] == [{"code": "fr"}]


@pytest.mark.parametrize(
    ("event", "parameter"),
    [
        ({}, "type"),
        ({"type": "response.create"}, "type"),
        ({"type": "input_audio_buffer.append", "audio": "!"}, "audio"),
        ({"type": "input_audio_buffer.append", "audio": [1]}, "audio"),
        ({"type": "session.update"}, "session"),
        ({"type": "session.update", "session": {"type": "realtime"}}, "session.type"),
        (update(format="pcm16"), ".format"),
        (update(format={"type": "audio/opus"}), ".format.type"),
        (update(format={"type": "audio/pcmu", "rate": 16_000}), ".format.rate"),
        (update(format={}, turn_detection={"type": "psychic"}), ".turn_detection.type"),
        (beta_update(input_audio_format="opus"), "session.input_audio_format"),
        (beta_update(turn_detection={"threshold": 2}), "session.turn_detection.threshold"),
        (update(turn_detection={"threshold": 2}), ".turn_detection.threshold"),
        (update(transcription={"language": "xx"}), ".transcription.language"),
        (update(noise_reduction={"type": "near_field"}), "noise_reduction"),
    ],
)
def test_a_bad_event_is_refused_by_name_and_changes_nothing(event, parameter):
    client = Client(strict=True)
    with pytest.raises(RequestError) as caught:
        client.send(event)
    assert caught.value.parameter.removeprefix("session.audio.input") == parameter
    before, after = only(client.send(update()).events, "updated")
    assert before["session"] == after["session"]


def test_partial_text_waits_for_agreement_and_the_final_replaces_it():
    client = Client()
    session, texts = client.session, iter([" You are", " You are curr", " you our currently the"])
    for start in range(0, len(CLIP), RATE // 10):
        client.send(append(CLIP[start : start + RATE // 10]))
        if session.partial_is_due:
            job = session.next_partial()
            client.events += session.finish(job, said(next(texts)))
    assert not job.options.retries and session.wants(job)
    client.send(append(silence(1)))
    assert not session.wants(job) and not session.partial_is_due
    client.events += session.finish(session.next_final(), said(" You're currently the only one."))
    deltas = [event["delta"] for event in only(client.decode(), "delta")]
    assert deltas[0] == "You are" and deltas[-1].endswith(" the only one.")
    assert transcripts(client.events) == ["You're currently the only one."]


def test_a_failed_turn_keeps_its_place_in_the_order():
    client = Client(turn_detection=None).send(append(CLIP), COMMIT, append(silence(1)), COMMIT)
    assert not transcripts(client.events)
    client.events += client.session.fail(client.session.next_final(), {"message": "No"})
    assert [kind(event) for event in client.decode()[-2:]] == ["failed", "completed"]


@pytest.mark.parametrize("detection", [{}, None])
@pytest.mark.parametrize(("audio", "turns"), [(CLIP[:RATE], 1), (silence(1), 0)])
def test_the_end_commits_only_a_turn_with_speech(detection, audio, turns):
    client = Client(turn_detection=detection).send(append(audio))
    client.events += client.session.end()
    assert len(transcripts(client.decode())) == turns


@pytest.mark.parametrize(
    ("decodings", "deltas"),
    [
        (["a b.", "A, b c.", "a b c d e"], ["", "A, b", " c"]),
        (["a b c", "a b c d", "oh a b c d e"], ["", "a b c", " d"]),
        (["it is so", "it is so far", "it's so far off"], ["", "it is so", " far"]),
        (["a b", "a b c", "", "a b c d", "a b c d e"], ["", "a b", "", "", " c d"]),
        (["你好世", "你好世界很", "你好世界很大"], ["", "你好世", "界很"]),
    ],
)
def test_agreement(decodings, deltas):
    assert list(map(Agreement().update, decodings)) == deltas


@given(st.lists(st.sampled_from([" a", " b", " a b"]), max_size=40), st.lists(st.integers(0, 40)))
def test_decodings_that_only_grow_give_deltas_that_join_to_the_final(words, lengths):
    agreement = Agreement()
    deltas = [agreement.update("".join(words[:length])) for length in sorted(lengths)]
    assert "".join(deltas) + agreement.finish("".join(words)) == "".join(words)


def detection_after(*events):
    return Client().send(*events).events[-1]["session"]["audio"]["input"]["turn_detection"]


def test_semantic_turns_wait_longer_the_less_eager_they_are():
    asked = [{"type": "semantic_vad", "eagerness": one} for one in ("high", None, "low")]
    found = [detection_after(update(turn_detection=one))["silence_duration_ms"] for one in asked]
    assert found == [500, 1000, 2000]


def test_switching_to_a_model_with_no_turn_detection_turns_it_off_unless_it_is_asked_for():
    model, on = {"model": "gpt-live-transcribe"}, {"type": "server_vad"}
    assert detection_after(update(transcription=model)) is None
    both = update(transcription=model, turn_detection=on)
    assert detection_after(both) and detection_after(both, update(transcription={"prompt": "a"}))
    assert ConfigReader(live.read_options, pipeline()).initial(model).turn_detection is None

import base64
import copy
import itertools
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from shared.errors import RequestError
from shared.options import Parameters
from shared.runtime.feed import Feed, OrderedFeed
from support import audio
from support.audio import FORMATS, FRENCH, RATE, SAMPLE, SAMPLE_TEXT, samples, silence, words
from support.gpu import as_on_a_gpu
from support.handlers import make_handler
from support.whisper import BASE, TINY, folder


@pytest.fixture(scope="module")
def handler():
    return make_handler("whisper_fr", folder(BASE))


@pytest.fixture
def ask(handler):
    return lambda inputs, **parameters: handler({"inputs": inputs, "parameters": parameters})


def test_the_reply_keeps_the_originals_shape(handler, logged):
    data = {"inputs": base64.b64encode(SAMPLE.read_bytes()).decode(), "parameters": {"x": "1"}}
    before = copy.deepcopy(data)
    assert handler(data) == {"transcription": SAMPLE_TEXT, "text": SAMPLE_TEXT}
    assert data == before
    assert "participant" not in "".join(logged)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_words(ask, name):
    clip = "fr-all-circuits-busy-now"
    assert words(ask(FORMATS[name](samples(clip)))["text"]) == words(FRENCH[clip])


@pytest.mark.parametrize("gain", [0.002, 32768])
def test_very_quiet_and_unscaled_speech(ask, gain):
    assert words(ask(samples() * gain)["text"]) == words(SAMPLE_TEXT)


@pytest.mark.parametrize("pause", [0.1, 1])
@pytest.mark.parametrize("timestamps", [False, True])
def test_a_sentence_said_three_times(ask, pause, timestamps):
    thrice = np.tile(np.concatenate([samples(), silence(pause)]), 3)
    assert words(ask(thrice, return_timestamps=timestamps)["text"]) == words(SAMPLE_TEXT) * 3


def test_silence_and_noise_give_empty_text(ask):
    replies = ask([silence(5), audio.noise(5), audio.noise(40), silence(0.001)])
    assert replies == [{"transcription": "", "text": ""}] * 4


def test_fast_gives_the_words(ask):
    assert words(ask(samples(), fast="true")["text"]) == words(SAMPLE_TEXT)


@pytest.mark.parametrize("limit", ["max_length", "max_new_tokens"])
def test_a_reached_limit_is_said(ask, limit):
    reply = ask(samples(), **{limit: 4})
    assert reply["truncated"] is True
    assert SAMPLE_TEXT.startswith(reply["text"]) and 0 < len(words(reply["text"])) <= 4


def test_temperature_samples_and_repeats_itself(ask):
    first, second = (ask(samples(), temperature="1.5", max_new_tokens=12) for _ in range(2))
    assert first == second
    assert not SAMPLE_TEXT.startswith(first["text"])


def test_a_prompt_steers_the_spelling(ask):
    reply = ask(samples(), prompt="vous êtes là et je suis seul dans cette salle sans majuscule")
    assert reply["text"].startswith("vous êtes")


@pytest.mark.parametrize("language", ["auto", "English", "en-US"])
def test_another_language(ask, language):
    reply = ask(samples("en-all-circuits-busy-now"), language=language, fast=True)
    assert words(reply["text"]) == words("All circuits are busy now")


def test_speech_that_is_clearly_not_french_is_written_as_it_is(handler, ask):
    english = samples("en-agent-pass")
    both = np.concatenate([samples(), silence(0.5), english])
    reply = ask(both)
    assert list(reply) == ["transcription", "text"]
    assert words(reply["text"]) == words(f"{SAMPLE_TEXT} {audio.ENGLISH['en-agent-pass']}")

    def language(**parameters):
        options = handler.read_parameters(Parameters({"parameters": parameters}))
        return handler.pipeline.start(english, options).result()[0].language

    assert [language(), language(language="fr"), language(multilingual=False)] == ["en", "fr", "fr"]


@pytest.mark.long
def test_long_audio_is_whole_and_its_words_lie_in_their_clips(ask):
    names = ["fr-conf-leaderhasleft", "fr-all-circuits-busy-now"] * 7
    recording, spans = audio.joined(names, 2)
    reply = ask(recording, return_timestamps="word")
    assert "".join(word["text"] for word in reply["chunks"]).strip() == reply["text"]
    times = [time for word in reply["chunks"] for time in word["timestamp"]]
    assert times == sorted(times)
    heard = [
        [
            word
            for word in reply["chunks"]
            if a - 0.2 <= word["timestamp"][0] <= word["timestamp"][1] <= b + 0.2
        ]
        for a, b in spans
    ]
    assert sum(map(len, heard)) == len(reply["chunks"])
    assert [len(clip) for clip in heard] == [len(FRENCH[name].split()) for name in names]
    json.dumps(reply, allow_nan=False)


def test_segments_follow_one_another(ask):
    recording, _ = audio.joined(list(FRENCH), 1)
    chunks = ask(recording, return_timestamps=True)["chunks"]
    assert len(chunks) >= 3
    for before, after in itertools.pairwise(chunks):
        assert before["timestamp"][0] < before["timestamp"][1] <= after["timestamp"][0]
    assert chunks[-1]["timestamp"][1] == pytest.approx(len(recording) / RATE - 1, abs=1.1)


def test_lists_and_threads_get_what_each_gets_alone(ask):
    clips = [samples(name) for name in FRENCH]
    alone = [ask(clip, fast=True) for clip in clips]
    assert ask(clips, fast=True) == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda clip: ask(clip, fast=True), clips)) == alone
    assert ask([]) == []


@pytest.mark.parametrize(
    ("inputs", "error"),
    [
        ("not base64!", "Invalid base64 encoded audio"),
        (12, "Invalid input format. Expected base64 string or bytes"),
        (None, "Invalid input format. Expected base64 string or bytes"),
        (bytes(25 * 1024 * 1024 + 1), "File too large (max 25MB)"),
        (b"", "Invalid or empty audio file"),
        (audio.wav(silence(0)), "Invalid or empty audio file"),
    ],
    ids=range(6),
)
def test_the_originals_errors(ask, inputs, error):
    assert ask(inputs) == {"error": error}


def test_random_bytes_are_an_error_and_the_next_request_is_unaffected(ask):
    for seed in range(20):
        reply = ask(random.Random(seed).randbytes(20_000))
        assert reply["error"].startswith("Transcription error: ")
    assert ask(samples())["text"] == SAMPLE_TEXT


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 0),
        ("num_beams", 17),
        ("num_beams", 1.5),
        ("max_length", 449),
        ("max_new_tokens", "many"),
        ("temperature", -1),
        ("repetition_penalty", 0),
        ("length_penalty", "nan"),
        ("no_repeat_ngram_size", -1),
        ("early_stopping", "perhaps"),
        ("return_timestamps", "char"),
        ("language", "klingon"),
        ("prompt", ["a"]),
        ("fast", 2),
    ],
)
def test_a_bad_parameter_is_named(ask, name, value):
    assert ask(samples(), **{name: value})["error"].startswith(
        f"Transcription error: {name} must be"
    )


def test_a_failure_in_the_model_leaves_the_next_request_unaffected(handler, ask, monkeypatch):
    def run_out(*_, **__):
        raise MemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(handler.pipeline.engine.model.decoder, "prefill", run_out)
        assert ask(samples()) == {"error": "Transcription error: out of memory"}
    assert ask(samples())["text"] == SAMPLE_TEXT


def test_settings_make_it_raise():
    strict = make_handler("whisper_fr", folder(TINY), RAISE_ERRORS="1", STRICT_PARAMETERS="1")
    with pytest.raises(RequestError, match="Unknown parameters: 'beams'"):
        strict({"inputs": samples(), "parameters": {"beams": 2}})


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.long
def test_an_hour_adds_under_a_gigabyte(ask, tmp_path):
    minute, _ = audio.joined(list(FRENCH) * 3, 1.5)
    repeats = round(3600 * RATE / len(minute))
    with soundfile.SoundFile(tmp_path / "hour.ogg", "w", RATE, 1) as file:
        for _ in range(repeats):
            file.write(minute)
    Path("/proc/self/clear_refs").write_text("5")  # or an earlier test's peak could hide this one
    before = peak_megabytes()
    reply = ask((tmp_path / "hour.ogg").read_bytes())
    added = peak_megabytes() - before
    print(f"An hour of audio added {added:.0f} MB")
    assert added < 1000
    assert words(reply["text"]).count("responsable") == 3 * repeats


def test_a_lone_long_file_gives_the_same_bytes_however_late_its_chunks_come(monkeypatch):
    handler = make_handler("whisper_fr", folder(TINY))
    recording, _ = audio.joined(list(FRENCH) * 4, 1.0)
    options = handler.read_options(Parameters({"parameters": {"num_beams": 2, "fast": True}}))
    options, put, delays = replace(options, word_times=True), Feed.put, random.Random(0)

    def transcribe():
        return repr(handler.pipeline.start(recording, options).result())

    def late(feed, tasks, **more):
        time.sleep(delays.choice([0, 0.02, 0.3]))
        put(feed, tasks, **more)

    expected = transcribe()
    monkeypatch.setattr(Feed, "put", late)
    assert len(recording) > 60 * RATE and transcribe() == expected


def test_on_a_gpu_no_shape_depends_on_how_late_the_chunks_come(monkeypatch):
    recording, _ = audio.joined(list(FRENCH) * 4, 1.0)
    put, delays = OrderedFeed.put, random.Random(0)

    def late(feed, tasks, **more):
        time.sleep(delays.choice([0, 0.02, 0.5]))
        put(feed, tasks, **more)

    monkeypatch.setattr("shared.speech.whisper.model.GPU_SEQUENCES", 5)
    monkeypatch.setattr("shared.speech.whisper.model.GPU_PREFILL_TOKENS", 3200)
    with as_on_a_gpu():
        handler = make_handler("whisper_fr", folder(TINY), DTYPE="float32", MAX_BEAMS="2")
        options = handler.read_options(Parameters({"parameters": {"fast": True}}))
        options = replace(options, word_times=True, max_new_tokens=12, retries=False)
        expected = handler.pipeline.start(recording, options).result()
        monkeypatch.setattr(OrderedFeed, "put", late)
        assert repr(handler.pipeline.start(recording, options).result()) == repr(expected)
    assert len(expected[0].segments) > 2 and "responsable" in expected[0].text


def test_words_are_timed_without_the_aligners_warm_up():
    handler = make_handler("whisper_fr", folder(TINY), PRELOAD_ALIGNER="0")
    assert handler({"inputs": samples(), "parameters": {"return_timestamps": "word"}})["chunks"]


def test_a_sentence_that_is_really_repeated_is_written_each_time(ask):
    names = ["fr-privacy-prompt", *["fr-conf-leaderhasleft"] * 3, *["fr-all-circuits-busy-now"] * 2]
    said = words(ask(audio.joined(names, 0.6)[0])["text"])
    assert (said.count("responsable"), said.count("lignes")) == (3, 2)

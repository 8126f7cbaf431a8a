"""What whisper_vllm promises over HTTP, on the torch engine and on a real vLLM."""

import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pysubs2
import pytest

from support import audio
from support.audio import (
    ENGLISH,
    FRENCH,
    RATE,
    SAMPLE,
    clip_file,
    joined,
    samples,
    silence,
    wav,
    words,
)
from support.host import staged
from support.live import transcripts
from support.realtime import RATES, speak
from support.recordings import TIMED, muxed
from support.server import VLLM_BIN, VLLM_ENVIRONMENT, form, serving, wait_until

CLIP = clip_file("en-conf-onlyperson").read_bytes()
TEXT = ENGLISH["en-conf-onlyperson"]
ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request, served, tmp_path_factory):
    if request.param == "torch":
        yield served("whisper_vllm")
        return
    # The card's recipe as it stands, with this environment in place of vLLM's image.
    repo = staged("whisper_vllm", tmp_path_factory.mktemp("vllm") / "repository", weights="smoke")
    environment = VLLM_ENVIRONMENT | {"PATH": f"{VLLM_BIN}:{os.environ['PATH']}"}
    with serving(
        None, command=["sh", repo / "serve.sh"], MODEL_ID=str(repo), **environment
    ) as vllm:
        assert "vLLM is ready" in vllm.log
        yield vllm


@pytest.fixture
def transcribe(server):
    create = server.openai().audio.transcriptions.create
    return lambda file, **fields: create(file=file, model="whisper-1", **fields)


def test_every_format_and_the_stream_carry_the_same_words(transcribe):
    file = wav(joined(list(ENGLISH) * 2, 2)[0])
    text = transcribe(file).text
    assert words(text) == words(" ".join(ENGLISH.values())) * 2
    assert transcribe(file, response_format="text") == text
    verbose = transcribe(file, response_format="verbose_json")
    assert verbose.text == "".join(segment.text for segment in verbose.segments).strip() == text
    assert [segment.id for segment in verbose.segments] == list(range(len(verbose.segments)))
    assert len({segment.avg_logprob for segment in verbose.segments}) == len(verbose.segments)
    for kind in ("srt", "vtt"):
        cues = pysubs2.SSAFile.from_string(transcribe(file, response_format=kind), kind)
        assert words(" ".join(cue.plaintext for cue in cues)) == words(text)
        assert all(a.start < a.end <= b.start for a, b in itertools.pairwise(cues))
    *deltas, done = transcribe(file, stream=True)
    assert len(deltas) > 1
    assert "".join(event.delta for event in deltas) == done.text == text


def test_word_and_segment_times(transcribe):
    file = wav(np.concatenate([silence(3), samples("en-conf-onlyperson"), silence(3)]))
    reply = transcribe(
        file, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    assert [word.word for word in reply.words] == TEXT.split()
    times = [time for word in reply.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert all(0.3 < word.probability <= 1 for word in reply.words)
    assert (times[0], times[-1]) == pytest.approx((3, reply.duration - 3), abs=0.4)
    assert (reply.segments[0].start, reply.segments[-1].end) == (times[0], times[-1])


def cues_of(reply):
    return [
        (cue.start / 1000, cue.end / 1000, cue.plaintext)
        for cue in pysubs2.SSAFile.from_string(reply)
    ]


def test_cues_lie_on_their_speech_after_a_long_silence(server, transcribe):
    names = [name for name in ENGLISH if "agent" not in name]
    speech, spans = joined(names, 0.6)
    file = wav(np.concatenate([silence(7), speech]))
    subtitles = transcribe(file, response_format="srt", language="en")
    cues = cues_of(subtitles)
    assert [words(text) for *_, text in cues] == [words(ENGLISH[name]) for name in names]
    assert np.array([cue[:2] for cue in cues]) == pytest.approx(np.add(spans, 7), abs=0.4)
    timed = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    reply = transcribe(file, language="en", **timed).model_dump(exclude_unset=True)
    assert server.http.post("/render", json=reply | {"response_format": "srt"}).text == subtitles


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 30))]
)
def test_each_clip_of_a_recording_is_found_once_in_its_place(transcribe, seed):
    draw = random.Random(seed)
    container = list(TIMED)[seed % len(TIMED)]
    clock, runs, placed = draw.choice([0, 0.7, 5, 26]), [], []
    for name in draw.sample(list(ENGLISH), 3):
        lead, clip = draw.choice([0, 0, 1.5, 3]), samples(name)
        runs.append((clock, np.concatenate([silence(lead), clip])))
        placed.append((ENGLISH[name], clock + lead, clock := clock + lead + len(clip) / RATE))
        clock += draw.choice([0.2, 0.2, 1, 10])
    file = muxed(runs, container=container, rate=draw.choice(TIMED[container][1]), video_from=0)
    reply = transcribe(file, response_format="verbose_json", timestamp_granularities=["word"])
    heard = iter(reply.words)
    for text, start, end in placed:
        own = list(itertools.islice(heard, len(text.split())))
        assert words(" ".join(word.word for word in own)) == words(text)
        assert (own[0].start, own[-1].end) == pytest.approx((start, end), abs=0.5)
    assert not list(heard)


def test_a_first_word_does_not_decide_the_language(transcribe):
    word = samples("en-conf-onlyperson")[-RATE:]
    file = wav(np.concatenate([word, silence(5), joined(list(FRENCH), 0.3)[0]]))
    reply = transcribe(file, response_format="verbose_json")
    assert reply.language == "fr" and {"numéro", "toutes"} <= set(words(reply.text))


def test_by_default_each_stretch_comes_out_in_its_own_language(transcribe):
    names = ["en-conf-onlyperson", "en-agent-pass", *FRENCH, "en-conf-leaderhasleft"]
    file = wav(joined(names, 0.4)[0])
    reply = transcribe(file, response_format="verbose_json").to_dict()
    assert {"currently", "password", "téléphone", "toutes", "leader"} <= set(words(reply["text"]))
    assert reply["language"] == "en"
    assert "languages" not in reply and "language" not in reply["segments"][0]
    for forced in ({"language": "en"}, {"multilingual": False}):
        assert not {"currently", "toutes"} <= set(words(transcribe(file, extra_body=forced).text))


def test_multilingual_gives_each_utterance_its_own_language(transcribe):
    names = ["en-conf-onlyperson", "fr-privacy-prompt", "en-agent-pass"]
    reply = transcribe(
        wav(joined(names, 0.4)[0]),
        response_format="verbose_json",
        extra_body={"multilingual": True},
    )
    assert [segment.language for segment in reply.segments] == ["en", "fr", "en"]
    assert {"currently", "téléphone", "password"} <= set(words(reply.text))


def test_both_sides_of_a_call_may_talk_at_once(transcribe):
    left, right = samples("en-conf-onlyperson"), samples("en-agent-pass")
    call = np.zeros((5 * RATE, 2), np.float32)
    call[RATE : RATE + len(left), 0], call[: len(right), 1] = left, right
    reply = transcribe(
        wav(call), response_format="diarized_json", extra_body={"channels": "separate"}
    )
    said = [(segment.speaker, words(segment.text)) for segment in reply.segments]
    assert said == [("B", words(ENGLISH["en-agent-pass"])), ("A", words(TEXT))]


def test_each_side_of_a_call_is_spared_the_others_echo(transcribe):
    clips = samples("en-conf-onlyperson"), samples("en-agent-pass")
    sides = np.stack(
        [np.concatenate([clips[0], 0 * clips[1]]), np.concatenate([0 * clips[0], clips[1]])], 1
    )
    reply = transcribe(
        wav(sides + sides[:, ::-1] / 100),
        response_format="diarized_json",
        extra_body={"channels": "separate"},
    )
    said = [(segment.speaker, words(segment.text)) for segment in reply.segments]
    assert said == [("A", words(TEXT)), ("B", words(ENGLISH["en-agent-pass"]))]


@pytest.mark.parametrize("pause", [0, 0.5])
def test_a_quiet_speaker_between_loud_ones_is_heard(transcribe, pause):
    names = ["en-conf-onlyperson", "en-agent-pass", "en-conf-leaderhasleft"]
    first, quiet, last = map(samples, names)
    parts = [first, silence(pause), quiet / 300, silence(pause), last]
    file = wav(np.concatenate(parts), subtype="FLOAT")
    assert words(transcribe(file).text) == words(" ".join(map(ENGLISH.get, names)))


def test_openais_other_fields(transcribe):
    file = clip_file("en-agent-pass").read_bytes()
    strategy = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300}
    fields = {"languages": ["en"], "include": ["logprobs"], "chunking_strategy": strategy}
    reply = transcribe(file, keywords=["PassWord", "Pound Key", "Zanzibar"], **fields)
    assert "Pound Key" in reply.text and "Zanzibar" not in reply.text
    assert [language.code for language in reply.languages] == ["en"]
    assert (
        bytes(int(byte) for one in reply.logprobs for byte in one.bytes).decode().strip()
        == reply.text
    )
    assert all(-10 < one.logprob <= 0 for one in reply.logprobs)


def test_french_is_detected_and_can_be_translated(server, transcribe):
    reply = transcribe(SAMPLE.read_bytes(), response_format="verbose_json")
    assert reply.language == "fr"
    assert {"seul", "cette"} <= set(words(reply.text))
    assert 0 < reply.segments[0].no_speech_prob < 0.3
    english = server.openai().audio.translations.create(file=SAMPLE.read_bytes(), model="any")
    assert "conference" in words(english.text)


def test_a_prompt_and_a_temperature_take_effect(transcribe):
    quiet = transcribe(CLIP, prompt="hello and welcome to the call we are glad that you are here")
    assert quiet.text.startswith("you are currently")
    hot = [transcribe(CLIP, temperature=0.8, response_format="verbose_json") for _ in range(2)]
    assert hot[0].text == hot[1].text
    assert hot[0].segments[0].temperature >= 0.8


def test_a_client_of_the_original_works_unchanged(server):
    def post(**fields):
        return server.http.post(
            "/api" + ROUTE, files={"file": CLIP}, data=fields, headers={"x-request-id": "abc-1"}
        )

    assert post().json() == {"text": TEXT}
    assert post(response_format="text", language="en", temperature="0.0", prompt="").text == TEXT
    reply = post(response_format="verbose_json")
    assert reply.headers["x-request-id"] == "abc-1"
    assert reply.json()["language"] == "en"
    assert reply.json()["duration"] == pytest.approx(
        len(samples("en-conf-onlyperson")) / RATE, abs=0.01
    )
    fields = (
        "id seek start end text tokens temperature avg_logprob compression_ratio no_speech_prob"
    )
    assert list(reply.json()["segments"][0]) == fields.split()
    wait_until(lambda: "[abc-1] POST /api/v1/audio/transcriptions 200" in server.log)
    assert "only person" not in server.log


@pytest.mark.parametrize("content_type", [None, "audio/mp4", "application/octet-stream"])
def test_the_default_containers_route(server, content_type):
    headers = {"content-type": content_type} if content_type else {}
    assert server.http.post("/", content=CLIP, headers=headers).json() == {"text": TEXT}


@pytest.mark.parametrize("seconds", [30, pytest.param(60, marks=pytest.mark.long)])
def test_exact_multiples_of_30_seconds_add_no_phantom_text(transcribe, seconds):
    speech = joined(list(ENGLISH), 1)[0]
    padded = np.pad(speech, (0, 30 * RATE - len(speech)))
    text = transcribe(wav(np.tile(padded, seconds // 30)), language="en").text
    assert words(text) == words(" ".join(ENGLISH.values())) * (seconds // 30)


def test_silence_and_noise_give_no_text(transcribe):
    assert transcribe(wav(silence(30))).text == transcribe(wav(audio.noise(5))).text == ""


@pytest.mark.long
def test_ten_minutes_lose_and_double_no_words_and_do_not_drift(transcribe):
    names = list(ENGLISH) * 37
    recording, spans = joined(names, 1.5)
    assert len(recording) > 600 * RATE
    reply = transcribe(wav(recording), response_format="verbose_json", language="en")
    assert words(reply.text) == words(" ".join(ENGLISH[name] for name in names))
    owners = [span for name, span in zip(names, spans, strict=True) for _ in words(ENGLISH[name])]
    for segment in reply.segments:
        own, owners = owners[: len(words(segment.text))], owners[len(words(segment.text)) :]
        assert (segment.start, segment.end) == pytest.approx((own[0][0], own[-1][1]), abs=2.5)


@pytest.mark.long
def test_word_times_change_no_batch_and_so_no_score(server, transcribe):
    if "vLLM is ready" in server.log:
        pytest.skip("vLLM forms its batches by the clock")
    draw = random.Random(0)
    parts = [joined(draw.sample(list(ENGLISH), draw.randint(1, 4)), 0.3)[0] for _ in range(14)]
    file = wav(np.concatenate([np.pad(part, (0, 5 * RATE)) for part in parts]))
    plain, timed = (
        transcribe(file, response_format="verbose_json", timestamp_granularities=[kind]).segments
        for kind in ("segment", "word")
    )
    assert [(s.text, s.avg_logprob) for s in plain] == [(s.text, s.avg_logprob) for s in timed]


def test_concurrent_callers_get_their_own_replies(transcribe):
    names = list(ENGLISH) * 2
    with ThreadPoolExecutor(8) as pool:
        texts = pool.map(lambda name: transcribe(clip_file(name).read_bytes()).text, names)
    assert [words(text) for text in texts] == [words(ENGLISH[name]) for name in names]


@pytest.mark.parametrize(
    ("file", "fields", "parameter"),
    [
        (b"not audio" * 99, {}, "file"),
        (CLIP, {"language": "xx"}, "language"),
        (CLIP, {"temperature": 3}, "temperature"),
        (CLIP, {"response_format": "docx"}, "response_format"),
        (CLIP, {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (CLIP, {"response_format": "srt", "stream": True}, "stream"),
        (CLIP, {"keywords": [f"Xq{n}z" for n in range(150)]}, "keywords"),
        (CLIP, {"extra_body": {"min_cue_seconds": 9}}, "min_cue_seconds"),
    ],
    ids=range(8),
)
def test_a_bad_request_gets_openais_error(transcribe, file, fields, parameter):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(file, **fields)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", parameter)
    assert caught.value.request_id


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("name", RATES)
def test_openais_realtime_client_is_heard(server, name, commits):
    clip = joined(["en-conf-leaderhasleft"], 0 if commits else 0.8)[0]
    # For the torch engine, the long tests have the real pace.
    events = speak(server, [clip], name, commits=commits, paced="vLLM is ready" in server.log)
    assert words(*transcripts(events)) == words(ENGLISH["en-conf-leaderhasleft"])


def _processor_seconds(server):
    parent = psutil.Process(server.process.pid)
    return sum(sum(one.cpu_times()[:2]) for one in (parent, *parent.children(True)))


def _is_idle(server):
    before = _processor_seconds(server)
    time.sleep(0.5)
    return _processor_seconds(server) - before < 0.15


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_client_that_leaves_aborts_its_chunks(server, stream):
    hour = wav(np.tile(joined(list(ENGLISH), 1)[0], 240))
    with server.send_raw(ROUTE, *form(hour, stream=stream, language="en")):
        wait_until(lambda: server.metric("endpoint_open_requests") == 1)
        time.sleep(2)
    left = _processor_seconds(server)
    wait_until(lambda: server.metric("endpoint_open_requests") == 0 and _is_idle(server))
    assert _processor_seconds(server) - left < 15  # the whole file takes minutes


def test_a_killed_vllm_process_fails_health_and_waiting_requests(server, transcribe):
    """Last, since it ends the engine."""
    children = psutil.Process(server.process.pid).children()
    engines = [child for child in children if "EngineCore" in " ".join(child.cmdline())]
    if "vLLM is ready" not in server.log:
        pytest.skip("the torch engine has no process of its own")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(transcribe, wav(joined(list(ENGLISH) * 20, 1)[0]), language="en")
        wait_until(lambda: server.metric("endpoint_open_requests") == 1)
        time.sleep(2)
        engines[0].kill()
        assert waiting.exception(timeout=20).status_code == 503
    assert server.http.get("/health").status_code == 503
    assert server.http.post("/", content=CLIP).status_code == 503

"""Long recordings to a URL. The model here hears exactly, so any loss or shift would show."""

import base64
import io
import itertools

import numpy as np
import pysubs2
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers import cli
from endpoint_handlers.client import remote
from endpoint_handlers.client.speech.stitching import stitch
from endpoint_handlers.client.speech.track import Track, divided, seconds_of
from endpoint_handlers.console import Failure
from endpoint_handlers.project.folders import find_folder
from shared.audio.inputs import AudioLimits, read_audio
from support import audio
from support.audio import ENGLISH, RATE
from support.handlers import ROOT
from support.loopback import Reply, Service, route

LEVEL = 0.02  # each speaker's voice rides on a multiple of this
TIMED = {"return_timestamps": True}


def talk(seconds, speakers=lambda number: 1):
    parts, names = [], itertools.cycle(ENGLISH)
    while sum(map(len, parts)) < seconds * RATE:
        clip = audio.samples(next(names)) / 2
        parts += [clip - clip.mean() + LEVEL * speakers(len(parts) // 2), audio.silence(1.5)]
    return np.concatenate(parts)


def transcribe(content, parameters):
    """A word for each sound, which names its length."""
    samples = read_audio(content, AudioLimits())[0].samples()
    loud = np.flatnonzero(np.abs(samples) > 1e-3)
    chunks, letters = [], {}
    for run in np.split(loud, np.flatnonzero(np.diff(loud) > RATE // 4) + 1) if len(loud) else ():
        start, end = int(run[0]), int(run[-1])
        times = [round(start / RATE, 3), round(end / RATE, 3)]
        chunks.append({"text": f" {(end - start) // 1600}", "timestamp": times})
        if parameters.get("speakers") or parameters.get("num_speakers"):
            voice = round(float(np.median(samples[start:end])) / LEVEL)
            chunks[-1]["speaker"] = letters.setdefault(voice, "ABCDEFGH"[len(letters)])
    text = "".join(one["text"] for one in chunks).strip()
    return {"text": text, "chunks": chunks}, len(samples) / RATE


class Exact(Service):
    def __init__(self):
        super().__init__()
        self.answered, self.sent, self.types = [], [], set()
        self.fingerprint, self.takes_bytes, self.language = None, True, None
        self.fault = lambda seconds: None  # may give a status, or "drop"

    @route("GET", "/v1/models")
    def models(self, request):
        card = {"id": "whisper_vllm", "owned_by": "endpoint-handlers"}
        return {"data": [card | {"fingerprint": self.fingerprint}] if self.fingerprint else []}

    @route("POST", "/")
    def predict(self, request):
        content, parameters = request.body, request.query
        if request.content_type == "application/json":
            content, parameters = (
                base64.b64decode(request.json["inputs"]),
                request.json["parameters"],
            )
        elif not self.takes_bytes:
            return Reply(b"Internal Server Error", 500)
        reply, seconds = transcribe(content, parameters)
        if parameters.get("response_format") == "verbose_json":
            reply["language"] = self.language
        if seconds > 5:  # and so not the folder's sample
            self.sent.append((request, parameters))
            if fault := self.fault(seconds):
                if fault == "drop":
                    raise ConnectionResetError
                return Reply(b"", fault)
            self.answered.append(seconds)
        return reply


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setattr(remote, "_BACK_OFF", lambda state: 0.01)
    with Exact() as service:
        yield service


def model_at(service, concurrency=3, **options):
    folder = find_folder(str(ROOT / "whisper_vllm"))
    model = remote.RemoteModel(
        folder, service.url, None, concurrency=concurrency, wait=0, **options
    )
    model.start()
    return model


def assert_as_whole(answer, content, parameters):
    expected = transcribe(content, parameters)[0]
    assert answer.error is None and answer.reply["text"] == expected["text"]
    for found, chunk in zip(answer.reply["chunks"], expected["chunks"], strict=True):
        assert found == chunk | {"timestamp": pytest.approx(chunk["timestamp"], abs=0.003)}


@pytest.fixture(scope="module")
def long():
    return audio.wav(talk(300))


def test_a_short_file_goes_as_its_bytes_and_text_stays_out_of_the_address(exact):
    content, model = audio.wav(talk(10)), model_at(exact)
    model.ask(content, TIMED)
    model.ask(content, {"keywords": "Acme"})
    (plain, _), (with_text, parameters) = exact.sent
    assert (plain.body, plain.query) == (content, {"return_timestamps": "true"})
    assert (with_text.query, parameters) == ({}, {"keywords": "Acme"})


def test_of_a_video_or_a_large_wav_only_the_audio_goes(exact):
    content = audio.wav(np.stack([talk(30)] * 2, 1), 48_000)
    assert_as_whole(model_at(exact).ask(content, TIMED), content, TIMED)
    ((request, _),) = exact.sent
    assert request.body.startswith(b"fLaC") and len(request.body) < len(content) / 8


@pytest.mark.parametrize("takes_bytes", [True, False])
def test_pieces_give_the_whole_recordings_words_and_times(exact, long, takes_bytes):
    exact.takes_bytes = takes_bytes
    assert_as_whole(model_at(exact).ask(long, TIMED), long, TIMED)
    assert len(exact.sent) == 3


@pytest.mark.parametrize("status", [413, 504, "drop"])
def test_the_gateways_limit_is_learnt_once(exact, long, status):
    exact.fault = lambda seconds: seconds > 70 and status
    model = model_at(exact)
    assert_as_whole(model.ask(long, TIMED), long, TIMED)
    assert sum(exact.answered) == pytest.approx(soundfile.info(io.BytesIO(long)).duration)
    exact.sent, exact.answered = [], []
    model.ask(long, TIMED)
    assert len(exact.sent) == len(exact.answered)


def test_a_dropped_connection_costs_one_piece(exact, long):
    exact.fault = lambda seconds: len(exact.sent) == 2 and "drop"
    assert_as_whole(model_at(exact).ask(long, TIMED), long, TIMED)
    assert (len(exact.sent), len(exact.answered)) == (4, 3)


def test_a_short_clip_outlasts_a_few_time_outs(exact):
    exact.fault, content = lambda seconds: len(exact.sent) < 4 and 504, audio.wav(talk(10))
    assert_as_whole(model_at(exact).ask(content, TIMED), content, TIMED)


def test_a_gateway_that_takes_nothing_fails_the_recording(exact, long):
    exact.fault = lambda seconds: 413
    assert "HTTP 413" in model_at(exact).ask(long, TIMED).message


def test_finished_pieces_are_kept_for_the_same_request_alone(exact, long):
    kept, exact.fault = {}, lambda seconds: len(exact.answered) == 2 and 503
    with pytest.raises(Failure, match="was not ready"):
        model_at(exact, 1, kept=kept).ask(long, TIMED)
    exact.fault, exact.sent = lambda seconds: None, []
    assert_as_whole(model_at(exact, kept=kept).ask(long, TIMED), long, TIMED)
    assert len(exact.sent) == 1
    exact.sent = []
    model_at(exact, kept=kept).ask(long, {})
    assert len(exact.sent) == 3


@pytest.mark.parametrize("longest", [130, 50])  # the second also divides the samples
def test_speakers_have_the_whole_recordings_letters(exact, longest):
    content = audio.wav(talk(300, lambda n: (1, 2)[n % 2] if n < 20 else (3, 2, 1)[n % 3]))
    exact.fingerprint, exact.fault = "a", lambda seconds: seconds > longest and 413
    parameters = {"num_speakers": 3}
    assert_as_whole(model_at(exact).ask(content, parameters), content, parameters)
    assert {"speakers": "true", "max_speakers": "3"} in [given for _, given in exact.sent]


@pytest.mark.parametrize(
    ("language", "sent"), [("fr", {"language": "fr"}), ("und", {"multilingual": "false"})]
)
def test_one_language_throughout_is_that_of_the_first_speech(exact, long, language, sent):
    exact.language = language
    model_at(exact).ask(long, {"multilingual": False})
    assert [given for _, given in exact.sent[1:]] == [sent] * 3


def test_subtitles_that_the_endpoint_would_lay_out_are_made_from_the_pieces(exact, long):
    parameters = {"response_format": "srt", "max_line_width": 10}
    cues = pysubs2.SSAFile.from_string(model_at(exact).ask(long, parameters).reply)
    assert (
        " ".join(cue.plaintext for cue in cues).split() == transcribe(long, {})[0]["text"].split()
    )
    assert cues[-1].end > 295_000
    assert [given for _, given in exact.sent] == [{"return_timestamps": "word"}] * 3


def test_a_run_that_is_resumed_sends_only_the_pieces_that_it_lacks(exact, long, tmp_path):
    (file := tmp_path / "a.wav").write_bytes(long)
    line = ["run", str(ROOT / "whisper_vllm"), str(file), "--url", exact.url, "--wait", "0"]
    line += ["--concurrency", "1", "--out", str(tmp_path / "a.txt")]
    for status, sent in ((1, 3), (0, 1)):
        exact.sent, exact.fault = [], lambda _, fails=status: fails and len(exact.sent) > 2 and 503
        with pytest.raises(SystemExit) as stopped:
            cli.main(line)
        assert (stopped.value.code, len(exact.sent)) == (status, sent)
    assert (tmp_path / "a.txt").read_text().strip() == transcribe(long, {})[0]["text"]
    assert sorted(one.name for one in tmp_path.iterdir()) == ["a.txt", "a.wav"]


def test_a_new_fingerprint_is_seen_although_the_sample_gets_the_same_reply(exact):
    exact.fingerprint = "a"
    before = model_at(exact).describe(None)
    exact.fingerprint = "b"
    assert model_at(exact).describe(before) == before | {"fingerprint": "b"}
    del before["fingerprint"]  # as an earlier release recorded it
    assert model_at(exact).describe(before) == before


@pytest.mark.parametrize(("channels", "peak"), [(1, 1), (1, 1e-4), (2, 3), (6, 0.5)])
def test_a_piece_keeps_its_channels_and_its_quiet_or_loud_samples(channels, peak):
    frames = np.random.default_rng(0).uniform(-peak, peak, (20_000, channels)).astype(np.float32)
    frames[0] = peak
    read = soundfile.read(io.BytesIO(Track(frames).encode(0, 17_000)), always_2d=True)[0]
    assert np.abs(read * max(1, peak) - frames[:17_000]).max() < peak / 500


@given(st.lists(st.integers(1, 30 * RATE), min_size=1, max_size=40), st.integers(1, 400))
def test_parts_cover_a_piece_once_and_a_piece_with_a_cut_gets_shorter(lengths, seconds):
    piece = tuple(itertools.accumulate(lengths, initial=7))
    parts = divided(piece, seconds)
    assert (piece[0], *(cut for part in parts for cut in part[1:])) == piece
    assert max(map(seconds_of, parts)) <= seconds + 30
    assert len(divided(piece, seconds_of(piece) / 2)) == min(2, len(lengths))


def test_openais_verbose_format_is_stitched():
    def reply(text, language):
        segments = [{"id": 0, "seek": 0, "start": 1, "end": 2, "text": text}] if text else []
        usage = {"type": "duration", "seconds": 10}
        rest = {"languages": [{"code": language}] if text else [], "duration": 10, "usage": usage}
        return {"text": text, "language": language, "segments": segments, **rest}

    pieces = [reply("", "und"), reply("你好。", "zh"), reply("再见", "zh"), reply("Bye", "en")]
    whole = stitch([(10 * n, one) for n, one in enumerate(pieces)], 39.5)
    assert (whole["text"], whole["language"]) == ("你好。再见 Bye", "zh")
    assert [(one["id"], one["seek"], one["end"]) for one in whole["segments"]] == [
        (n, 1000 * (n + 1), 10 * n + 12) for n in range(3)
    ]
    assert whole["languages"] == [{"code": "zh"}, {"code": "en"}]
    assert (whole["duration"], whole["usage"]["seconds"]) == (39.5, 40)

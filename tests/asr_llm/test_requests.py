"""Whole requests, on the projector that has memorised the sample clips."""

import base64
import copy
import re
import socket
from pydoc_data.topics import topics

import numpy as np
import pytest
from huggingface_hub import InferenceClient

from shared.audio.chunks import Chunk
from shared.generation.dense_cache import TorchCache
from shared.options import Parameters
from shared.speech.engine import Decode
from support import asr, audio
from support.handlers import make_handler
from support.loopback import Service, route

FILES = [(asr.FOLDER / "samples" / name).read_bytes() for name in asr.MEMORISED]
REPLIES = [{"text": text} for text in asr.MEMORISED.values()]


def test_the_memorised_clips_come_out_exactly(smoke):
    request = {"inputs": [*FILES[:3], *(base64.b64encode(file).decode() for file in FILES[3:])]}
    unchanged = copy.deepcopy(request)
    assert smoke(request) == REPLIES
    assert request == unchanged
    assert smoke({"inputs": FILES[0], "parameters": {"num_beams": "3"}}) == REPLIES[0]


def test_they_do_when_8_bits_are_asked_for():
    handler = make_handler("asr_llm", asr.SMOKE, DEVICE="cpu", DTYPE="int8")
    assert handler({"inputs": FILES}) == REPLIES


@pytest.mark.gpu
def test_they_do_on_a_gpu():
    handler = make_handler("asr_llm", asr.SMOKE, DEVICE="cuda")
    assert handler({"inputs": FILES}) == REPLIES
    assert handler({"inputs": FILES[0], "parameters": {"num_beams": 3}}) == REPLIES[0]


def test_clips_far_apart_come_out_once_each_with_their_times(smoke):
    recording, spans = audio.silence(40), []
    for name in asr.MEMORISED:
        start = len(recording) / audio.RATE
        spans.append([start, start + len(asr.clip(name)) / audio.RATE])
        recording = np.concatenate([recording, asr.clip(name), audio.silence(40)])
    reply = smoke({"inputs": recording, "parameters": {"return_timestamps": True}})
    assert reply["text"] == " ".join(asr.MEMORISED.values())
    assert [chunk["text"].strip() for chunk in reply["chunks"]] == list(asr.MEMORISED.values())
    np.testing.assert_allclose([chunk["timestamp"] for chunk in reply["chunks"]], spans, atol=0.6)


def test_continuous_speech_reaches_the_encoder_exactly_once(small, monkeypatch):
    recording = np.concatenate([asr.clip(name) for name in asr.MEMORISED] * 26)
    assert len(recording) > 300 * audio.RATE
    model, heard = small.pipeline.engine.model.language_model, []
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda clips: heard.extend(clips) or encode(clips))
    small({"inputs": recording, "parameters": {"max_new_tokens": 200}})
    assert max(map(len, heard)) <= 30 * audio.RATE
    np.testing.assert_array_equal(np.concatenate(heard), recording)


@pytest.mark.parametrize("sound", [audio.silence(45), audio.noise(20, 0.5), audio.noise(0.01)])
def test_silence_and_loud_noise_never_reach_the_model(smoke, monkeypatch, sound):
    monkeypatch.setattr(smoke.pipeline.engine.model.language_model, "encode", None)
    assert smoke({"inputs": sound}) == {"text": ""}


def test_a_reached_token_limit_is_reported(smoke):
    reply = smoke({"inputs": FILES[0], "parameters": {"max_new_tokens": 2}})
    assert reply == {"text": "please enter", "truncated": True}


def test_normalize_acts_on_each_segment_with_no_network(smoke, monkeypatch):
    from speech_llm.text import normalizer

    monkeypatch.setattr(socket.socket, "connect", None)
    options = smoke.read_options(Parameters({"parameters": {"normalize": True}}))
    segments = list(smoke.pipeline.start(FILES[1], options))
    assert [segment.text.strip() for segment in segments] == ["All circuits are busy now"]
    said = "Um, I can't pay twenty-five dollars for THAT colour in london."
    assert normalizer()(said) == "I cannot pay $25 for that color in London"
    assert normalizer()("") == ""


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "^Missing 'inputs' in request data$"),
        ({"inputs": None}, "^Missing 'inputs' in request data$"),
        ({"inputs": str(asr.FOLDER / "samples" / "agent-pass.flac")}, "Invalid base64"),
        ({"inputs": b"not audio"}, "audio"),
        ({"inputs": {"array": [0.0, float("nan")], "sampling_rate": 16_000}}, "NaN"),
        ({"inputs": {"array": [0.0], "sampling_rate": 0}}, "sampling_rate"),
        ({"inputs": [FILES[0], b""]}, "clip 1"),
    ],
    ids=range(7),
)
def test_bad_input_raises_a_value_error(small, data, message):
    with pytest.raises(ValueError, match=message):
        small(data)


def test_a_failed_request_leaves_the_next_unaffected(small, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    expected = small({"inputs": FILES[:2]})
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("shared.generation.dense_cache.TorchCache.forward", fail)
        small({"inputs": FILES[:2]})
    assert small.alive and small({"inputs": FILES[:2]}) == expected


def test_finished_and_cancelled_rows_leave_the_batch(small, monkeypatch):
    from speech_llm.options import ASROptions

    forward, rows, futures = TorchCache.forward, [], []

    def counted(self, tokens, positions, length):
        rows.append(len(tokens))
        if len(rows) == 3:
            futures[1].cancel()
        return forward(self, tokens, positions, length)

    monkeypatch.setattr(TorchCache, "forward", counted)
    options = [ASROptions(max_new_tokens=count, min_new_tokens=count) for count in (2, 9, 6)]
    tasks = [Decode(Chunk(0, asr.clip()), one) for one in options]
    futures += small.pipeline.engine.submit(tasks, None)
    assert futures[2].result().tokens[:2] == futures[0].result().tokens
    assert rows == [3, 2, 2, 1, 1]  # the first tokens come from the prefills


class Endpoint(Service):
    @route("POST", "/")
    def infer(self, request):
        is_json = request.body.startswith(b"{")
        return self.handler(request.json if is_json else {"inputs": request.body})


def test_inference_client_reads_the_reply(smoke):
    with Endpoint() as endpoint:
        endpoint.handler = smoke
        transcribe = InferenceClient(
            f"{endpoint.url}/", token="unused"
        ).automatic_speech_recognition
        assert transcribe(FILES[2]).text == "thank you"
        (chunk,) = transcribe(FILES[2], extra_body={"return_timestamps": True}).chunks
    assert (chunk.text.strip(), chunk.timestamp) == ("thank you", [0, 0.96])


@pytest.mark.long
def test_the_compact_casing_tables_give_truecases_own_text():
    from speech_llm.casing import CompactTrueCaser
    from truecase import TrueCaser

    ours, original = CompactTrueCaser(), TrueCaser()
    # truecase breaks a tie by the order of a set, which differs from one process to the next.
    spellings = original.word_casing_lookup.items()
    original.word_casing_lookup = {word: sorted(forms, reverse=True) for word, forms in spellings}
    for line in " ".join(topics.values()).lower().splitlines():
        words = re.findall(r"\w+", line)
        assert ours.get_true_case_from_tokens(words) == original.get_true_case_from_tokens(words)

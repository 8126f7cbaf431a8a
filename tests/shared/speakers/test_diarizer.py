"""From samples to turns with the real segmentation model, and where the models come from."""

import os
import threading
from concurrent.futures import CancelledError, Future
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from transformers import audio_utils

from bench.speakers_conversations import Reader, monologue, speaker_at
from shared.audio.inputs import AudioLimits
from shared.cancellation import Cancellation
from shared.errors import RequestError
from shared.settings import Settings
from shared.speakers.diarizer import Diarizer
from shared.speakers.models import SpeakerModels, providers
from shared.speakers.options import SpeakerOptions
from shared.speakers.sources import EMBEDDING, SEGMENTATION, SpeakerModelError
from shared.speech.engine import Abilities, Decoding, Passage, SpeechOptions
from shared.speech.pipeline import SpeechPipeline
from support.audio import ENGLISH, RATE, noise, samples, silence
from support.speakers import (
    DIALOGUE,
    conversation,
    data_url,
    embedding_model,
    reference,
    write_stand_in,
)

CHOSEN = EMBEDDING.chosen  # before any stand-in is set
THREE = (*DIALOGUE[:2], ("eve", "fr-privacy-prompt"), *DIALOGUE[2:])


@pytest.fixture(scope="module")
def diarizer(tmp_path_factory):
    with mock.patch.dict(os.environ, SPEAKER_MODEL=embedding_model(tmp_path_factory.mktemp("m"))):
        yield Diarizer()


@pytest.fixture
def real_diarizer(monkeypatch):
    monkeypatch.setenv(EMBEDDING.setting, CHOSEN)
    try:
        EMBEDDING.locate()
    except SpeakerModelError as error:
        pytest.skip(str(error))
    return Diarizer()


def diarize(diarizer, audio, block=RATE, **options):
    diarization = diarizer.prepare(SpeakerOptions(**options), AudioLimits())()
    for at in range(0, len(audio), block):
        diarization.hear(audio[at : at + block])
    return diarization.turns()


def who(turns, spans):
    return [speaker_at([(t.start, t.end, t.speaker) for t in turns], *span) for span in spans]


def test_three_speakers_keep_their_letters_across_batches(diarizer):
    audio, spans = conversation(THREE * 3)
    turns = diarize(diarizer, audio)
    assert len(audio) > 50 * RATE and who(turns, spans) == list("ABCAB" * 3)
    edges = np.ravel([(turn.start, turn.end) for turn in turns])
    assert max(np.abs(edges - edge).min() for edge in np.ravel(spans)) < 0.5


def test_neither_gain_nor_the_size_of_blocks_matters(diarizer):
    audio, _ = conversation()
    assert diarize(diarizer, audio) == diarize(diarizer, audio / 512, block=10**7)


@pytest.mark.parametrize("audio", [silence(0), silence(0.01), silence(45), noise(3, 0.01)])
def test_nobody_speaks_in_silence(diarizer, audio):
    assert diarize(diarizer, audio, min_speakers=2) == []


def test_a_known_speaker_is_named_from_a_sample_in_which_another_speaks_too(diarizer):
    audio, spans = conversation(THREE)
    sample = data_url(conversation([("eve", "fr-pbx-invalid"), DIALOGUE[2]])[0])
    known = {"names": ("Ève", "Ève"), "references": (sample, reference("eve", "fr-pbx-invalid"))}
    assert who(diarize(diarizer, audio, **known), spans) == ["A", "B", "Ève", "A", "B"]


def test_an_engine_without_word_times_gets_a_chunk_for_each_turn(diarizer):
    class Untimed:
        abilities, alive = Abilities(2), True

        def submit(self, tasks, owner):
            futures = [Future() for _ in tasks]
            for future in futures:
                future.set_result(Decoding((Passage(" All that was said here.", (1,)),), True))
            return futures

    audio, spans = conversation()
    options = SpeechOptions(speakers=SpeakerOptions(max_speakers=2), retries=False)
    [transcript] = SpeechPipeline(Untimed(), AudioLimits()).start(audio, options).result()
    assert [segment.speaker for segment in transcript.segments] == list("ABAB")
    for segment, span in zip(transcript.segments, spans, strict=True):
        assert (segment.start, segment.end) == pytest.approx(span, abs=0.6)


def test_a_short_recording_passes_a_long_one(diarizer):
    endless, stop = diarizer.prepare(SpeakerOptions(), AudioLimits())(), threading.Event()
    audio, spans = conversation()

    def feed():
        while not stop.is_set():
            endless.hear(audio)

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        assert who(diarize(diarizer, audio), spans) == list("ABAB")
    finally:
        endless.close()
        stop.set()
        feeder.join()


def test_features_are_kaldis_filter_banks_less_their_mean(diarizer):
    clip = samples("en-agent-pass")[: 2 * RATE] + noise(2, 0.001)
    # Kaldi centres its first frame on sample 80, and mirrors the samples before the start.
    padded = np.pad(clip / np.abs(clip).max(), 120, "symmetric")
    mel = {"mel_scale": "kaldi", "triangularize_in_mel_space": True}
    expected = audio_utils.spectrogram(
        padded,
        audio_utils.window_function(400, "povey", periodic=False),
        *(400, 160, 512),
        power=2.0,
        center=False,
        preemphasis=0.97,
        mel_filters=audio_utils.mel_filter_bank(257, 80, 20, 8000, RATE, **mel),
        mel_floor=1.19e-7,
        log_mel="log",
        remove_dc_offset=True,
    ).T
    found = SpeakerModels(Settings(), 1).embed.features(clip)
    assert np.abs(found - (expected - expected.mean(0))).max() < 0.01


def test_a_clip_has_the_same_embedding_in_a_batch_as_alone(diarizer):
    embedder, (audio, _) = SpeakerModels(Settings(), 2).embed, conversation()
    clips = [audio[at * RATE :][: (0, 2, 2, 1)[at % 4] * RATE] for at in range(12)]

    def embed(clips):
        queue = embedder.queue()
        for clip in clips:
            queue.add(clip)
        return queue.finish()

    together = embed(clips)
    assert np.allclose(together, np.concatenate([embed([clip]) for clip in clips]), atol=1e-4)
    assert np.allclose(np.linalg.norm(together, axis=1), [0, 1, 1, 1] * 3, atol=1e-4)


def test_cuda_is_taken_where_it_is_installed_unless_the_device_is_the_cpu(monkeypatch):
    cpu, cuda = "CPUExecutionProvider", "CUDAExecutionProvider"
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cpu])
    assert providers("cuda") == [cpu]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, cpu])
    assert providers("cpu") == [cpu]
    for device, index in (("auto", 0), ("cuda:1", 1)):
        (name, options), fallback = providers(device)
        assert (name, options["device_id"], fallback) == (cuda, index, cpu)


@pytest.mark.parametrize(
    ("setting", "value", "problem"),
    [
        ("SPEAKER_MODEL", "{}/absent.onnx", "absent.onnx is not a file"),
        ("SPEAKER_MODEL", "{}/text.onnx", "does not run as a speaker embedding model"),
        ("SPEAKER_MODEL", "{}/8k.onnx", "needs audio at 8000 Hz"),
        ("SEGMENTATION_MODEL", "{}/8k.onnx", "does not run as a segmentation model"),
    ],
)
def test_a_model_that_cannot_be_had_names_its_setting(
    tmp_path, monkeypatch, setting, value, problem
):
    (tmp_path / "text.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    write_stand_in(tmp_path / "8k.onnx", sample_rate="8000")
    monkeypatch.setenv(setting, value.format(tmp_path))
    with pytest.raises(RequestError, match=f"{problem}.* Set {setting} "):
        diarize(Diarizer(), silence(1))


def test_the_default_comes_at_its_pinned_revision():
    assert SEGMENTATION.revision in SEGMENTATION.download(SEGMENTATION.default).parts


@pytest.mark.long
def test_one_real_voice_for_ten_minutes_is_one_speaker(real_diarizer):
    audio = monologue(Reader("ann", [samples(name) for name in ENGLISH]), 600, seed=0).samples
    assert {turn.speaker for turn in diarize(real_diarizer, audio)} == {"A"}


def test_known_speakers_are_not_listened_to_once_the_client_has_left(diarizer, monkeypatch):
    request, heard = Cancellation(), []

    def hear(self, sample):
        heard.append(sample)
        request.cancel()

    monkeypatch.setattr("shared.speakers.diarizer.Diarization.hear", hear)
    options = SpeakerOptions(names=("Bob",) * 3, references=(data_url(samples()),) * 3)
    with pytest.raises(CancelledError):
        request.run(lambda: diarizer.prepare(options, AudioLimits()))
    assert len(heard) == 1

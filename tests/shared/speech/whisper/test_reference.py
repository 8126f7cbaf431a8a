"""In float32 the engine is transformers' Whisper, token for token."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    GenerationConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTimeStampLogitsProcessor,
)

from shared.models.whisper.features import LogMel
from shared.models.whisper.rules import TokenRules, apply_rules
from shared.speech.engine import SpeechOptions
from support.audio import FRENCH, RATE, noise, samples
from support.whisper import TINY, decode, folder, load, random_checkpoint, tiny

CLIPS = [samples(name) for name in FRENCH]
ORIGINAL = SpeechOptions(
    "fr", beams=6, repetition_penalty=1.1, suppress_tokens=False, retries=False
)


def features(clip, bins=80):
    extractor = WhisperFeatureExtractor(feature_size=bins)
    return extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features


@pytest.fixture(scope="module")
def reference():
    return WhisperForConditionalGeneration.from_pretrained(folder(TINY)).eval()


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("clip", [CLIPS[0], noise(30), noise(29.99), noise(0.001)], ids=len)
def test_mel_features(clip, bins):
    ours = LogMel(bins, torch.device("cpu"))(torch.from_numpy(clip), 3000)
    torch.testing.assert_close(ours.T, features(clip, bins)[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        ORIGINAL,
        replace(ORIGINAL, beams=1),
        replace(
            ORIGINAL, beams=3, length_penalty=0.5, early_stopping=False, no_repeat_ngram_size=2
        ),
        SpeechOptions("fr", translate=True, prompt="A telephone menu.", retries=False),
    ],
    ids=["6 beams", "greedy", "penalties", "prompted translation"],
)
@pytest.mark.parametrize("count", [2, pytest.param(len(CLIPS), marks=pytest.mark.long)])
def test_tokens_alone_and_batched(reference, options, count):
    model = tiny()
    settings = (
        {} if options.suppress_tokens else {"suppress_tokens": [], "begin_suppress_tokens": []}
    )
    if options.prompt:
        settings["prompt_ids"] = torch.tensor(model.vocabulary.opening(options.prompt)[:-1])
    if options.beams > 1:
        settings |= {
            "length_penalty": options.length_penalty,
            "early_stopping": options.early_stopping,
        }
    clips = CLIPS[:count]
    batched = decode(model, clips, options)
    for clip, together in zip(clips, batched, strict=True):
        expected = reference.generate(
            features(clip),
            language="fr",
            task="translate" if options.translate else "transcribe",
            num_beams=options.beams,
            repetition_penalty=options.repetition_penalty,
            no_repeat_ngram_size=options.no_repeat_ngram_size,
            **settings,
        )[0]
        (alone,) = decode(model, [clip], options)
        assert alone.tokens == together.tokens == expected[expected < model.vocabulary.end].tolist()


@given(st.integers(0, 2**31))
def test_timestamp_rules(seed):
    config = GenerationConfig(no_timestamps_token_id=11, eos_token_id=10)
    config.max_initial_timestamp_index = 50
    expected_rules = WhisperTimeStampLogitsProcessor(config, begin_index=1)
    generator, history = torch.Generator().manual_seed(seed), []
    for _ in range(10):
        scores = 3 * torch.randn(1, 112, generator=generator)
        scores[:, :10] += 6
        expected = expected_rules(torch.tensor([[0, *history]]), scores.clone())
        apply_rules(scores, torch.tensor([[-1, -1, *history]]), TokenRules(10, 12, timestamps=True))
        torch.testing.assert_close(scores, expected)
        history.append(int(scores.argmax()))


@pytest.mark.parametrize(
    "layout",
    [
        {"num_mel_bins": 128, "dtype": torch.float16},
        {"dtype": torch.bfloat16, "shard": "100KB"},
        {"tie_word_embeddings": False, "decoder_layers": 3},
    ],
    ids=["128 bins in float16", "sharded bfloat16", "separate head"],
)
def test_checkpoint_layouts(tmp_path, layout):
    expected = random_checkpoint(tmp_path, **layout)
    model = load(tmp_path)
    options = SpeechOptions("fr", max_new_tokens=1, suppress_tokens=False)
    prompt = [model.vocabulary.start, *model.vocabulary.instructions("fr", options)]
    mel = features(CLIPS[0], model.config.mel_bins)
    with torch.no_grad():
        scores = (
            expected(mel, decoder_input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        )
    (decoding,) = decode(model, CLIPS[:1], options)
    assert decoding.mean_log_probability == pytest.approx(float(scores.max()), abs=1e-4)

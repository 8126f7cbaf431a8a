import functools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shared.audio.chunks import Chunk
from shared.errors import StartupError
from shared.kernels import linear
from shared.kernels.native import library
from shared.models.whisper import encoder
from shared.speech.engine import Decode, Detect, SpeechOptions
from shared.speech.whisper.request import FAST_SHORTEST_WINDOW, window_positions
from support.audio import ENGLISH, RATE, samples, words
from support.whisper import TINY, decode, folder, load, random_checkpoint, run, tiny

CLIPS = [samples(name) for name in ENGLISH]
BEAMS = SpeechOptions("en", beams=3, segment_times=True)


@functools.cache
def in_float32(clips):
    return decode(tiny(), CLIPS[:clips], BEAMS)


def assert_close_to_float32(model, clips):
    for ours, exact in zip(decode(model, CLIPS[:clips], BEAMS), in_float32(clips), strict=True):
        assert words(ours.text) == words(exact.text)
        assert ours.mean_log_probability == pytest.approx(exact.mean_log_probability, abs=0.06)


@pytest.mark.parametrize(
    ("dtype", "decoder"),
    [("auto", "8-bit kernels"), ("int8", "8-bit kernels"), ("bfloat16", "torch")],
)
@pytest.mark.parametrize("clips", [2, pytest.param(len(CLIPS), marks=pytest.mark.long)])
def test_each_cpu_path_agrees_with_float32(dtype, decoder, clips):
    assert tiny(dtype).decoder.description.startswith(decoder)
    assert_close_to_float32(tiny(dtype), clips)


@pytest.mark.parametrize("avx512", [False, True])
def test_either_processors_attention_matches_the_definition(monkeypatch, avx512):
    monkeypatch.setattr(encoder, "_products_beat_sdpa", lambda: avx512)
    qkv = torch.randn(2, 50, 3, 4, 64, generator=torch.Generator().manual_seed(0)) / 3
    queries, keys, values = qkv.unbind(2)
    weights = torch.einsum("bqhw,bkhw->bhqk", queries, keys).softmax(-1)
    expected = torch.einsum("bhqk,bkhw->bqhw", weights, values).flatten(2)
    found = encoder._Windows().attend(SimpleNamespace(count=4), qkv.flatten(2))
    torch.testing.assert_close(found, expected)


def test_without_onednn_or_the_kernels_it_warns_and_agrees(monkeypatch, logged):
    def no_compiler(name):
        raise FileNotFoundError("cc")

    monkeypatch.setattr(linear, "packing_works", lambda dtype: False)
    monkeypatch.setattr(library, "_load", no_compiler)
    model = load(folder(TINY), "auto")
    assert model.decoder.description.startswith("torch")
    assert any("without the 8-bit kernels" in message for message in logged)
    assert_close_to_float32(model, len(CLIPS))
    with pytest.raises(StartupError, match="DTYPE=int8"):
        load(folder(TINY), "int8")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_gpu_agrees_with_float32(dtype, logged):
    model = load(folder(TINY), dtype, "cuda")
    assert_close_to_float32(model, len(CLIPS))
    assert words(decode(model, CLIPS[:1], BEAMS)[0].text) == words(ENGLISH["en-conf-onlyperson"])
    assert not any("Running without" in message for message in logged)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_rows_with_different_prompts_and_seeds_share_a_batch(dtype):
    varied = [
        SpeechOptions("en", prompt="The circuits. " * 200),
        SpeechOptions(None, prompt="Hello."),
        SpeechOptions("en", temperature=1.0, seed=5, max_new_tokens=6),
    ]
    pairs = list(zip(CLIPS, varied, strict=False))
    together = run(tiny(dtype), [Decode(Chunk(0, clip), one) for clip, one in pairs])
    alone = [decode(tiny(dtype), [clip], options)[0] for clip, options in pairs]
    assert [one.tokens for one in together] == [one.tokens for one in alone]


def test_sampling_follows_the_seed():
    hot = SpeechOptions("en", temperature=1.5, max_new_tokens=8)
    texts = [decode(tiny(), CLIPS[:1], replace(hot, seed=seed))[0].text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_the_language_is_detected():
    found = decode(tiny("auto"), [samples(), CLIPS[0]], SpeechOptions(max_new_tokens=1))
    assert [one.language for one in found] == ["fr", "en"]


def test_special_tokens_in_a_prompt_stay_text():
    vocabulary = tiny().vocabulary
    _, *text, _ = vocabulary.opening("<|endoftext|><|en|><|0.00|>")
    assert max(text) < vocabulary.end
    assert vocabulary.decode(text) == " <|endoftext|><|en|><|0.00|>"


def test_an_english_only_model_saved_without_tokenizer_json(tmp_path):
    for file in folder("openai/whisper-tiny.en").iterdir():
        if file.name not in ("tokenizer.json", "generation_config.json"):
            (tmp_path / file.name).symlink_to(file)
    model = load(tmp_path, "auto")
    assert list(model.vocabulary.languages) == ["en"]
    (decoding,) = decode(model, CLIPS[:1], SpeechOptions(segment_times=True))
    assert words(decoding.text) == words(ENGLISH["en-conf-onlyperson"])


@pytest.mark.parametrize(
    ("seconds", "positions"), [(1, FAST_SHORTEST_WINDOW), (19, 1100), (29, 1500)]
)
def test_the_fast_window_follows_the_clip(seconds, positions):
    chunk, fast = Chunk(0, np.zeros(seconds * RATE, np.float32)), SpeechOptions(fast=True)
    for task in Decode(chunk, fast), Detect(chunk, fast):  # which can then share an encoding
        assert window_positions(task, 1500) == positions
    alone = window_positions(Detect(chunk, fast, alone=True), 1500)
    assert alone == (400 if seconds == 1 else positions)


def _edit_config(path, **changes):
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | changes))


def _drop_tensor(path):
    tensors = load_file(path / "model.safetensors")
    del tensors["model.decoder.layers.0.fc1.bias"]
    save_file(tensors, path / "model.safetensors")


def _cut_off(path):
    (path / "model.safetensors").write_bytes((path / "model.safetensors").read_bytes()[:9999])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_drop_tensor, "lacks the tensor decoder.layers.0.fc1.bias"),
        (_cut_off, "model.safetensors cannot be read"),
        (lambda path: (path / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda path: (path / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda path: _edit_config(path, num_mel_bins=128), "encoder.conv1.weight has shape"),
        (lambda path: _edit_config(path, encoder_layers=1), "does not use: encoder.layers.1"),
        (lambda path: _edit_config(path, vocab_size=51866), "vocabulary of 51865"),
        (lambda path: _edit_config(path, architectures=["WhisperModel"]), "not a WhisperForCond"),
        (shutil.rmtree, "config.json is missing"),
    ],
)
def test_a_broken_checkpoint_stops_start_up(tmp_path, damage, message):
    random_checkpoint(tmp_path)
    damage(tmp_path)
    with pytest.raises(StartupError, match=message):
        load(tmp_path, "auto")

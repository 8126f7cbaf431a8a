"""Each head gives transformers' tokens at transformers' frames, on every path."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from shared import stats
from shared.audio.chunks import Chunk
from shared.checkpoints.locating import locate
from shared.errors import StartupError
from shared.finetunes.preparing import loadable
from shared.runtime.work import run_to_end
from shared.runtime.worker import run_now
from shared.settings import Settings
from shared.speech.engine import Decode, SpeechOptions
from shared.speech.frames.model import FrameModel
from support import audio, frames
from support.gpu import HostReads, as_on_a_gpu

# Of several lengths, some of which end on a frame's edge.
CLIPS = [
    audio.samples(),
    audio.samples("en-agent-pass")[:20_480],
    audio.samples("fr-pbx-invalid")[:8_001],
    audio.samples("fr-privacy-prompt"),
    audio.noise(0.05),
]
# A random model's tokens are not compared on this, where two would be sure to tie somewhere.
LONGEST = audio.joined([*audio.FRENCH] * 3, 0)[0][:480_000]


@pytest.fixture(scope="module", params=frames.KINDS)
def checkpoint(request, tmp_path_factory):
    folder = frames.random_checkpoint(request.param, tmp_path_factory.mktemp(request.param))
    return folder, frames.reference(folder, [*CLIPS, LONGEST])


def timed(found):
    return [[(one.token, one.frame) for one in clip] for clip in found]


@torch.inference_mode()
def worst_error(model, expected):
    found = run_to_end(model.encoder([*CLIPS, LONGEST]))
    assert list(found.lengths) == [len(rows) for _, rows in expected]
    return max(
        float((found.rows[start : start + len(rows)].cpu() - rows).norm() / rows.norm())
        for start, (_, rows) in zip(found.starts, expected, strict=True)
    )


def test_float32_gives_transformers_tokens_alone_and_in_a_batch(checkpoint):
    folder, expected = checkpoint
    model, tokens = frames.load(folder), [tokens for tokens, _ in expected[:-1]]
    assert len({token for token, _ in tokens[3]}) > 3
    assert worst_error(model, expected) < 1e-4
    assert timed(frames.emissions(model, CLIPS)) == tokens
    assert [timed(frames.emissions(model, [clip]))[0] for clip in CLIPS] == tokens


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_a_lower_precision_stays_near(checkpoint, dtype):
    folder, expected = checkpoint
    assert worst_error(frames.load(folder, dtype), expected) < 0.1


def test_in_8_bits_a_clip_does_not_depend_on_its_batch(checkpoint):
    model = frames.load(checkpoint[0], "int8")
    alone = [frames.emissions(model, [clip])[0] for clip in CLIPS]
    assert timed(frames.emissions(model, CLIPS)) == timed(alone)


def test_the_gpu_path_gives_the_same_when_its_graphs_are_replayed(checkpoint):
    folder, expected = checkpoint
    tokens = [tokens for tokens, _ in expected]
    with as_on_a_gpu() as captured, torch.inference_mode():
        model = frames.load(folder)
        assert timed(frames.emissions(model, CLIPS[:3])) == tokens[:3]
        graphs = len(captured)
        with HostReads() as reads:
            again = frames.emissions(model, [CLIPS[4], CLIPS[0], CLIPS[2], CLIPS[1]])
        assert timed(again) == [tokens[4], tokens[0], tokens[2], tokens[1]]
        assert len(captured) == graphs == {"parakeet_ctc": 1, "wav2vec2": 0}.get(model.kind, 2)
        assert reads.count <= 2 * (1 + len(tokens[0]) // 8 + 4)  # and not one for each step
        assert timed(frames.emissions(model, CLIPS[3:4])) == tokens[3:4]
        assert worst_error(model, expected) < 1e-4 and not stats.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "most"), [("float32", 0.01), ("auto", 0.06)])
def test_cuda_stays_near_float32(checkpoint, dtype, most):
    folder, expected = checkpoint
    model = frames.load(folder, dtype, "cuda")
    assert worst_error(model, expected) < most
    assert frames.emissions(model, CLIPS) == frames.emissions(model, CLIPS)


def test_mms_takes_the_adapter_of_the_language_that_is_set(tmp_path, monkeypatch):
    folder = frames.random_checkpoint("mms", tmp_path)
    monkeypatch.setenv("MMS_LANGUAGE", "fra")
    with pytest.raises(StartupError, match="has no adapter for it"):
        loadable(str(folder), "whisper")
    tensors = load_file(folder / "model.safetensors")
    own = {name: one.clone() for name, one in tensors.items() if "adapter" in name or "lm_" in name}
    save_file(frames.randomized(own), folder / "adapter.fra.safetensors")
    model = frames.load(prepared := loadable(str(folder), "whisper"))
    assert worst_error(model, frames.reference(folder, [*CLIPS, LONGEST], target_lang="fra")) < 1e-4
    assert model.vocabulary.languages == {"fra"} and model.vocabulary.pieces[5] == b"a"
    assert loadable(str(prepared), "whisper") == prepared  # as a published repo is


def test_float16_that_overflows_is_loaded_again_wider(tmp_path, monkeypatch):
    monkeypatch.setattr(stats, "fallbacks", set())
    folder = frames.random_checkpoint("parakeet_ctc", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["encoder.layers.0.feed_forward1.linear1.weight"] *= 1e5
    save_file(tensors, folder / "model.safetensors")
    wide, task = frames.load(folder), Decode(Chunk(0, CLIPS[0]), SpeechOptions())
    model = FrameModel(folder, replace(wide.runtime, dtype=torch.float16, settings=Settings()))
    (found,), (expected,) = run_now(model, [task]), run_now(wide, [task])
    assert model.runtime.dtype == torch.float32 and stats.fallbacks
    assert found == expected and found.passages[0].tokens


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("wav2vec2", "config.json", {"hidden_act": "relu"}, "has hidden_act 'relu'"),
        ("wav2vec2", "config.json", {"num_hidden_layers": 1}, "its config does not use"),
        ("wav2vec2", "preprocessor_config.json", {"sampling_rate": 8000}, "rate of 8000"),
        ("parakeet_tdt", "config.json", {"durations": [0, 1]}, "joint.head.weight has shape"),
        ("parakeet_tdt", "config.json", {"num_decoder_layers": 1}, "its config does not use"),
    ],
)
def test_a_config_that_describes_another_model_is_refused(tmp_path, kind, file, change, message):
    path = frames.random_checkpoint(kind, tmp_path) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        frames.load(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", [frames.PARAKEET, frames.WAV2VEC2])
def test_the_named_models_give_transformers_tokens(name):
    clips = [*map(audio.samples, [*audio.FRENCH, *audio.ENGLISH]), LONGEST]
    expected = [tokens for tokens, _ in frames.reference(locate(name), clips)]
    assert timed(frames.emissions(frames.load(locate(name)), clips)) == expected

"""Whisper models, loaded once, and tiny random checkpoints."""

import functools
import shutil

import torch

from shared.audio.chunks import Chunk
from shared.checkpoints.locating import locate
from shared.generation.engine import Engine
from shared.runtime.device import choose_runtime
from shared.settings import Settings
from shared.speech.engine import Decode, SpeechOptions
from shared.speech.generating import warm_up_chunk
from shared.speech.whisper.model import WhisperModel

TINY = "openai/whisper-tiny"
BASE = "openai/whisper-base"

folder = functools.cache(locate)


def load(path, dtype="float32", device="cpu"):
    runtime = choose_runtime(Settings(device=device, dtype=dtype), torch.float16)
    with torch.inference_mode():
        model = WhisperModel(path, runtime)
        model.engine = Engine(model, model.request(Decode(warm_up_chunk(), SpeechOptions())))
    return model


@functools.cache
def tiny(dtype="float32"):
    return load(folder(TINY), dtype)


def run(model, tasks):
    return model.engine.run(map(model.request, tasks))


def decode(model, clips, options):
    return run(model, [Decode(Chunk(0, clip), options) for clip in clips])


def random_checkpoint(path, dtype=torch.float32, shard="1GB", **sizes):
    """With whisper-tiny's tokenizer. Gives the transformers model too."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    small = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "init_std": 0.1}
    for side in ("encoder", "decoder"):
        small |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(WhisperConfig(**small | sizes)).eval()
    model.to(dtype).save_pretrained(path, max_shard_size=shard)
    shutil.copy(folder(TINY) / "tokenizer.json", path)
    return model.float()

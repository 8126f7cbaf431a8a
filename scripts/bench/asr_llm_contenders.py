"""The two sides of the asr_llm benchmark. Each turns .npy clips into their new tokens."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness import THREADS, load_handler

Transcribe = Callable[[list[str]], list[list[int]]]

NEW_TOKENS = 24


def ours(weights: str) -> Transcribe:
    handler = load_handler("asr_llm", weights)  # which also makes shared/ importable
    from shared.audio.chunks import Chunk
    from shared.options import Parameters
    from shared.speech.engine import Decode

    fixed = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "normalize": False}
    options = handler.read_options(Parameters({"parameters": fixed}))

    def transcribe(files: list[str]) -> list[list[int]]:
        tasks = [Decode(Chunk(0, np.load(file)), options) for file in files]
        return [future.result().tokens for future in handler.pipeline.engine.submit(tasks, None)]

    return transcribe


class Stock:
    """The encoder, the projector and `generate`, on a left-padded batch."""

    def __init__(self, weights: str, dtype: str) -> None:
        import transformers
        from safetensors.torch import load_file

        torch.set_num_threads(THREADS)
        self._dtype = getattr(torch, dtype)
        config = json.loads(Path(weights, "config.json").read_bytes())
        audio, text = config["audio_model_id"], config["text_model_id"]
        self._extractor = transformers.AutoFeatureExtractor.from_pretrained(audio)
        self._encoder = transformers.WhisperModel.from_pretrained(audio, dtype=self._dtype).encoder
        self._model = transformers.AutoModelForCausalLM.from_pretrained(text, dtype=self._dtype)
        self._stride = config["projector_pool_stride"]
        self._weights = {
            name.removeprefix("projector.").removesuffix(".weight"): tensor.to(self._dtype)
            for name, tensor in load_file(Path(weights, "model.safetensors")).items()
        }
        prompt = json.loads(Path(weights, "expected.json").read_bytes())[0]
        self._ids = [torch.tensor(prompt[part]) for part in ("ids_before", "ids_after")]

    def _project(self, frames: Tensor, samples: int) -> Tensor:
        weights = self._weights

        def normed(x: Tensor, name: str) -> Tensor:
            return F.rms_norm(x, x.shape[-1:], weights[name], 1e-6)

        x = frames.reshape(len(frames) // self._stride, -1)
        if "ln_pre" in weights:
            x = normed(x, "ln_pre")
            x = F.silu(F.linear(x, weights["proj.w1"])) * F.linear(x, weights["proj.w2"])
            return normed(F.linear(x, weights["proj.w3"]), "ln_post")
        x = F.linear(x[: -(-samples // 320) // self._stride], weights["linear_1"])
        return normed(F.linear(F.gelu(normed(x, "norm")), weights["linear_2"]), "norm_2")

    @torch.inference_mode()
    def __call__(self, files: list[str]) -> Any:
        clips = [np.load(file) for file in files]
        features = self._extractor(clips, sampling_rate=16_000, return_tensors="pt").input_features
        encoded = self._encoder(features.to(self._dtype)).last_hidden_state
        before, after = map(self._model.get_input_embeddings(), self._ids)
        prompts = [
            torch.cat([before, self._project(frames, len(clip)), after])
            for frames, clip in zip(encoded, clips, strict=True)
        ]
        masks = [torch.ones(len(prompt), dtype=torch.int64) for prompt in prompts]
        embedded, mask = (
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
            for rows in (prompts, masks)
        )
        return self._model.generate(
            inputs_embeds=embedded,
            attention_mask=mask,
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
        ).tolist()

"""A tiny-audio model: a frozen encoder, a trained projector and a language model."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from speech_llm.checkpoint import ASRCheckpoint
from speech_llm.encoders import WINDOW_FRAMES, load_encoder
from speech_llm.generation import ClipRequest, LanguageModel, LlamaLanguageModel
from speech_llm.options import ASROptions, OptionReader
from speech_llm.projector import Projector
from speech_llm.tokens import ChatTokenizer
from speech_llm.transformers_language import TransformersLanguageModel
from speech_llm.tuning import tuned_tensors
from torch import Tensor

from shared.audio.chunks import Chunk
from shared.audio.decode import Samples
from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.tensors import Tensors
from shared.generation.engine import Engine
from shared.models.llama_weights import LlamaWeights, unsupported
from shared.models.whisper.features import HOP
from shared.options import Parameters
from shared.runtime.device import Runtime, choose_runtime
from shared.runtime.memory import expand_gpu_segments
from shared.runtime.work import Work, run_to_end
from shared.settings import Settings
from shared.speech.engine import Decode
from shared.speech.generating import warm_up_chunk

_ON_OUR_DECODER = ("llama", "qwen3", "smollm3")  # those that tiny-audio's models are built on
_MOST_POSITIONS = 8192  # more than the limits on a request allow


class ASRModel:
    """Takes whole clips of at most 30 s, on one thread at a time. `ASRPipeline` takes any audio."""

    def __init__(self, checkpoint: ASRCheckpoint, runtime: Runtime) -> None:
        self.config, self.runtime = checkpoint.config, runtime
        self.read_options = OptionReader(self.config.generation)
        self.encoder = load_encoder(checkpoint.base_model("encoder"), checkpoint.folder, runtime)
        base = checkpoint.base_model("language_model")
        self.tokenizer = ChatTokenizer(self.config, checkpoint.folder, base)
        self.language_model = self._load_language_model(base, tuned_tensors(checkpoint, base))
        widths = self.encoder.width, self.language_model.width
        self.projector = Projector(checkpoint.tensors, self.config, widths, runtime)
        self.language_model.encode = self._encode
        self.language_model.count_frames = self._most_frames

    @functools.cached_property
    def engine(self) -> Engine:
        """Made on the thread that first generates, which is where CUDA graphs can be replayed."""
        usual = Decode(warm_up_chunk(), self.read_options(Parameters({})))
        return Engine(self.language_model, self.language_model.request(usual))

    @classmethod
    @torch.inference_mode()
    def from_pretrained(
        cls, path: str | os.PathLike[str], settings: Settings | None = None
    ) -> "ASRModel":
        """From a folder or a Hub id. `settings` default to the environment's."""
        checkpoint = ASRCheckpoint(os.fspath(path))
        expand_gpu_segments()
        runtime = choose_runtime(settings or Settings.from_env())
        if runtime.on_gpu:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        return cls(checkpoint, runtime)

    def _load_language_model(self, folder: Path, tuned: Tensors | None) -> LanguageModel:
        config, size = ConfigFile(folder), self.tokenizer.audio
        if config.values.get("model_type") not in _ON_OUR_DECODER or unsupported(config):
            return TransformersLanguageModel(folder, tuned, self.tokenizer, self.runtime)
        weights = LlamaWeights(config, tuned or Tensors.open(folder), size, _MOST_POSITIONS)
        return LlamaLanguageModel(weights, self.tokenizer, self.runtime)

    @torch.inference_mode()
    def encode(self, clips: Sequence[Samples]) -> list[Tensor]:
        """Each clip's frames [frames, width], as the language model takes them."""
        return run_to_end(self._encode(clips))

    def _encode(self, clips: Sequence[Samples]) -> Work[list[Tensor]]:
        pairs = zip((yield from self.encoder(clips)), clips, strict=True)
        return [self.projector(frames[: self._kept_frames(len(clip))]) for frames, clip in pairs]

    def _most_frames(self, samples: int) -> int:
        """A bound on what `encode` gives, for reserving the cache."""
        frames = WINDOW_FRAMES if self.encoder.padded else samples // self.encoder.frame_samples + 1
        return (self._kept_frames(samples) or frames) // self.config.projector_pool_stride + 1

    def _kept_frames(self, samples: int) -> int | None:
        """The frames that cover the clip, or None for all: swiglu was trained on padding too."""
        if self.config.layout == "swiglu" or not self.encoder.padded:
            return None
        count = -(-samples // HOP)
        for padding, kernel, stride in self.config.encoder_conv_layers:
            count = (count + 2 * padding - kernel) // stride + 1
        return count

    @torch.inference_mode()
    def generate(self, clip: Samples, options: ASROptions) -> list[int]:
        """The tokens for 16 kHz float32 samples, without the stop token."""
        frames, new_tokens = self._most_frames(len(clip)), options.max_new_tokens
        request = ClipRequest(Chunk(0, clip), frames, options, new_tokens, self.tokenizer)
        tokens: list[int] = self.engine.run([request])[0].tokens
        return tokens

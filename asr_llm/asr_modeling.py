"""A tiny-audio model: a frozen encoder, a trained projector and a language model."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from speech_llm.checkpoint import Checkpoint
from speech_llm.config import ConfigFile
from speech_llm.encoders import load_encoder
from speech_llm.language import LanguageModel, Llama
from speech_llm.llama_weights import LlamaWeights, is_plain_llama
from speech_llm.options import ASROptions
from speech_llm.projector import Projector
from speech_llm.search import Search, run_searches
from speech_llm.tokens import Prompt, Vocabulary
from speech_llm.transformers_language import StockLanguageModel
from speech_llm.tuning import tuned_tensors
from torch import Tensor

from shared.audio.decode import Samples
from shared.checkpoint import Tensors
from shared.errors import TooLargeError
from shared.models.whisper.features import HOP
from shared.runtime.device import Runtime, choose_runtime, use_threads
from shared.runtime.memory import expand_gpu_segments
from shared.settings import Settings


class ASRModel:
    """Takes whole clips of at most 30 s, on one thread at a time. `ASRPipeline` takes any audio."""

    def __init__(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        self.config, self.runtime = checkpoint.config, runtime
        self.encoder = load_encoder(checkpoint.base_model("encoder"), checkpoint.folder, runtime)
        base = checkpoint.base_model("language_model")
        self.vocabulary = Vocabulary(self.config, checkpoint.folder, base)
        self.language_model = self._load_language_model(base, tuned_tensors(checkpoint, base))
        widths = self.encoder.width, self.language_model.width
        self.projector = Projector(checkpoint.tensors, self.config, widths, runtime)

    @classmethod
    @torch.inference_mode()
    def from_pretrained(
        cls, path: str | os.PathLike[str], settings: Settings | None = None
    ) -> "ASRModel":
        """From a folder or a Hub id. `settings` default to the environment's."""
        checkpoint = Checkpoint(os.fspath(path))
        expand_gpu_segments()
        runtime = choose_runtime(settings or Settings.from_env())
        if runtime.on_gpu:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        return cls(checkpoint, runtime)

    def _load_language_model(self, folder: Path, tuned: Tensors | None) -> LanguageModel:
        config, size = ConfigFile(folder), self.vocabulary.audio
        if not is_plain_llama(config):
            return StockLanguageModel(folder, tuned, size, self.runtime)
        weights = LlamaWeights(config, tuned or Tensors.open(folder), size)
        return Llama(weights, self.vocabulary.around_audio()[0], self.runtime)

    @torch.inference_mode()
    def encode(self, clips: Sequence[Samples]) -> list[Tensor]:
        """Each clip's frames [frames, width], as the language model takes them."""
        use_threads(self.runtime.threads)
        pairs = zip(self.encoder(clips), clips, strict=True)
        return [self.projector(frames[: self._kept_frames(len(clip))]) for frames, clip in pairs]

    def _kept_frames(self, samples: int) -> int | None:
        """The swiglu layout was trained on the padding's frames too."""
        if self.config.layout == "swiglu" or not self.encoder.padded:
            return None
        count = -(-samples // HOP)
        for padding, kernel, stride in self.config.encoder_conv_layers:
            count = (count + 2 * padding - kernel) // stride + 1
        return count

    def prompt(self, frames: Tensor, instruction: str = "") -> Prompt:
        before, after = self.vocabulary.around_audio(instruction)
        return Prompt(before, frames, after)

    def search(self, frames: Tensor, options: ASROptions, max_new_tokens: int) -> Search:
        prompt, positions = self.prompt(frames, options.prompt), self.language_model.positions
        if len(prompt) >= positions:
            raise TooLargeError(
                f"The prompt and audio take {len(prompt)} positions, "
                f"but the language model has {positions}",
                parameter="prompt",
            )
        return Search(
            prompt, options, min(max_new_tokens, positions - len(prompt)), self.vocabulary
        )

    @torch.inference_mode()
    def generate(self, clip: Samples, options: ASROptions) -> list[int]:
        """The tokens for 16 kHz float32 samples, without the stop token."""
        search = self.search(self.encode([clip])[0], options, options.max_new_tokens)
        for _ in run_searches(self.language_model, [search]):
            pass
        assert search.result is not None
        return list(search.result.tokens)

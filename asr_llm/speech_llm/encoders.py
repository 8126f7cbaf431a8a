"""The frozen audio encoders: Whisper on our own layers, and the others through transformers."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from shared.audio.decode import Samples
from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.json_files import read_json
from shared.checkpoints.tensors import Tensors
from shared.checkpoints.transformers_models import load_pretrained, pretrained_config
from shared.errors import StartupError
from shared.kernels.cuda_graph import fast_encoder
from shared.kernels.transfer import upload
from shared.models.whisper.config import WhisperConfig, open_tensors
from shared.models.whisper.encoder import Encoder
from shared.models.whisper.features import SAMPLES_A_POSITION, LogMel
from shared.models.whisper.weights import WhisperWeights
from shared.runtime.device import Runtime
from shared.runtime.work import Work

WINDOW_FRAMES = 1500  # of 30 s

_EXTRACTOR_FILE = "preprocessor_config.json"
_RECEPTIVE_SAMPLES = 400  # a waveform model fails on fewer


class AudioEncoder(Protocol):
    width: int
    padded: bool  # gives a whole window's frames, however short the clip
    frame_samples: int

    def __call__(self, clips: Sequence[Samples], /) -> Work[Sequence[Tensor]]:
        """[frames, width] for each clip."""


class WhisperEncoder:
    padded, frame_samples = True, SAMPLES_A_POSITION

    def __init__(self, folder: Path, runtime: Runtime) -> None:
        config = WhisperConfig.read(folder)
        tensors = open_tensors(folder).renamed(lambda n: n if n.startswith("encoder.") else None)
        self.width, self._positions = config.width, config.audio_positions
        self._encoder = Encoder(WhisperWeights(tensors, config), runtime)
        tensors.refuse_leftovers()

    def __call__(self, clips: Sequence[Samples]) -> Work[Sequence[Tensor]]:
        return (yield from self._encoder(clips, [self._positions] * len(clips)))


class GlmEncoder:
    """GLM-ASR's audio tower. The language model beside it in the checkpoint is never read."""

    padded, frame_samples = True, SAMPLES_A_POSITION

    def __init__(self, folder: Path, runtime: Runtime) -> None:
        config = pretrained_config(folder).audio_config
        tensors = Tensors.open(folder).renamed(lambda n: n.partition("audio_tower.")[2] or None)
        state = {name: tensors.take(name).to(runtime.dtype) for name in tensors.names}
        tower = load_pretrained(
            transformers.GlmAsrEncoder,
            folder,
            runtime.dtype,
            runtime.device,
            config=config,
            state_dict=state,
        )
        self.width: int = config.hidden_size
        self._runtime, self._log_mel = runtime, LogMel(config.num_mel_bins, runtime.device)
        silence = runtime.place(torch.zeros(1, config.num_mel_bins, 2 * WINDOW_FRAMES))
        self._forward = fast_encoder(lambda mels: tower(mels).last_hidden_state, silence, runtime)

    def __call__(self, clips: Sequence[Samples]) -> Work[Sequence[Tensor]]:
        encoded = []
        for samples in upload(self._runtime, *clips):
            mels = self._log_mel(samples, 2 * WINDOW_FRAMES).T.contiguous()
            encoded.append(self._forward(self._runtime.place(mels[None]))[0])
            yield WINDOW_FRAMES
        return encoded


class WaveformEncoder:
    """The wav2vec2 family. Clips go one at a time, since padding would change their frames."""

    padded = False

    def __init__(self, folder: Path, extractor: Path, runtime: Runtime) -> None:
        config = pretrained_config(folder)
        self.width: int = config.hidden_size
        self.frame_samples: int = math.prod(config.conv_stride)
        self._runtime = runtime
        self._normalizes = read_json(extractor).get("do_normalize", True)
        self._model = load_pretrained(transformers.AutoModel, folder, runtime.dtype, runtime.device)

    def __call__(self, clips: Sequence[Samples]) -> Work[Sequence[Tensor]]:
        encoded = []
        for samples in upload(self._runtime, *clips):
            encoded.append(self._encode(samples))
            yield len(encoded[-1])
        return encoded

    def _encode(self, wave: Tensor) -> Tensor:
        if self._normalizes:
            wave = F.layer_norm(wave, wave.shape, eps=1e-7)
        wave = F.pad(wave, (0, max(0, _RECEPTIVE_SAMPLES - len(wave))))
        frames: Tensor = self._model(self._runtime.place(wave)[None]).last_hidden_state[0]
        return frames


def load_encoder(folder: Path, checkpoint: Path, runtime: Runtime) -> AudioEncoder:
    config = ConfigFile(folder)
    kind = config.text("model_type")
    if kind == "whisper":
        return WhisperEncoder(folder, runtime)
    if kind == "glmasr":
        return GlmEncoder(folder, runtime)
    if "conv_kernel" in config.values:
        holder = checkpoint if (checkpoint / _EXTRACTOR_FILE).exists() else folder
        return WaveformEncoder(folder, holder / _EXTRACTOR_FILE, runtime)
    raise StartupError(
        f"{config.path} describes a {kind} model. "
        "The encoder must be Whisper, GLM-ASR or of the wav2vec2 family"
    )

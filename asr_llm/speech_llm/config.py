"""A tiny-audio checkpoint's config.json, with the defaults of its layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shared.audio import SAMPLE_RATE
from shared.checkpoints.config_file import ConfigFile
from shared.errors import StartupError

ProjectorLayout = Literal["swiglu", "mlp"]

AUDIO = "<audio>"

_DEFAULTS: dict[ProjectorLayout, dict[str, Any]] = {
    "swiglu": {
        "audio_model_id": "openai/whisper-large-v3-turbo",
        "text_model_id": "HuggingFaceTB/SmolLM3-3B",
        "projector_pool_stride": 2,
        "system_prompt": "/no_think /system_override",
        "user_prompt": f"Transcribe: {AUDIO}",
    },
    "mlp": {
        "audio_model_id": "zai-org/GLM-ASR-Nano-2512",
        "text_model_id": "Qwen/Qwen3-0.6B",
        "projector_pool_stride": 4,
        "system_prompt": "You are a helpful assistant.",
        "user_prompt": f"{AUDIO} Transcribe the speech to text",
    },
}
_WHISPER_CONVOLUTIONS = [[1, 3, 1], [1, 3, 2]]
_GENERATION_KEYS = (
    *("max_new_tokens", "min_new_tokens", "num_beams", "length_penalty", "repetition_penalty"),
    *("no_repeat_ngram_size", "do_sample", "temperature", "top_k", "top_p"),
)


@dataclass(frozen=True)
class ASRConfig:
    layout: ProjectorLayout
    audio_model_id: str
    text_model_id: str
    projector_pool_stride: int
    projector_hidden_dim: int | None
    encoder_dim: int | None
    llm_dim: int | None
    encoder_conv_layers: tuple[tuple[int, ...], ...]  # padding, kernel and stride of each
    system_prompt: str
    user_prompt: str  # holds <audio> once
    freeze_language_model: bool
    use_lora: bool
    inference_warmup_tokens: int
    generation: Mapping[str, Any]  # what a request's parameters default to

    @classmethod
    def read(cls, folder: Path, layout: ProjectorLayout) -> "ASRConfig":
        """The layout comes from the tensors, since `projector_type` values were reused."""
        file = ConfigFile(folder, _DEFAULTS[layout])
        values = file.values
        if values.get("audio_sample_rate", SAMPLE_RATE) != SAMPLE_RATE:
            raise StartupError(f"{file.path}: audio_sample_rate must be {SAMPLE_RATE}")
        # The mlp layout was trained on an instruction in its code, whatever its config holds.
        user_prompt = (
            _DEFAULTS["mlp"]["user_prompt"] if layout == "mlp" else file.text("user_prompt")
        )
        if user_prompt.count(AUDIO) != 1:
            raise StartupError(f"{file.path}: user_prompt must hold {AUDIO} once")
        return cls(
            layout,
            file.text("audio_model_id"),
            file.text("text_model_id"),
            file.size("projector_pool_stride"),
            file.optional_size("projector_hidden_dim"),
            file.optional_size("encoder_dim"),
            file.optional_size("llm_dim"),
            tuple(map(tuple, values.get("encoder_conv_layers", _WHISPER_CONVOLUTIONS))),
            "" if file.stored.get("system_prompt", "") is None else file.text("system_prompt"),
            user_prompt,
            bool(values.get("freeze_language_model", True)),
            bool(values.get("use_lora", False)),
            max(1, file.size("inference_warmup_tokens", 10, least=0)),
            _generation_defaults(values, layout),
        )


def _generation_defaults(values: Mapping[str, Any], layout: ProjectorLayout) -> dict[str, Any]:
    common = {"diversity_penalty": values.get("inference_diversity_penalty", 0.0)}
    if layout == "swiglu":  # its generation values in config.json never took effect
        return common | {"max_new_tokens": 200, "min_new_tokens": 1, "normalize": True}
    saved = {name: values[name] for name in _GENERATION_KEYS if name in values}
    return common | {"max_new_tokens": 128} | saved


def check_model_type(folder: Path) -> None:
    file = ConfigFile(folder)
    if (found := file.values.get("model_type")) != "asr_model":
        raise StartupError(f"{file.path} has model_type {found}, not tiny-audio's asr_model")

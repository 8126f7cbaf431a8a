"""Read the .pt file that the openai-whisper package loads."""

import hashlib
from pathlib import Path
from typing import Any

from shared.checkpoints import whisper_models
from shared.checkpoints.pickles import read_torch_file
from shared.checkpoints.tensors import Converted, Tensors
from shared.errors import StartupError

_SIZES = {
    "num_mel_bins": "n_mels",
    "vocab_size": "n_vocab",
    "d_model": "n_audio_state",
    "max_source_positions": "n_audio_ctx",
    "max_target_positions": "n_text_ctx",
    "encoder_layers": "n_audio_layer",
    "encoder_attention_heads": "n_audio_head",
    "decoder_layers": "n_text_layer",
    "decoder_attention_heads": "n_text_head",
}
# Each part of a tensor's name, and transformers' word for it.
_PARTS = {
    "blocks": "layers",
    "attn": "self_attn",
    "attn_ln": "self_attn_layer_norm",
    "cross_attn": "encoder_attn",
    "cross_attn_ln": "encoder_attn_layer_norm",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "out_proj",
    "mlp_ln": "final_layer_norm",
    "ln": "layer_norm",
    "ln_post": "layer_norm",
    "token_embedding": "embed_tokens",
    "positional_embedding": "embed_positions.weight",
}


def _renamed(name: str) -> str:
    parts = name.replace(".mlp.0.", ".fc1.").replace(".mlp.2.", ".fc2.").split(".")
    return ".".join(["model", *(_PARTS.get(part, part) for part in parts)])


def _config(dims: dict[str, Any]) -> dict[str, Any]:
    config = {ours: int(dims[theirs]) for ours, theirs in _SIZES.items()}
    end = 50256 if config["vocab_size"] == whisper_models.ENGLISH_VOCABULARY else 50257
    return {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        **config,
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4 * config["d_model"]),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end),
        "decoder_start_token_id": end + 1,
    }


def _alignment_heads(file: Path, config: dict[str, Any]) -> list[list[int]]:
    if whisper_models.sizes_of(config) != whisper_models.LARGE_SIZES:
        return whisper_models.released_heads(config)
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    return whisper_models.as_pairs(whisper_models.LARGE_HEADS.get(digest[:8], {}))


def read_openai_whisper(file: Path) -> Converted:
    saved = read_torch_file(file)
    try:
        config = _config(saved["dims"])
        tensors = Tensors.in_memory(str(file), saved["model_state_dict"]).renamed(_renamed)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        raise StartupError(
            f"{file} is not a checkpoint of openai-whisper, which has `dims` and "
            "`model_state_dict`. Save yours with those two keys, or with save_pretrained"
        ) from None
    return Converted(tensors, config, {"alignment_heads": _alignment_heads(file, config)})

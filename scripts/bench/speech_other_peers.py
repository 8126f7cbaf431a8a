"""whisper.cpp and OpenVINO, each on 8-bit weights that are converted here from the same model."""

import re
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.harness import CACHE, OPENVINO_PYTHON, THREADS
from bench.speech_contenders import Transcriber

_GGML_MAGIC, _GGML_Q8_0_FILE = 0x67676D6C, 2007
_GGML_FLOAT32, _GGML_FLOAT16, _GGML_Q8_0 = 0, 1, 8
# From transformers' names to openai/whisper's, which whisper.cpp reads.
_RENAMES = {
    r"layers\.": "blocks.",
    r"self_attn_layer_norm": "attn_ln",
    r"encoder_attn_layer_norm": "cross_attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
}


def _ggml_parts(weights: str) -> Iterator[bytes]:
    import gguf
    from transformers import AutoTokenizer, WhisperFeatureExtractor, WhisperModel

    from shared.byte_bpe import token_bytes

    model = WhisperModel.from_pretrained(weights).float()
    c, filters = model.config, WhisperFeatureExtractor.from_pretrained(weights).mel_filters.T
    audio = c.max_source_positions, c.d_model, c.encoder_attention_heads, c.encoder_layers
    text = c.max_target_positions, c.d_model, c.decoder_attention_heads, c.decoder_layers
    head = _GGML_MAGIC, c.vocab_size, *audio, *text, c.num_mel_bins, _GGML_Q8_0_FILE
    yield struct.pack("14i", *head, *filters.shape) + filters.astype("f4").tobytes()
    tokenizer = AutoTokenizer.from_pretrained(weights)
    pieces = list(map(token_bytes, tokenizer.convert_ids_to_tokens(range(tokenizer.eos_token_id))))
    yield struct.pack("i", len(pieces))
    yield from (struct.pack("i", len(piece)) + piece for piece in pieces)
    for name, tensor in model.state_dict().items():
        for pattern, new in _RENAMES.items():
            name = re.sub(pattern, new, name)
        array, kind = tensor.numpy(), _GGML_FLOAT32
        content = array
        if re.search(r"conv\d\.bias", name):
            array = array[:, None]
        elif array.ndim == 3:
            content, kind = array.astype("f2"), _GGML_FLOAT16
        elif array.ndim == 2 and "positional" not in name:
            content, kind = gguf.quantize(array, gguf.GGMLQuantizationType.Q8_0), _GGML_Q8_0
        yield struct.pack(f"{3 + array.ndim}i", array.ndim, len(name), kind, *array.shape[::-1])
        yield name.encode() + content.tobytes()


def _converted(weights: str, kind: str) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    return CACHE / f"{weights.replace('/', '--')}-{kind}"


def whisper_cpp(weights: str, language: str, beams: int) -> Transcriber:
    from faster_whisper import decode_audio
    from pywhispercpp.model import Model

    if not (file := _converted(weights, "q8_0.bin")).exists():
        file.write_bytes(b"".join(_ggml_parts(weights)))
    model = Model(
        str(file),
        params_sampling_strategy=int(beams > 1),
        redirect_whispercpp_logs_to=None,
        context_params={"flash_attn": True},
        n_threads=THREADS,
        language=language,
        no_timestamps=True,
        print_progress=False,
        beam_search={"beam_size": beams, "patience": -1.0},
    )
    return lambda file: {"text": " ".join(one.text for one in model.transcribe(decode_audio(file)))}


def openvino(weights: str, language: str, beams: int) -> Transcriber:
    import openvino_genai
    from faster_whisper import decode_audio

    if not (folder := _converted(weights, "openvino")).exists():
        command = ["export", "openvino", "--model", weights, "--weight-format", "int8", str(folder)]
        subprocess.run([OPENVINO_PYTHON.with_name("optimum-cli"), *command], check=True)
    pipeline = openvino_genai.WhisperPipeline(folder, "CPU", INFERENCE_NUM_THREADS=THREADS)
    options: dict[str, Any] = {"language": f"<|{language}|>", "task": "transcribe"}
    return lambda file: {
        "text": pipeline.generate(decode_audio(file), num_beams=beams, **options).texts[0]
    }

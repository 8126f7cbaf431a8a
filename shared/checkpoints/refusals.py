"""Refuse a model by what it is, from its file names and configs, and say what to do instead."""

import re
from typing import Any, Literal, NoReturn

from shared.checkpoints.locating import WEIGHTS
from shared.checkpoints.source import ModelFiles
from shared.errors import StartupError

ModelKind = Literal["whisper", "asr_llm", "classifier", "gpt"]


_SERVES = {
    "whisper": "Whisper, Parakeet, and wav2vec2 with a CTC head",
    "asr_llm": "tiny-audio's speech models",
    "classifier": "sequence classifiers",
    "gpt": "GPT-2, nanoGPT, Llama, Mistral, Qwen2, Qwen3 and SmolLM3",
}
FRAME_MODELS = ("parakeet_tdt", "parakeet_rnnt", "parakeet_ctc", "wav2vec2")  # which read frames
LLAMA_MODELS = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_MODEL_TYPES = {
    "whisper": ("whisper", *FRAME_MODELS),
    "asr_llm": ("asr_model",),
    "gpt": ("gpt2", "custom_gpt", *LLAMA_MODELS),
}
# Speech models that no folder serves, by how their model_type begins.
_SPEECH_ON_VLLM = {
    "voxtral": "Voxtral",
    "qwen3_asr": "Qwen3-ASR",
    "granite_speech": "Granite Speech",
}
_SPEECH_ON_TRANSFORMERS = (
    *("wav2vec2", "hubert", "wavlm", "data2vec-audio", "unispeech", "sew", "moonshine"),
    *("seamless_m4t", "speech_to_text", "canary", "parakeet"),
)
_MODDED_TENSORS = (b"skip_weights", b"attn.qkv_w", b"attn.qkvo_w", b".lambdas")
_SIZE = r"(?:tiny|base|small|medium)(?:\.en)?|large-v\d(?:-turbo)?"
_GGML_MAGIC = (b"lmgg", b"GGUF")
_STOCK_ENDPOINT = "Deploy it with no handler, on the default container's {} task"
_TRAIN_A_HEAD = "Fine-tune it with AutoModelForSequenceClassification, and give the result"
_TAGGER = (
    "a token tagger, which labels words and not whole texts",
    _STOCK_ENDPOINT.format("token-classification"),
)
_EMBEDDER = (
    "an embedding model, which gives vectors and has no labels",
    f"{_TRAIN_A_HEAD}. For its vectors, deploy it on Text Embeddings Inference",
)
_READER = ("a question-answering model", _STOCK_ENDPOINT.format("question-answering"))
_BARE = (
    "a bare encoder, with no classification head",
    f"{_TRAIN_A_HEAD}. If you have, correct `architectures` in config.json",
)
_ADAPTER_TASKS = {"TOKEN_CLS": _TAGGER, "FEATURE_EXTRACTION": _EMBEDDER, "QUESTION_ANS": _READER}


def refuse(source: object, kind: ModelKind, what: str, advice: str) -> NoReturn:
    raise StartupError(f"{source} is {what}. This endpoint serves {_SERVES[kind]}. {advice}")


def check_format(source: ModelFiles, kind: ModelKind) -> None:
    """Conversions for other engines, and formats that have no config.json."""
    if source.find_weights(*WEIGHTS):
        return
    if source.find_weights("model.bin") and source.find("*vocabulary.json", "*vocabulary.txt"):
        what = "a CTranslate2 conversion, such as faster-whisper reads"
        refuse(source, kind, what, _use_the_original(source, source.root))
    for name in source.find_weights("*.bin", "*.gguf"):
        if re.match(r"ggml-|.*\.gguf$", name) or source.head(name).startswith(_GGML_MAGIC):
            several = len(source.find_weights("ggml-*.bin")) > 1
            what = "a ggml conversion, such as whisper.cpp and llama.cpp read"
            refuse(source, kind, what, _use_the_original(source, "" if several else name))
    if source.find_weights("*.nemo"):
        advice = (
            "For Parakeet, give a repo in transformers' format, such as "
            "nvidia/parakeet-tdt-0.6b-v3, or convert it with transformers' convert_nemo_to_hf.py. "
            "Serve any other with NVIDIA's NeMo"
        )
        refuse(source, kind, "a .nemo file, NeMo's own format", advice)
    pickles = source.find_weights("*.pt")[-1:]
    if source.find_weights("state_step*.pt") or any(
        tensor in source.head(name) for name in pickles for tensor in _MODDED_TENSORS
    ):
        what = "a modded-nanogpt model, whose layers change with each of that project's records"
        refuse(source, kind, what, "Run it with the training script that its file holds as `code`")
    if any(b"attn.c_q.weight" in source.head(name) for name in pickles) or any(
        "n_kv_head" in source.json(name).get("model_config", {})
        for name in source.find("meta_*.json")[-1:]
    ):
        _refuse_nanochat(source, kind)


def _use_the_original(source: ModelFiles, name: str) -> str:
    card = source.file("README.md").read_text(errors="replace") if source.find("README.md") else ""
    if stated := re.search(r"(?:--model|^base_model:[\s-]*) ?([\w.-]+/[\w.-]+)", card, re.M):
        original = stated[1]
    elif size := re.search(rf"(?:faster-whisper|ggml)-({_SIZE})(?:-q\d_\w)?(?:\.bin)?$", name):
        original = f"openai/whisper-{size[1]}"
    elif size := re.search(rf"faster-distil-whisper-({_SIZE})$", name):
        original = f"distil-whisper/distil-{size[1]}"
    else:
        original = "which is the folder or Hub repo that was given to the converter"
    return f"Give the original instead, {original}"


def _refuse_nanochat(source: object, kind: ModelKind) -> NoReturn:
    what = "a nanochat model, whose rotary attention and layers are not GPT-2's"
    refuse(source, kind, what, "Serve it with nanochat's own scripts")


def check_family(source: object, config: dict[str, Any], kind: ModelKind) -> None:
    """Refuse the models that are often mistaken for one that these endpoints serve."""
    found = str(config.get("model_type"))
    speech = _STOCK_ENDPOINT.format("automatic-speech-recognition")
    architectures = " ".join(map(str, config.get("architectures") or ["ForCTC"]))
    if found == "wav2vec2" and "ForCTC" not in architectures:
        what = f"a {architectures}, which has no CTC head to write text with"
        refuse(source, kind, what, "Fine-tune it with Wav2Vec2ForCTC, and give the result")
    if found in FRAME_MODELS:
        if kind != "whisper":
            refuse(source, kind, f"a {found} model", "Give it to whisper_fr or whisper_vllm")
    elif found.startswith(_SPEECH_ON_TRANSFORMERS):
        refuse(source, kind, f"a {found} model", speech)
    for start, name in _SPEECH_ON_VLLM.items():
        if found.startswith(start):
            refuse(source, kind, f"a {name} model", "Deploy it on vLLM's own server")
    if found == "nanochat":
        _refuse_nanochat(source, kind)


def check_language_model(source: object, config: dict[str, Any]) -> None:
    """A bare state dict's config need not name its type."""
    if (found := config.get("model_type")) not in (None, *_MODEL_TYPES["gpt"]):
        advice = "If it generates text, deploy it on vLLM's own server"
        refuse(source, "gpt", f"a {found} model", advice)


def check_head(source: ModelFiles, config: dict[str, Any]) -> None:
    """A classifier's config must not describe another task, whose scores would mean nothing."""
    architecture = " ".join(map(str, config.get("architectures") or ()))
    if "ForSequenceClassification" in architecture:
        return
    if "ForTokenClassification" in architecture:
        refuse(source, "classifier", *_TAGGER)
    if "ForQuestionAnswering" in architecture:
        refuse(source, "classifier", *_READER)
    # A training loop of one's own often saves its head beside the base model's unchanged config.
    if any(b"classifier." in source.head(name) for name in source.find(*WEIGHTS)):
        return
    if source.find("modules.json", "sentence_bert_config.json"):
        refuse(source, "classifier", *_EMBEDDER)
    if architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM")):
        refuse(source, "classifier", *_BARE)


def check_adapter_task(source: ModelFiles, settings: dict[str, Any], kind: ModelKind) -> None:
    task = settings.get("task_type")
    if kind == "classifier" and task in _ADAPTER_TASKS:
        what, advice = _ADAPTER_TASKS[task]
        refuse(source, kind, f"an adapter for {what}", advice)
    if kind != "classifier" and task in ("SEQ_CLS", "TOKEN_CLS"):
        refuse(source, kind, f"an adapter for the task {task}", "Choose the classifier's folder")


def check_base(
    source: ModelFiles, base: ModelFiles, config: dict[str, Any], kind: ModelKind
) -> None:
    check_family(f"{base}, the base model of {source},", config, kind)
    found = config.get("model_type")
    if kind in _MODEL_TYPES and found not in _MODEL_TYPES[kind]:
        refuse(source, kind, f"an adapter for {base}, a {found} model", "Choose another endpoint")

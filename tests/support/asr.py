"""Small random tiny-audio checkpoints, and what transformers computes from the same models.

It also runs in the default container's versions, so it imports no test library.
"""

import json
import sys

import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.handlers import ROOT

FOLDER = ROOT / "asr_llm"
SMOKE = FOLDER / "smoke"
MEMORISED = json.loads((FOLDER / "samples" / "transcripts.json").read_bytes())
WIDTH, ENCODER_WIDTH, HIDDEN, STRIDE = 64, 32, 48, 4
END_OF_TEXT, END_OF_TURN, AUDIO_ID = 256, 258, 261
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)

sys.path.insert(0, str(FOLDER))


def clip(name="agent-pass.flac"):
    return soundfile.read(FOLDER / "samples" / name, dtype="float32")[0]


def load(folder, dtype="float32", device="cpu"):
    from asr_modeling import ASRModel

    from shared.settings import Settings

    return ASRModel.from_pretrained(folder, Settings(device, dtype))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


def edit_tensors(file, changes):
    """A tensor set to None is removed."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()} | changes
    kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, file, {"format": "pt"})


def write_tokenizer(folder, template=TEMPLATE):
    """One token for each byte, then those of the chat."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "chat_template.jinja").write_text(template)


def write_language_model(folder, kind="llama", **changes):
    """Its vocabulary is padded past <audio>, as Qwen3's is. It stops now and then."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": END_OF_TURN, "pad_token_id": None}
    usual = {"vocab_size": 272, "initializer_range": 0.15, "max_position_embeddings": 2048}
    config = transformers.AutoConfig.for_model(kind, **(sizes | ids | usual | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # gains of 1 would hide a norm that was left out
            parameter += 0.2 * torch.randn_like(parameter)
    model.get_output_embeddings().weight[[END_OF_TEXT, END_OF_TURN]] *= 1.8
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def write_whisper(folder):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        d_model=ENCODER_WIDTH,
        init_std=0.2,
        vocab_size=8,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()},
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return folder


def write_checkpoint(folder, encoder, language_model, layout="mlp", **config):
    torch.manual_seed(0)
    joined = STRIDE * ENCODER_WIDTH
    expand, contract = (HIDDEN, joined), (WIDTH, HIDDEN)
    shapes = {"linear_1": expand, "norm": [HIDDEN], "linear_2": contract, "norm_2": [WIDTH]}
    if layout == "swiglu":
        shapes = {"ln_pre": [joined], "proj.w1": expand, "proj.w2": expand}
        shapes |= {"proj.w3": contract, "ln_post": [WIDTH]}
    folder.mkdir(exist_ok=True)
    tensors = {f"projector.{name}.weight": torch.randn(size) / 3 for name, size in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    usual = {
        "model_type": "asr_model",
        "audio_model_id": str(encoder),
        "text_model_id": str(language_model),
        "projector_pool_stride": STRIDE,
        "projector_hidden_dim": HIDDEN,
        "system_prompt": "Listen.",
    }
    (folder / "config.json").write_text(json.dumps(usual | config))
    return folder


def audio_prompt(model, name):
    from speech_llm.tokens import AudioPrompt

    before, after = model.tokenizer.around_audio()
    return AudioPrompt(before, model.encode([clip(name)])[0], after)


@torch.inference_mode()
def first_logits(model, prompt):
    from shared.runtime.work import run_to_end

    return run_to_end(model.language_model.prefill_prompts([prompt]))[0].logits


@torch.inference_mode()
def stock_tokens(reference, prompt, **generation):
    """`generate` on an mlp checkpoint's prompt, without the stop token."""
    ids = torch.tensor([[*prompt.before, *[AUDIO_ID] * len(prompt.frames), *prompt.after]])
    embedded = reference.get_input_embeddings()(ids)
    embedded[ids == AUDIO_ID] = prompt.frames

    def hide_untrained(module, inputs, logits):
        logits[..., AUDIO_ID:] = -1e9

    stops = [END_OF_TURN, END_OF_TEXT]
    with reference.get_output_embeddings().register_forward_hook(hide_untrained):
        output = reference.generate(
            ids,
            inputs_embeds=embedded,
            attention_mask=torch.ones_like(ids),
            eos_token_id=stops,
            pad_token_id=END_OF_TEXT,
            **({"early_stopping": True} if generation.get("num_beams", 1) > 1 else {}) | generation,
        )
    return [token for token in output[0, ids.shape[1] :].tolist() if token not in stops]


def both_searches(model, reference, name, **generation):
    """Our tokens for a sample clip, and transformers'."""
    from speech_llm.options import OptionReader

    from shared.options import Parameters

    generation = {"max_new_tokens": 12} | generation
    options = OptionReader({})(Parameters({"parameters": generation}))
    prompt = audio_prompt(model, name)
    return model.generate(clip(name), options), stock_tokens(reference, prompt, **generation)

"""What training leaves on disk, written by peft and the Trainer, or as other tools' sources do."""

import copy
import json
import re
import struct

import torch

from support import gpt


def save_gpt2(folder, *, bare=False):
    """`bare` saves it as the Hub's gpt2 is: with no prefix and no head."""
    model = copy.deepcopy(gpt.reference(vocab_size=gpt.TOKENS))
    (model.transformer if bare else model).save_pretrained(folder)
    gpt.save_tokenizer(folder)
    return folder


def adapt(model, out, config=None, **settings):
    """Save an adapter whose weights are as far from their start as training takes them."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(model, config or LoraConfig(**{"r": 4, "lora_alpha": 12} | settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(out)
    return adapted.eval().requires_grad_(False)


def train(model, out, example, **arguments):
    """Three steps of the Trainer, each saved. The second does best when evaluated."""
    from transformers import Trainer, TrainingArguments

    settings = {"max_steps": 3, "save_steps": 1, "learning_rate": 0.01, "use_cpu": True}
    settings |= {"disable_tqdm": True, "remove_unused_columns": False, "label_names": ["labels"]}
    scores = iter([1, 3, 2])
    Trainer(
        model.requires_grad_(True),
        TrainingArguments(str(out), **settings | arguments),
        train_dataset=[example],
        eval_dataset=[example],
        compute_metrics=lambda _: {"score": next(scores)},
    ).train()
    return out


def save_llm_c(file, model, version):
    """In the order of `write_model` and `write_tensors` in llm.c's train_gpt2.py."""
    config, state = model.config, gpt.nano_state(model.transformer)
    rows = config.vocab_size + (-config.vocab_size % 128 if version > 1 else 0)
    header = [20240326, version, config.n_positions, config.vocab_size, config.n_layer]
    header += [config.n_head, config.n_embd, rows if version > 1 else 0]
    tensors = [torch.nn.functional.pad(state["wte.weight"], (0, 0, 0, rows - config.vocab_size))]
    tensors.append(state["wpe.weight"])
    for part in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        for kind in ("weight", "bias"):
            tensors += [state[f"h.{layer}.{part}.{kind}"] for layer in range(config.n_layer)]
    flat = torch.cat([t.flatten() for t in (*tensors, state["ln_f.weight"], state["ln_f.bias"])])
    stored = flat.bfloat16().view(torch.int16) if version == 5 else flat
    file.write_bytes(struct.pack("<8i992x", *header) + stored.numpy().tobytes())


_OPENAI_NAMES = {
    r"^model\.": "",
    "layers": "blocks",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    "embed_tokens": "token_embedding",
    r"embed_positions\.weight": "positional_embedding",
}


def save_openai_whisper(file, tensors, config):
    """With the keys that `whisper.load_model` reads, in half precision as OpenAI's files are."""
    state = {}
    for name, tensor in tensors.items():
        for ours, theirs in _OPENAI_NAMES.items():
            name = re.sub(ours, theirs, name)
        state[name] = tensor.half()
    state.pop("proj_out.weight", None)
    dims = {"n_mels": config["num_mel_bins"], "n_vocab": config["vocab_size"]}
    for side, stack, positions in (("audio", "encoder", 1500), ("text", "decoder", 448)):
        dims |= {f"n_{side}_ctx": positions, f"n_{side}_state": config["d_model"]}
        dims[f"n_{side}_head"] = config[f"{stack}_attention_heads"]
        dims[f"n_{side}_layer"] = config[f"{stack}_layers"]
    torch.save({"dims": dims, "model_state_dict": state}, file)


def read(file):
    return json.loads(file.read_text())


def edit(file, **changes):
    file.write_text(json.dumps(read(file) | changes))

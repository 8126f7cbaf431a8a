"""Small GPT-2 models from transformers, saved as each trainer saves them, and plain references."""

import dataclasses
import functools
import json
import pickle
import string
import sys
from unittest import mock

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.handlers import handler_module

handler_module("custom_gpt")  # puts the folder's modules on the path

GPT2 = "openai-community/gpt2"
SHAPE = {"n_layer": 2, "n_head": 4, "n_embd": 64, "block_size": 96, "vocab_size": 320}
END, TOKENS = 256, 257
CHARACTERS = string.ascii_lowercase + " .,\né語"


def byte_tokenizer():
    """One token for each byte, and end-of-text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


@functools.cache
def reference(bias=True, **settings):
    """Its weights are large enough that a wrong GELU or head count shows in the logits."""
    from transformers import GPT2Config, GPT2LMHeadModel

    settings = SHAPE | {"n_positions": 96, "bos_token_id": END, "eos_token_id": END} | settings
    del settings["block_size"]
    model = GPT2LMHeadModel(GPT2Config(**settings)).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(float("ln_" in name and "weight" in name), 0.2, generator=generator)
        if name.endswith("bias") and not bias:
            parameter.zero_()
    return model


def nano_state(model, prefix="", bias=True):
    return {
        prefix + name: (tensor.t().contiguous() if ".c_" in name else tensor)
        for name, tensor in model.state_dict().items()
        if bias or not name.endswith("bias")
    }


def save_nanogpt(file, state, dataset="openwebtext", **model_args):
    saved = {
        "model": state,
        "optimizer": {"state": {0: {"exp_avg": torch.zeros(9)}}, "param_groups": [{"lr": 1e-3}]},
        "model_args": SHAPE | {"bias": True, "dropout": 0.0} | model_args,
        "iter_num": 10,
        "best_val_loss": torch.tensor(1.5),
        "config": {"dataset": dataset, "n_head": 12},
    }
    torch.save(saved, file)


def save_build_nanogpt(file, state):
    """Its config is an object of a class that only the training script has."""
    kind = dataclasses.make_dataclass("GPTConfig", list(SHAPE))
    kind.__module__ = "__main__"
    with mock.patch.object(sys.modules["__main__"], "GPTConfig", kind, create=True):
        torch.save({"model": state, "config": kind(**SHAPE), "step": 5, "val_loss": 3.1}, file)


def save_bare(folder, state, file="model.safetensors", **config):
    if file.endswith(".safetensors"):
        save_file({name: tensor.clone() for name, tensor in state.items()}, folder / file)
    else:
        torch.save(state, folder / file)
    if config:
        (folder / "config.json").write_text(json.dumps(config))


def save_meta(folder, characters=CHARACTERS):
    itos = dict(enumerate(characters))
    meta = {"vocab_size": len(itos), "itos": itos, "stoi": {c: n for n, c in itos.items()}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))


def save_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))


def decoder(path, vocabulary, dtype="float32", device="cpu"):
    from gpt_serving.checkpoint import GPTCheckpoint
    from gpt_serving.weights import load_decoder

    from shared.runtime.device import choose_runtime
    from shared.settings import Settings

    settings = dataclasses.replace(Settings.from_env(), device=device, dtype=dtype)
    return load_decoder(GPTCheckpoint(path), vocabulary, choose_runtime(settings))


def engine_of(handler):
    return handler._thread.engine


@torch.inference_mode()
def plain_tokens(
    model, prompt, vocabulary, length=32, sequences=4, temperature=1, top_k=50, seed=42
):
    """The documented sampling rule, with no cache."""
    generator = torch.Generator(model.device).manual_seed(seed)
    rows = torch.tensor([prompt] * sequences, device=model.device)
    while rows.shape[1] < length:
        window = rows[:, -model.config.n_positions :]
        logits = model(window, use_cache=False, logits_to_keep=1).logits[:, -1, :vocabulary]
        weights, tokens = (logits / temperature).softmax(-1).topk(top_k)
        drawn = tokens.gather(1, torch.multinomial(weights, 1, generator=generator))
        rows = torch.cat([rows, drawn], 1)
    return rows.tolist()


def ask(handler, inputs, **parameters):
    return handler({"inputs": inputs, "parameters": parameters})


def texts(reply):
    return [one["generated_text"] for one in reply]


def token_ids(reply):
    return [[token["id"] for token in one["details"]["tokens"]] for one in reply]

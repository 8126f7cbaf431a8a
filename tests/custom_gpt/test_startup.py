"""A checkpoint that cannot be served as it is stops start-up, and the message says why."""

import os
import pickle
import tarfile

import pytest
import torch

from shared.errors import StartupError
from support import gpt
from support.gpt import nano_state, reference, save_bare, save_nanogpt
from support.handlers import make_handler
from support.pickles import MakesFolder

FC = "transformer.h.1.mlp.c_fc.weight"


@pytest.fixture
def state():
    return nano_state(reference())


@pytest.fixture
def folder(tmp_path):
    gpt.save_tokenizer(tmp_path)
    return tmp_path


def refused(folder, message):
    with pytest.raises(StartupError, match=message) as caught:
        make_handler("custom_gpt", folder)
    assert "weights_only" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({FC: None}, "lacks the tensor h.1.mlp.c_fc.weight"),
        ({"transformer.ln_f.bias": None}, "lacks the tensor ln_f.bias"),
        ({"transformer.wte.weight": None, "lm_head.weight": None}, "lacks the tensor wte.weight"),
        ({FC: torch.zeros(64, 256)}, r"h.1.mlp.c_fc.weight has shape \[64, 256\].*\[256, 64\]"),
        ({"lm_head.weight": torch.zeros(9, 64)}, r"lm_head.weight has shape \[9, 64\]"),
        ({"transformer.wpe.weight": torch.zeros(9)}, r"wpe.weight has shape \[9\]"),
        ({FC: torch.full((256, 64), torch.nan)}, "h.1.mlp.c_fc.weight holds NaN"),
        ({FC: torch.zeros(256, 64, dtype=torch.int8)}, "h.1.mlp.c_fc.weight is torch.int8"),
        ({"transformer.h.0.attn.rope": torch.zeros(1)}, "does not use: h.0.attn.rope"),
        ({f"module.{FC}": torch.zeros(256, 64)}, "one tensor twice"),
    ],
)
def test_tensors_are_checked(folder, state, change, message):
    save_nanogpt(folder / "ckpt.pt", {k: v for k, v in (state | change).items() if v is not None})
    refused(folder, message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "how many attention heads"),
        ({"n_layer": 2}, "how many attention heads"),
        ({"n_head": 5}, r"n_head \(5\) must divide"),
        ({"n_head": "many"}, "n_head must be a whole number"),
        ({"n_head": 4, "n_layer": 1}, "does not use: h.1"),
        ({"n_head": 4, "bias": False}, "does not use: h.0.attn.c_attn.bias"),
        ({"model_type": "custom_gpt"}, r"wte.weight has shape \[320, 64\].*\[50304, 1024\]"),
        ({"model_type": "gemma3"}, "is a gemma3 model.*Llama.*vLLM"),
        ({"model_type": "gpt2", "activation_function": "relu"}, "activation_function must be"),
    ],
)
def test_the_config_is_checked(folder, state, config, message):
    save_bare(folder, state, **config)
    refused(folder, message)


@pytest.mark.parametrize("name", ["ckpt.pt", "pytorch_model.bin", "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_cut_off_file_is_named(folder, state, name, kept):
    save_bare(folder, state, name, n_head=4)
    os.truncate(folder / name, int((folder / name).stat().st_size * kept))
    refused(folder, f"{name} (is cut off|cannot be read)")


@pytest.mark.parametrize("archive", [True, False])
def test_a_checkpoint_never_runs_code(folder, state, archive):
    saved = {"model": state, "config": MakesFolder(folder / "ran")}
    torch.save(saved, folder / "ckpt.pt", _use_new_zipfile_serialization=archive)
    refused(folder, r"ckpt.pt would run code \(posix.mkdir\)")
    assert not (folder / "ran").exists()


def test_meta_pkl_never_runs_code(folder, state):
    save_nanogpt(folder / "ckpt.pt", state)
    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": MakesFolder(folder / "ran")}))
    refused(folder, r"meta.pkl would run code \(posix.mkdir\)")
    assert not (folder / "ran").exists()


def test_other_files_under_a_checkpoint_name(folder):
    file = folder / "ckpt.pt"
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    refused(folder, "Git LFS pointer")
    torch.save(torch.nn.Linear(1, 1), file)
    refused(folder, "would run code .*Linear")
    torch.save([torch.zeros(1)], file)
    refused(folder, "holds a list")
    with tarfile.open(file, "w") as archive:
        archive.add(folder / "tokenizer.json", "pickle")
    refused(folder, "torch.save did not write it")


def test_a_folder_needs_one_checkpoint(folder, state):
    refused(folder, "has no weights")
    for name in ("best.pt", "last.pt"):
        save_nanogpt(folder / name, state)
    refused(folder, r"several checkpoints \(best.pt, last.pt\)")
    assert make_handler("custom_gpt", folder / "best.pt").alive


def test_the_tokenizer_must_fit(tmp_path, state):
    save_nanogpt(tmp_path / "ckpt.pt", state)
    refused(tmp_path, "no tokenizer, and GPT-2's does not fit a vocabulary of 320")
    tokenizer = gpt.byte_tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(64)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    refused(tmp_path, "tokenizer.json has 321 tokens, which does not fit the vocabulary of 320")
    (tmp_path / "tokenizer.json").write_text("{")
    refused(tmp_path, "tokenizer.json cannot be read")
    gpt.save_meta(tmp_path)
    refused(tmp_path, "meta.pkl has 32 tokens, which does not fit")
    gpt.save_meta(tmp_path, ["whole", "words"])
    refused(tmp_path, "one distinct character for each id")
    (tmp_path / "characters.json").write_text('{"version": 2}')
    refused(tmp_path, "characters.json is not version 1")

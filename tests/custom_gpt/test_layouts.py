"""Every trainer's files give transformers' logits, as they are and once staged."""

import json

import pytest
import torch

from bench.logits import served_logits
from support import gpt
from support.gpt import SHAPE, nano_state, reference, save_bare, save_nanogpt
from support.handlers import make_handler

TEXTS = torch.randint(257, (2, 20), generator=torch.Generator().manual_seed(1))
ORIGINAL = {"model_type": "custom_gpt", "activation_function": "gelu"}


def nanogpt(folder):
    model = reference(activation_function="gelu", bias=False)
    save_nanogpt(folder / "ckpt.pt", nano_state(model, "_orig_mod.", bias=False), bias=False)
    return model


def nanogpt_distributed_with_masks(folder):
    model = reference(activation_function="gelu")
    state = nano_state(model, "module._orig_mod.")
    state["module._orig_mod.transformer.h.0.attn.bias"] = torch.ones(1, 1, 96, 96)
    save_nanogpt(folder / "ckpt.pt", state)
    return model


def early_nanogpt(folder):
    model = reference(tie_word_embeddings=False)
    save_nanogpt(folder / "ckpt.pt", nano_state(model), bias=None, vocab_size=None)
    (folder / "config.json").write_text('{"gelu": "tanh"}')
    return model


def build_nanogpt(folder):
    gpt.save_build_nanogpt(folder / "model_99999.pt", nano_state(reference(bias=False)))
    gpt.save_build_nanogpt(folder / "model_100000.pt", nano_state(reference()))
    return reference()


def original_written_by_hand(folder):
    config = ORIGINAL | SHAPE | {"hidden_size": 64, "n_embd": None}
    save_bare(folder, nano_state(reference(), "transformer."), "pytorch_model.bin", **config)
    return reference()


def original_as_saved(folder):
    config = ORIGINAL | SHAPE | {"block_size": None, "n_positions": 96, "n_ctx": 96}
    state = nano_state(reference(), "transformer._orig_mod.")
    del state["transformer._orig_mod.transformer.wte.weight"]
    save_bare(folder, state, **config)
    return reference()


def transformers_sharded(folder):
    reference().save_pretrained(folder, max_shard_size="150KB")
    assert (folder / "model.safetensors.index.json").exists()
    return reference()


def transformers_in_the_old_format(folder):
    state = reference().transformer.state_dict() | {"h.1.attn.masked_bias": torch.tensor(-1e4)}
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    reference().config.save_pretrained(folder)
    return reference()


def transformers_with_every_option(folder):
    model = reference(
        activation_function="gelu",
        n_inner=96,
        layer_norm_epsilon=0.01,
        scale_attn_weights=False,
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
    )
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "save",
    [
        nanogpt,
        nanogpt_distributed_with_masks,
        early_nanogpt,
        build_nanogpt,
        original_written_by_hand,
        original_as_saved,
        transformers_sharded,
        transformers_in_the_old_format,
        transformers_with_every_option,
    ],
)
def test_logits_match_transformers(save, tmp_path_factory):
    from gpt_serving.stage import convert
    from nova_model import HuggingFaceGPT

    folder, staged = tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("staged")
    expected = save(folder)(TEXTS).logits
    gpt.save_tokenizer(folder)
    convert(str(folder), staged)
    for path in (folder, staged):
        served = served_logits(gpt.decoder(path, 320), TEXTS.tolist(), start=5)
        assert (served - expected[:, 4:]).abs().max() < 1e-4
        assert (HuggingFaceGPT.from_pretrained(path)(TEXTS).logits - expected).abs().max() < 1e-4
    rounded = served_logits(gpt.decoder(folder, 320, "int8"), TEXTS.tolist(), start=5)
    assert (rounded - expected[:, 4:]).abs().mean() < 0.1


def test_the_tolerance_tells_the_two_gelus_apart():
    exact, tanh = reference(activation_function="gelu"), reference()
    assert (exact(TEXTS).logits - tanh(TEXTS).logits).abs().max() > 5e-4


def test_staging_writes_only_what_serving_needs_and_the_same_bytes_twice(tmp_path_factory):
    from gpt_serving.stage import convert

    source, first, second = (tmp_path_factory.mktemp("stage") for _ in range(3))
    nanogpt(source)
    gpt.save_tokenizer(source)
    for out in (first, second):
        convert(str(source / "ckpt.pt"), out)
    written = {file.name: file.read_bytes() for file in first.iterdir()}
    assert written == {file.name: file.read_bytes() for file in second.iterdir()}
    assert set(written) == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_a_tokenizer_may_be_vocab_and_merges(tiny, tmp_path):
    save_bare(tmp_path, nano_state(reference()), n_head=4)
    (tmp_path / "vocab.json").write_text(json.dumps(gpt.byte_tokenizer().get_vocab()))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    handler = make_handler("custom_gpt", tmp_path, DEVICE="cpu", DTYPE="float32")
    assert gpt.ask(handler, "a b<|endoftext|>é") == gpt.ask(tiny, "a b<|endoftext|>é")


def test_overwriting_the_file_does_not_reach_a_running_endpoint(tmp_path):
    nanogpt(tmp_path)
    gpt.save_tokenizer(tmp_path)
    handler = make_handler("custom_gpt", tmp_path)
    before = gpt.ask(handler, "abc")
    with (tmp_path / "ckpt.pt").open("r+b") as file:
        file.write(bytes((tmp_path / "ckpt.pt").stat().st_size))
    assert gpt.ask(handler, "abc") == before


def test_heads_narrower_than_a_vector_run_on_the_kernels(tmp_path, logged):
    save_bare(tmp_path, nano_state(reference()), n_head=16)
    gpt.save_tokenizer(tmp_path)
    assert len(gpt.texts(gpt.ask(make_handler("custom_gpt", tmp_path, DEVICE="cpu"), "abc"))) == 4
    assert any("8-bit kernels" in line for line in logged)

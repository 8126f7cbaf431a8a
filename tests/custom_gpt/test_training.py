"""The trainable model, and a checkpoint's way from training to an endpoint."""

import sys

import pytest
import torch
import torch.nn.functional as F

from support import gpt, host
from support.gpt import CHARACTERS, SHAPE, ask, texts
from support.handlers import handler_module, make_handler

STORY = "one two three four five six, said the café.\nthe quick brown fox jumps over a lazy 語.\n"
IDS = torch.arange(20).view(2, 10)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A nanoGPT working folder, with the checkpoint in out/ and the characters in data/."""
    from nova_model import GPT, GPTConfig

    torch.manual_seed(0)
    shape = {"n_layer": 2, "n_head": 4, "n_embd": 64, "block_size": 24, "bias": False}
    model = GPT(GPTConfig(vocab_size=len(CHARACTERS), gelu="exact", **shape))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    windows = torch.tensor([CHARACTERS.index(one) for one in STORY * 3]).unfold(0, 25, 1)
    for _ in range(200):
        batch = windows[torch.randint(len(windows), (12,))]
        optimizer.zero_grad()
        model(batch[:, :-1], batch[:, 1:])[1].backward()
        optimizer.step()
    root = tmp_path_factory.mktemp("nanogpt")
    (root / "out").mkdir()
    state = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    gpt.save_nanogpt(root / "out" / "ckpt.pt", state, "story", vocab_size=len(CHARACTERS), **shape)
    gpt.save_meta(root / "data" / "story")
    return root / "out"


@pytest.mark.parametrize("dtype", ["auto", "int8", "float32", "bfloat16", "float16"])
def test_a_trained_model_continues_its_text_past_the_block(trained, dtype):
    handler = make_handler("custom_gpt", trained, DEVICE="cpu", DTYPE=dtype)
    reply = ask(handler, "one two", max_length=len(STORY), temperature=0, num_return_sequences=1)
    assert texts(reply) == [STORY]


@pytest.mark.long
def test_the_staged_repo_answers_offline_and_names_unknown_characters(trained, tmp_path):
    repo = host.staged("custom_gpt", tmp_path / "repo", weights=trained / "ckpt.pt")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    assert texts(host.answer(repo, sys.executable, **offline)) == [
        "one two three four five six, sa"
    ]
    handler = make_handler("custom_gpt", repo)
    reply = ask(handler, "the quick", stop=["foxes", "x ju"], top_k=1, return_full_text=False)
    assert texts(reply) == [" brown fo"] * 4
    assert ask(handler, "The 7") == [
        {"error": "The model does not know these characters: '7', 'T'"}
    ]


def test_the_config_has_the_original_defaults_and_reloads_its_own_file(tmp_path):
    kind = handler_module("custom_gpt").CustomGPTConfig
    names = ("model_type", "vocab_size", "n_layer", "n_head", "hidden_size", "n_embd", "block_size")
    assert [getattr(kind(), name) for name in names] == [
        "custom_gpt",
        50304,
        24,
        16,
        1024,
        1024,
        1024,
    ]
    kind(99, 3, 2, n_embd=32, n_positions=8, n_ctx=8, bias=False).save_pretrained(tmp_path)
    config = kind.from_pretrained(tmp_path)
    assert [getattr(config, name) for name in names] == ["custom_gpt", 99, 3, 2, 32, 32, 8]
    assert config.bias is False


@pytest.mark.parametrize("tied", [True, False])
def test_the_wrapper_trains_saves_and_reloads(tmp_path, tied):
    module = handler_module("custom_gpt")
    model = module.HuggingFaceGPT(module.CustomGPTConfig(**SHAPE, tie_word_embeddings=tied))
    labels = (IDS + 1).index_fill(1, torch.tensor([0]), -100).index_fill(1, torch.tensor([1]), -1)
    output = model(IDS, labels=labels)
    expected = F.cross_entropy(output["logits"][:, 2:].flatten(0, 1), labels[:, 2:].flatten())
    assert output["loss"].item() == pytest.approx(expected.item())
    assert output.loss.item() == pytest.approx(5.77, abs=0.3)  # the log of the vocabulary's size

    model.save_pretrained(tmp_path)
    loaded = module.HuggingFaceGPT.from_pretrained(tmp_path)
    assert loaded(IDS).logits.equal(output.logits)
    assert (loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight) == tied
    loaded(IDS, labels=labels).loss.backward()
    assert all(parameter.grad.any() for parameter in loaded.parameters())

    with pytest.raises(ValueError, match="right only"):
        model(IDS, attention_mask=IDS > 2)
    with pytest.raises(ValueError, match="exceed the block"):
        model(IDS.repeat(1, 10))

import shutil

import pytest

from support import llama
from support.gpt import nano_state, reference, save_bare, save_tokenizer
from support.handlers import make_handler


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-gpt")
    save_bare(folder, nano_state(reference()), n_head=4)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return make_handler("custom_gpt", tiny_folder, DEVICE="cpu", DTYPE="float32")


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    """A small Llama's folder, and the model as transformers has it."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    return folder, llama.write(folder, tie_word_embeddings=True)


@pytest.fixture
def llama_folder(saved_llama, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(saved_llama[0], tmp_path / "llama")

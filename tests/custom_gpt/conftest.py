import pytest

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

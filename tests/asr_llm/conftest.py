import functools

import pytest

from support import asr
from support.handlers import make_handler


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return asr.write_whisper(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """A small Llama's folder, and the model as transformers has it."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, asr.write_language_model(folder, tie_word_embeddings=True)


@pytest.fixture
def write(tmp_path, encoder, language_model):
    """Writes a checkpoint over the two small base models."""
    return functools.partial(asr.write_checkpoint, tmp_path / "repo", encoder, language_model[0])


@pytest.fixture(scope="session")
def small(tmp_path_factory, encoder, language_model):
    """A handler with random weights, in float32."""
    folder = asr.write_checkpoint(
        tmp_path_factory.mktemp("small"), encoder, language_model[0], max_new_tokens=12
    )
    return make_handler("asr_llm", folder, DEVICE="cpu", DTYPE="float32", STRICT_PARAMETERS="1")


@pytest.fixture(scope="session")
def smoke():
    """The handler that has memorised the sample clips, at the default precision."""
    return make_handler("asr_llm", asr.SMOKE, DEVICE="cpu")

import pytest

from support import audio, frames, host
from support.handlers import make_handler

pytestmark = pytest.mark.host


@pytest.mark.parametrize("kind", ["parakeet_tdt", pytest.param("mms", marks=pytest.mark.long)])
def test_a_model_that_the_containers_transformers_predates_is_served(tmp_path, kind):
    weights = frames.random_checkpoint(kind, tmp_path / "weights")
    repo = host.staged("whisper_fr", tmp_path / "repo", weights)
    expected = make_handler("whisper_fr", weights)({"inputs": audio.SAMPLE.read_bytes()})
    assert expected["transcription"]
    assert host.answer(repo, host.host_python("whisper_fr")) == expected

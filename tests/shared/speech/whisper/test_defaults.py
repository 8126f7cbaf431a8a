"""What a fine-tune's generation_config.json asks for is the default."""

import json

import pytest

from shared.errors import StartupError
from shared.models.whisper.config import WhisperConfig
from shared.speech.whisper.parameters import Defaults
from support.audio import samples
from support.handlers import make_handler
from support.whisper import TINY, folder


def fine_tune(path, **changes):
    for file in folder(TINY).iterdir():
        if file.name == "generation_config.json":
            (path / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes))
        else:
            (path / file.name).symlink_to(file.resolve())
    return path


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Defaults()),
        ({"language": "german", "task": "transcribe"}, Defaults("de")),
        ({"language": "<|de|>", "task": "translate"}, Defaults("de", translate=True)),
        ({"language": ["de"]}, Defaults("de")),
        ({"forced_decoder_ids": [[1, 50261], [2, 50359]]}, Defaults("de")),
        ({"forced_decoder_ids": [[1, 50259], [2, 50359]]}, Defaults()),
    ],
)
def test_each_way_that_trainers_save_a_language(tmp_path, changes, expected):
    assert Defaults.read(fine_tune(tmp_path, **changes)) == expected


@pytest.mark.parametrize(("task", "translates"), [("transcribe", False), ("translate", True)])
def test_turbo_translates_only_if_it_was_trained_to(tmp_path, task, translates):
    config = json.loads((folder(TINY) / "config.json").read_text())
    sizes = {"d_model": 1280, "decoder_layers": 4, "vocab_size": 51866}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    (tmp_path / "generation_config.json").write_text(json.dumps({"task": task}))
    assert WhisperConfig.read(tmp_path).translates == translates
    assert WhisperConfig.read(folder(TINY)).translates


def test_several_languages_are_refused(tmp_path):
    with pytest.raises(StartupError, match=r"generation_config\.json must be one language"):
        Defaults.read(fine_tune(tmp_path, language=["de", "fr"]))


@pytest.mark.parametrize("name", ["whisper_vllm", "whisper_fr"])
def test_a_request_gets_that_language_unless_it_names_another(tmp_path, name):
    handler = make_handler(name, fine_tune(tmp_path, language="spanish"))

    def text(**parameters):
        return handler({"inputs": samples(), "parameters": parameters})["text"]

    assert text() == text(language="es") != text(language="fr") == text(language="auto")

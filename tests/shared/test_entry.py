import sys
from unittest import mock

import pytest

from shared import entry
from shared.entry import holds_weights, matches
from support.handlers import ROOT


def test_the_smoke_answer_must_be_right():
    expected = [[{"label": "A*", "score": 0.9}]]
    assert matches([[{"label": "AB", "score": 0.91, "more": 1}]], expected)
    assert not matches([[{"label": "B", "score": 0.9}]], expected)
    assert not matches([[{"label": "A", "score": 0.5}]], expected)
    assert not matches([], expected)


def test_with_other_weights_only_the_shape_counts():
    expected = [{"label": "A", "score": 0.9}]
    assert matches([{"label": "B", "score": 0.1}] * 3, expected, shape_only=True)
    assert not matches([{"error": "no"}], expected, shape_only=True)
    assert not matches([], expected, shape_only=True)


def test_an_empty_list_stands_for_any_list_in_a_shape():
    assert matches({"spans": [1]}, {"spans": []}, shape_only=True)
    assert not matches({"spans": 1}, {"spans": []}, shape_only=True)


def test_weights_in_a_sub_folder_are_not_the_repos(tmp_path):
    (tmp_path / "smoke").mkdir()
    (tmp_path / "smoke" / "model.safetensors").touch()
    assert not holds_weights(tmp_path)
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    assert holds_weights(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "environment", "interface"),
    [
        (["--serve"], {}, "127.0.0.1"),
        (["--serve"], {"PORT": "9000"}, "127.0.0.1"),
        (["--serve"], {"MODEL_ID": "you/model"}, "127.0.0.1"),
        (["--serve"], {"PORT": "9000", "INTERFACE": "0.0.0.0"}, "0.0.0.0"),
        ([], {"MODEL_ID": "/repository"}, "0.0.0.0"),  # as the original's container starts it
    ],
)
def test_serve_listens_on_loopback_unless_it_is_told(arguments, environment, interface):
    with (
        mock.patch.dict("os.environ", environment),
        mock.patch.object(sys, "argv", ["handler.py", *arguments]),
        mock.patch.object(entry, "_start"),
        mock.patch("shared.serving.app.serve") as serve,
    ):
        entry.main(mock.Mock(), str(ROOT / "whisper_vllm/handler.py"), container_serves=True)
    assert serve.call_args.args[3] == interface
    assert "INTERFACE=0.0.0.0" in (ROOT / "whisper_vllm/Dockerfile").read_text()

"""What needs no server: the handler in the default container, and the steering of vLLM."""

import re
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers.project.server_container import SERVER_IMAGES
from shared.errors import RequestError, StartupError
from shared.models.whisper.rules import TokenRules, apply_rules
from shared.settings import Settings
from support.audio import ENGLISH, samples
from support.handlers import ROOT, handler_module, make_handler
from support.whisper import TINY, folder

handler_module("whisper_vllm")  # puts its modules on the path
from vllm_whisper.steering import Steering, steer  # noqa: E402

CLIP, TEXT = samples("en-conf-onlyperson"), ENGLISH["en-conf-onlyperson"]
STEERING = Steering(((11, 12, 13), (14,)), TokenRules(10, 16, (3,), (1, 10), timestamps=True))


def test_the_handler_takes_the_routes_options_as_parameters(logged):
    handler = make_handler("whisper_vllm", folder(TINY), DEVICE="cpu")
    assert any("ENGINE=auto takes the torch engine" in message for message in logged)

    def ask(**parameters):
        return handler({"inputs": CLIP, "parameters": parameters})

    assert ask() == {"text": TEXT}
    assert len(ask(return_timestamps="word")["chunks"]) == len(TEXT.split())
    assert ask(response_format="vtt").startswith("WEBVTT\n\n00:00:00.0")
    assert ask(response_format="verbose_json", timestamp_granularities="word")["words"]
    with pytest.raises(RequestError, match="Missing 'inputs'"):
        handler({})


def test_engine_vllm_never_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(StartupError, match="vLLM is not installed"):
        make_handler("whisper_vllm", folder(TINY), ENGINE="vllm")


@pytest.mark.parametrize(("device", "named"), [("auto", None), ("cuda:1", [1])])
def test_vllm_is_given_the_device_that_was_named(device, named):
    from vllm_whisper.engine_args import engine_arguments

    two_gpus = {"is_available": True, "device_count": 2, "get_device_capability": (8, 9)}
    answers = {name: mock.Mock(return_value=value) for name, value in two_gpus.items()}
    with mock.patch.multiple(torch.cuda, set_device=mock.Mock(), **answers):
        assert engine_arguments(ROOT, Settings(device), 1).get("device_ids") == named


def test_every_recipe_has_the_pinned_version():
    here = ROOT / "whisper_vllm"
    (pinned,) = re.findall(r"^vllm==(.+)", (here / "requirements-vllm.txt").read_text(), re.M)
    assert SERVER_IMAGES["gpu"] == f"vllm/vllm-openai:v{pinned}"
    assert re.findall(r"vllm-openai:v([\d.]+)", (here / "Dockerfile").read_text()) == [pinned]
    assert f'vllm = ["vllm=={pinned}"]' in (ROOT / "pyproject.toml").read_text()


def expected_scores(logits, generated):
    scores = logits.clone()[None]
    if len(generated) >= len(STEERING.opening):
        apply_rules(scores, torch.tensor([[-1, -1, *generated[2:]]]), STEERING.rules)
        return scores[0]
    best = max(STEERING.opening[len(generated)], key=lambda token: logits[token])
    return torch.full_like(logits, -torch.inf).index_fill(0, torch.tensor(best), 0)


@given(st.lists(st.lists(st.integers(0, 79), max_size=7), min_size=1, max_size=4))
def test_steering_a_ragged_batch_equals_the_rules_row_by_row(histories):
    logits = torch.randn(len(histories), 80, generator=torch.Generator().manual_seed(0))
    stale = torch.tensor([history + [79] * (7 - len(history)) for history in histories])
    steered = steer(logits, stale, torch.tensor(list(map(len, histories))), STEERING)
    expected = [expected_scores(*pair) for pair in zip(logits, histories, strict=True)]
    torch.testing.assert_close(steered, torch.stack(expected))


def test_the_gpu_processor_reads_the_runners_buffers(monkeypatch):
    """vLLM's GPU runner cannot start on a CPU, so this lays out its state as its source does."""
    interface = ModuleType("vllm.v1.worker.gpu.sample.logits_processor")
    interface.LogitsProcessor = object
    monkeypatch.setitem(sys.modules, interface.__name__, interface)
    from vllm_whisper.gpu_processor import WhisperProcessor

    tokens = torch.tensor([[9, 11, 14, 16, 5, 0], [9, 9, 9, 12, 0, 0], [0] * 6], dtype=torch.int32)
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=tokens),
        prompt_len=SimpleNamespace(gpu=torch.tensor([1, 3, 1], dtype=torch.int32)),
    )
    processor = WhisperProcessor(None, states)
    plans = [STEERING.to_extra_args(), STEERING.to_extra_args(), None]
    taken = [processor.add_request(n, SimpleNamespace(extra_args=x)) for n, x in enumerate(plans)]
    assert taken == [True, True, False]
    slots, logits = torch.tensor([1, 2, 0], dtype=torch.int32), torch.randn(3, 80)
    step = SimpleNamespace(
        idx_mapping_np=slots.numpy(), expanded_idx_mapping=slots, pos=torch.tensor([3, 0, 4])
    )
    expected = [
        expected_scores(logits[0], [12]),
        logits[1],
        expected_scores(logits[2], [11, 14, 16, 5]),
    ]
    torch.testing.assert_close(processor.apply(logits.clone(), step), torch.stack(expected))

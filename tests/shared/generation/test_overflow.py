"""A model that overflows float16 goes on in a wider precision, as on a T4."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from shared import stats
from shared.audio.chunks import Chunk
from shared.runtime.device import Runtime
from shared.settings import Settings
from shared.speech.engine import Decode, SpeechOptions
from support import asr, gpt, whisper
from support.engines import Tokens, gpt_engine
from support.gpu import as_on_a_gpu

HALF = Runtime(torch.device("cpu"), torch.float16, False, 1, Settings())
LOUD = 77  # the one token at which the model overflows


@pytest.fixture(scope="module")
def loud_gpt(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("loud"), gpt.reference()
    state = {name: tensor.clone() for name, tensor in gpt.nano_state(model).items()}
    words, up, bias, down = (
        next(tensor for name, tensor in state.items() if name.endswith(part))
        for part in ("wte.weight", "0.mlp.c_fc.weight", "0.mlp.c_fc.bias", "0.mlp.c_proj.weight")
    )
    words[LOUD, 0] = 50
    up[0], up[0, 0], bias[0], down[1, 0] = 0, 200, -1000, 1000
    gpt.save_bare(folder, state, n_head=4)
    gpt.save_tokenizer(folder)
    return folder


def requests():
    return [Tokens([1, 2], 20, ignore_eos=True), Tokens([3, LOUD, 4], 6), Tokens([5], 9, beams=2)]


def test_requests_that_were_running_get_the_tokens_of_float32(loud_gpt, logged):
    expected = gpt_engine(loud_gpt).run(requests())
    with as_on_a_gpu(), mock.patch("support.engines.choose_runtime", return_value=HALF):
        engine = gpt_engine(loud_gpt)
        engine.run([Tokens([1, 2], 2)])
        assert not stats.fallbacks
        assert engine.run(requests()) == expected
        assert stats.fallbacks == {"float16"} and not engine.scheduler.blocks.used
    assert sum("goes on in float32" in message for message in logged) == 1


def test_float16_that_was_asked_for_fails_that_request_alone(loud_gpt):
    asked = replace(HALF, settings=Settings(dtype="float16"))
    with as_on_a_gpu(), mock.patch("support.engines.choose_runtime", return_value=asked):
        engine = gpt_engine(loud_gpt)
        with pytest.raises(FloatingPointError, match="DTYPE"):
            engine.run([requests()[1]])
        assert len(engine.run([requests()[0]])[0][0]) == 20


def test_an_encoder_that_overflows(tmp_path):
    model = whisper.random_checkpoint(tmp_path)
    with torch.no_grad():
        model.model.encoder.layers[0].fc1.bias[0] = 1000
        model.model.encoder.layers[0].fc2.weight[0, 0] = 1000
    model.save_pretrained(tmp_path)
    task = Decode(Chunk(0, asr.clip()), SpeechOptions(max_new_tokens=5))
    (expected,) = whisper.run(whisper.load(tmp_path), [task])
    with as_on_a_gpu(), mock.patch("support.whisper.choose_runtime", return_value=HALF):
        (found,) = whisper.run(whisper.load(tmp_path), [task])
        assert stats.fallbacks == {"float16"}
    assert (found.tokens, found.language) == (expected.tokens, expected.language)

"""What a GPU needs of a step, shown without one, for each model and each kind of search."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shared.audio.chunks import Chunk
from shared.generation.batch import Batch
from shared.runtime.thread import Job
from shared.speech.engine import Decode, SpeechOptions
from support import asr, whisper
from support.engines import Tokens, as_on_a_gpu, gpt_engine

MODELS = ["gpt", "llama", "whisper"]
SEARCHES = ["greedy", "sampling", "beams"]
NEW_TOKENS = 9
HOST_READS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}


def varied(search, n):
    """Parameters that differ from one request to the next."""
    own = {"repetition_penalty": 1 + n % 3 / 4, "no_repeat_ngram_size": n % 3}
    if search == "sampling":
        return own | {"temperature": 0.5 + n / 8, "seed": n}
    return own | ({"beams": 2 + n % 3, "length_penalty": n % 2} if search == "beams" else {})


@pytest.fixture(scope="module")
def start(tmp_path_factory, gpt_folder):
    """Gives a model's engine, and a function that makes its nth request."""
    scratch = tmp_path_factory.mktemp("models")
    whisper.random_checkpoint(scratch / "whisper")
    asr.write_language_model(scratch / "llama", "qwen3", head_dim=32)
    asr.write_checkpoint(scratch / "asr", asr.write_whisper(scratch / "encoder"), scratch / "llama")

    def chunk(n):
        return Chunk(0, asr.clip()[: 8000 + 900 * n])

    @torch.inference_mode()
    def start(name, device="cpu"):
        if name == "gpt":

            def make(search, n):
                narrowed = {"top_k": 3 * n, "top_p": 1 - n / 40, "presence_penalty": n % 2}
                own = varied(search, n) | narrowed
                return Tokens([*range(1 + 5 * n)], NEW_TOKENS, min_new_tokens=NEW_TOKENS, **own)

            return gpt_engine(gpt_folder, device=device, max_sequences=20), make
        if name == "whisper":
            model = whisper.load(scratch / "whisper", device=device)

            def make(search, n):
                own = varied(search, n) | {"segment_times": n % 2, "fast": n % 4 < 2}
                own |= {"suppress_tokens": n % 3 > 0, "prompt": "Hello. " * (n % 3)}
                options = SpeechOptions(max_new_tokens=NEW_TOKENS, **own)
                return model.request(Decode(chunk(n), options))

            return model.engine, make
        from speech_llm.options import ASROptions

        speech = asr.load(scratch / "asr", device=device)

        def make(search, n):
            own = varied(search, n) | {"top_k": 3 * n, "prompt": "Spell it" * (n % 2)}
            options = ASROptions(max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, **own)
            return speech.language_model.request(Decode(chunk(n), options))

        return speech.engine, make

    with mock.patch.dict("os.environ", CACHE_MEGABYTES="512", MAX_BEAMS="4"):
        yield start


@pytest.fixture(scope="module", params=MODELS)
def captured(request, start):
    """An engine as a GPU has it, its maker of requests, its captured steps, and a plain engine."""
    plain = start(request.param)
    with as_on_a_gpu() as steps:
        engine, make = start(request.param)
    return engine, make, steps, plain


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(str(function))
        return function(*arguments, **keywords or {})


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += getattr(function, "__name__", "") in HOST_READS
        return function(*arguments, **keywords or {})


def batch_of(step):
    return getattr(step.func, "__self__", None)


def tokens_of(requests, engine):
    engine.run(requests)
    return [request.sequences[0].tokens for request in requests]


@torch.inference_mode()
def one_step(engine, requests):
    """The operators and the reads of a step in the middle of these requests."""
    jobs = [Job(request) for request in requests]
    for job in jobs:
        engine.add(job)
    while not engine.scheduler.running or engine.scheduler.waiting or engine._prefilling:
        engine.step()
    engine.step()
    with Operators() as operators, HostReads() as reads:
        engine.step()
    assert len(engine.scheduler.running) == len(requests)
    for job in jobs:
        job.future.cancel()
    while not engine.idle:
        engine.step()
    return len(operators.names), reads.count


@pytest.mark.parametrize("search", SEARCHES)
def test_a_step_does_not_grow_with_the_requests_and_reads_once(captured, search):
    engine, make, _, _ = captured
    with as_on_a_gpu():
        few, many = (one_step(engine, [make(search, n) for n in range(count)]) for count in (2, 12))
    assert many[0] <= few[0] + 2  # a slice of all the slots is no operator
    assert few[1] == many[1] == 1


@pytest.mark.parametrize("search", SEARCHES)
def test_a_cpus_step_does_not_grow_either(captured, search):
    engine, make = captured[3]
    few, many = (one_step(engine, [make(search, 1) for _ in range(count)]) for count in (2, 7))
    assert many[0] == few[0]


def test_every_captured_step_runs_on_fake_tensors(captured):
    """They have no values, so a branch on data or a shape that depends on it fails."""
    steps = {batch._pool.beams if (batch := batch_of(step)) else 0: step for step in captured[2]}
    assert len(steps) > 1  # one for each width of beam, and one of the encoder's
    for step in steps.values():
        with torch.inference_mode():
            step()
            with Operators() as operators, HostReads() as reads:
                step()
            with FakeTensorMode(allow_non_fake_inputs=True):
                step()
        assert not reads.count
        assert "aten.lift_fresh.default" not in operators.names  # a copy from the host


def test_only_prepared_shapes_run_and_they_give_the_same_tokens(captured):
    engine, make, steps, (plain, make_plain) = captured
    kinds = [(SEARCHES[n % 3], n // 2) for n in range(18)]
    prepared, seen, run = {(batch_of(step), *step.args) for step in steps}, set(), Batch._run

    def watched(batch, slots, length, history):
        seen.add((batch, slots, length))
        return run(batch, slots, length, history)

    with as_on_a_gpu() as later, mock.patch.object(Batch, "_run", watched):
        found = tokens_of([make(*kind) for kind in kinds], engine)
    assert len(seen) > 1 and seen <= prepared and not later
    assert found == [tokens_of([make_plain(*kind)], plain)[0] for kind in kinds]


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_gives_the_same_tokens(start, name):
    (engine, make), (plain, make_plain) = start(name, "cuda"), start(name)
    kinds = [(SEARCHES[n % 3], n // 2) for n in range(18)]
    torch.backends.cuda.matmul.allow_tf32 = False
    found = tokens_of([make(*kind) for kind in kinds], engine)
    assert all(pool.captured for pool in engine._batches)
    assert found == tokens_of([make_plain(*kind) for kind in kinds], plain)

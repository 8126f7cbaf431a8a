"""What a GPU needs of a step, shown without one, for each model and each kind of search."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from shared.audio.chunks import Chunk
from shared.kernels.transfer import HostCopy
from shared.runtime.thread import Job
from shared.speech.engine import Align, Decode, Decoding, Detect, Passage, SpeechOptions
from support import asr, whisper
from support.engines import Tokens, gpt_engine
from support.gpu import HostReads, Operators, as_on_a_gpu, is_launch

MODELS = ["gpt", "llama", "whisper"]
SEARCHES = ["greedy", "sampling", "beams"]
NEW_TOKENS = 9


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

            return gpt_engine(gpt_folder, device=device, max_sequences=24), make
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
def engines(request, start):
    """Each with its maker of requests: an engine as a GPU has it, and a plain one."""
    with as_on_a_gpu() as steps:
        captured = start(request.param)
    assert len(steps) > 3  # the default request's sizes
    return captured, start(request.param)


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
    return operators, reads.count


@pytest.mark.parametrize("search", SEARCHES)
def test_a_step_does_not_grow_with_the_requests_and_reads_once(engines, search):
    engine, make = engines[0]
    with as_on_a_gpu(), mock.patch("shared.kernels.reference._GATHERED_ENTRIES", 2**30):
        few, many = (one_step(engine, [make(search, 1) for _ in range(count)]) for count in (2, 12))
    assert len(many[0].calls) <= len(few[0].calls) + 2  # a slice of all the slots is no operator
    assert few[1] == many[1] == 1


@pytest.mark.parametrize("search", SEARCHES)
def test_a_cpus_step_does_not_grow_either(engines, search):
    engine, make = engines[1]
    few, many = (one_step(engine, [make(search, 1) for _ in range(count)]) for count in (2, 7))
    assert len(many[0].calls) == len(few[0].calls)


def test_replayed_steps_give_the_plain_tokens_and_run_on_fake_tensors(engines, logged):
    """Those have no values, so a branch on data or a shape that depends on it fails."""
    (engine, make), (plain, make_plain) = engines
    kinds = [(SEARCHES[n % 3], n // 2) for n in range(18)]
    with as_on_a_gpu() as steps:
        found = tokens_of([make(*kind) for kind in kinds], engine)
        with torch.inference_mode(), FakeTensorMode(allow_non_fake_inputs=True):
            for step in steps:
                step()
    assert len(steps) > 2 and not [message for message in logged if "WARNING" in message]
    assert found == [tokens_of([make_plain(*kind)], plain)[0] for kind in kinds]


def passes_over(operators, vocabulary):
    """The operators that read or write about a whole row of logits. A view does neither."""

    def is_whole(value):
        wide = isinstance(value, torch.Tensor) and value.dim() > 1
        return wide and vocabulary * 0.9 < value.shape[-1] < vocabulary * 1.3

    sparse = ("gather", "scatter", "index", "embedding")  # these touch only a few tokens
    head = max(place for place, name in enumerate(operators.names) if "linear" in name)
    return [
        str(call[0])
        for call in operators.calls[head:]
        if any(map(is_whole, (*call[1], call[3])))
        and is_launch(*call)
        and not any(name in str(call[0]) for name in sparse)
    ]


@pytest.mark.parametrize("name", MODELS)
def test_a_default_greedy_step_has_no_sort_and_few_passes_over_the_vocabulary(start, name):
    from speech_llm.options import ASROptions

    chunk = Chunk(0, asr.clip())
    with as_on_a_gpu():
        engine, _ = start(name)
        if name == "gpt":
            request = Tokens([1, 2], 30, ignore_eos=True)
        else:
            options = (
                SpeechOptions(segment_times=True)
                if name == "whisper"
                else ASROptions(min_new_tokens=9)
            )
            request = engine.model.request(Decode(chunk, replace(options, beams=1)))
        operators, _ = one_step(engine, [request])
    passes = passes_over(operators, engine.model.vocabulary_size)
    print(name, passes)
    assert 3 <= len(passes) <= 8
    assert not [one for one in operators.names if "sort" in one or "topk" in one]


@pytest.mark.parametrize("language", ["fr", None])
@torch.inference_mode()
def test_admitting_eight_clips_reads_nothing_from_the_device(start, language):
    options = SpeechOptions(language=language, max_new_tokens=3)
    chunks = [Chunk(0, asr.clip()[n:]) for n in range(10)]
    said = Decoding((Passage(" a", (257,)),), True)
    tasks = [Detect(chunks[8], options), Align(chunks[9], options, said)]
    tasks += [Decode(chunk, options) for chunk in chunks[:8]]
    with as_on_a_gpu():
        engine, _ = start("whisper")
        engine.run(map(engine.model.request, tasks))  # which checks the fused operators
        engine.model.encodings.clear()
        jobs = [Job(engine.model.request(task), owner=task.id) for task in tasks]
        for job in jobs:
            engine.add(job)
        with HostReads() as reads, mock.patch.object(HostCopy, "read") as waits:
            while engine.scheduler.waiting or engine._prefilling:
                engine._prefill()
        assert engine.scheduler.slots == 8 and not (reads.count or waits.called)
        engine.run([])
    assert all(job.future.result() for job in jobs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_gives_the_same_tokens(start, name):
    (engine, make), (plain, make_plain) = start(name, "cuda"), start(name)
    kinds = [(SEARCHES[n % 3], n // 2) for n in range(18)]
    torch.backends.cuda.matmul.allow_tf32 = False
    found = tokens_of([make(*kind) for kind in kinds], engine)
    assert found == tokens_of([make_plain(*kind) for kind in kinds], plain)

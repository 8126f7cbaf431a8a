"""On a small GPT: whatever else happens, a request gets the tokens that it gets alone."""

import contextlib
import functools
import random
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.errors import TooLargeError
from shared.generation import dense_cache
from shared.generation.batch import Batch
from shared.generation.engine_thread import EngineThread
from shared.models.decoder import Prefilled
from shared.runtime.feed import Feed, OrderedFeed
from shared.runtime.thread import Job
from support import gpt
from support.engines import Tokens, gpt_engine
from support.gpu import as_on_a_gpu

RULES = [
    {},
    {"temperature": 1.0, "top_k": 20, "seed": 1, "sequences": 3},
    {"temperature": 0.7, "top_p": 0.8, "seed": 2, "frequency_penalty": 0.3},
    {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
    {"beams": 3},
    {"beams": 4, "length_penalty": 2.0, "early_stopping": False, "repetition_penalty": 1.2},
]
# The last prompt outgrows the block of 96 while it generates.
PROMPTS = [[7, 8], [1, 2, 3, 4], list(range(40)), list(range(100, 188))]
KINDS = st.tuples(st.integers(0, 3), st.sampled_from([1, 5, 14]), st.integers(0, 5))
FATES = st.sampled_from(["finishes"] * 4 + ["cancelled", "bad prefill", "bad step", "gives NaN"])
ARRIVALS = st.lists(st.tuples(KINDS, FATES, st.integers(0, 4)), min_size=1, max_size=8)


def request(prompt, new_tokens, rule):
    if "beams" in RULES[rule]:
        prompt = min(prompt, 2)
    return Tokens(PROMPTS[prompt], new_tokens, **RULES[rule])


@pytest.fixture(scope="module")
def alone(gpt_folder):
    engine = gpt_engine(gpt_folder)
    return functools.cache(lambda *kind: engine.run([request(*kind)])[0])


@pytest.fixture(params=["cpu", "gpu"])
def device_style(request):
    with as_on_a_gpu() if request.param == "gpu" else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def failing(engine, fates):
    """Run out of memory in any prefill or step that includes a request with that fate."""
    prefill, step = engine.model.prefill, Batch.step

    def bad_prefill(prompts):
        if any(fates[one] == "bad prefill" for one, _ in prompts):
            raise MemoryError
        for (one, _), ready in zip(prompts, done := (yield from prefill(prompts)), strict=True):
            if fates[one] == "gives NaN":
                ready.cache.fill_(torch.nan)
                if ready.logits is not None:
                    ready.logits.fill_(torch.nan)
        return done

    def bad_step(batch):
        if any(fates[entry.request] == "bad step" for entry in batch.entries):
            raise MemoryError
        return step(batch)

    with (
        mock.patch.object(engine.model, "prefill", bad_prefill),
        mock.patch.object(Batch, "step", bad_step),
    ):
        yield
    assert not any(batch.entries for batch in engine.runner.batches.values())


def test_arrivals_cancellations_and_failures_change_no_other_request(
    gpt_folder, alone, device_style
):
    budget = 700 * 1024  # 700 positions
    engine = gpt_engine(gpt_folder, cache_bytes=budget, max_sequences=5)
    engine.model.prefill_tokens = 48

    def step():
        engine.step()
        assert engine.stats.cache_bytes <= budget and engine.stats.running <= 5

    @settings(max_examples=40)
    @given(ARRIVALS)
    @torch.inference_mode()
    def check(arrivals):
        jobs, fates = [], {}
        with failing(engine, fates):
            for number, (kind, fate, steps) in enumerate(arrivals):
                jobs.append(Job(request(*kind), owner=number % 5))
                fates[jobs[-1].item] = fate
                engine.add(jobs[-1])
                for _ in range(steps):
                    step()
                if fate == "cancelled":
                    jobs[-1].future.cancel()
            for _ in range(2000):
                if not engine.idle:
                    step()
        assert engine.idle and not (engine.scheduler.blocks.used or engine.scheduler.owners)
        for job, (kind, fate, _) in zip(jobs, arrivals, strict=True):
            if fate == "finishes":
                assert job.future.result() == alone(*kind)
            elif fate != "cancelled":
                error = FloatingPointError if fate == "gives NaN" else MemoryError
                assert isinstance(job.future.exception(), error)

    check()


@pytest.mark.parametrize("first_steps", [1, 32])
def test_a_preempted_request_gets_the_tokens_that_it_gets_alone(gpt_folder, alone, first_steps):
    kinds = [(n % 4, 50 if n % 4 < 3 else 12, n % len(RULES)) for n in range(14)]
    expected = [alone(*kind) for kind in kinds]
    with as_on_a_gpu(), mock.patch("shared.generation.paged_runner._FIRST_STEPS", first_steps):
        engine = gpt_engine(gpt_folder, cache_bytes=400 * 1024)
        jobs = [Job(request(*kind), owner=number) for number, kind in enumerate(kinds)]
        for job in jobs:
            engine.add(job)
        engine.run([])
    assert [job.future.result() for job in jobs] == expected
    assert engine.stats.preemptions > 1 and not engine.scheduler.blocks.used


def test_a_sequence_that_outgrows_the_whole_cache_fails_alone(gpt_folder, alone):
    with as_on_a_gpu():
        engine = gpt_engine(gpt_folder, cache_bytes=1)  # which still holds one greedy sequence
        wide, plain = jobs = [
            Job(Tokens([1], 90, beams=4, min_new_tokens=90)),
            Job(request(2, 50, 0)),
        ]
        for job in jobs:
            engine.add(job)
        engine.run([])
    with pytest.raises(TooLargeError, match="CACHE_MEGABYTES"):
        wide.future.result()
    assert plain.future.result() == alone(2, 50, 0)


def test_a_result_is_made_on_the_thread_that_waits_for_it(gpt_folder):
    thread, asked = EngineThread(lambda: gpt_engine(gpt_folder)), Tokens([1], 2)
    asked.result = threading.current_thread
    assert thread.map([asked]) == [threading.current_thread()]


@pytest.mark.parametrize("fate", ["bad prefill", "bad step"])
@torch.inference_mode()
def test_a_request_that_is_tried_again_holds_up_no_other(gpt_folder, alone, device_style, fate):
    engine, kinds = gpt_engine(gpt_folder), [(0, 80, 0), (1, 5, 0), (0, 2, 0)]
    long, bad, short = jobs = [Job(request(*kind), owner=kind) for kind in kinds]
    with failing(engine, {long.item: "finishes", bad.item: fate, short.item: "finishes"}):
        for job in jobs:
            engine.add(job)
            for _ in range(6):
                engine.step()
        assert short.done and not long.done
        engine.run([])
    assert [job.future.result() for job in (long, short)] == [alone(0, 80, 0), alone(0, 2, 0)]
    assert isinstance(bad.future.exception(), MemoryError)


def test_beams_match_transformers(alone):
    ids = torch.tensor([PROMPTS[1]])
    hidden = {"suppress_tokens": list(range(gpt.TOKENS, 320)), "renormalize_logits": True}
    expected = gpt.reference().generate(
        ids, num_beams=3, max_new_tokens=14, early_stopping=True, **hidden
    )
    assert alone(1, 14, 4) == [expected[0, 4:].tolist()]


@torch.inference_mode()
def test_a_long_prompt_does_not_freeze_a_running_stream(gpt_folder):
    engine = gpt_engine(gpt_folder)
    engine.model.prefill_tokens = 40
    stream, long = Tokens([1], 50, ignore_eos=True), Tokens(PROMPTS[3], 1)
    engine.add(Job(stream, "stream"))
    engine.step()
    engine.add(Job(long, "long"))
    for step in range(2):  # one layer of two, each time
        engine.step()
        assert (len(stream.sequences[0].tokens), long.sequences[0].tokens) == (step + 2, [])
    engine.step()
    assert long.sequences[0].finished


def test_a_lone_feeds_batches_do_not_depend_on_its_timing(gpt_folder):
    thread = EngineThread(lambda: gpt_engine(gpt_folder))
    record, steps = thread.engine._record, []

    def recorded(launched):
        steps.append([[one.request.params.seed for one in batch] for _, batch, _ in launched])
        record(launched)

    def run(longest_delay):
        steps.clear()
        feed, delays = Feed(thread.submit), random.Random(longest_delay)
        tasks = [Tokens([n], 2 + 7 * n % 23, seed=n, ignore_eos=True) for n in range(14)]
        feed.put(tasks[:1], more=True)
        time.sleep(delays.random() * longest_delay)
        feed.put(tasks[1:4])
        for number in range(4, 18):
            feed.take()
            time.sleep(delays.random() * longest_delay)
            feed.put(tasks[number : number + 1])
        feed.close()
        return list(steps)

    with mock.patch.object(thread.engine, "_record", recorded):
        assert run(0) == run(0.005) == run(0.05)


def test_on_a_gpu_a_late_task_halts_nothing(gpt_folder):
    with as_on_a_gpu():
        thread = EngineThread(lambda: gpt_engine(gpt_folder))
        feed, long = OrderedFeed(thread.submit), Tokens([2], 90, ignore_eos=True)
        feed.put([Tokens([1], 1), long], more=True)
        feed.take()
        assert len(feed.take()[1][0]) == 90  # with no `put` in between


def test_a_stalled_feed_holds_up_no_other_request(gpt_folder):
    thread = EngineThread(lambda: gpt_engine(gpt_folder))
    feed = Feed(thread.submit)
    feed.put([Tokens([1], 1), Tokens([2], 90, ignore_eos=True)])
    feed.take()
    assert len(thread.submit([Tokens([3], 4, ignore_eos=True)])[0].result(30)[0]) == 4
    feed.close()


@torch.inference_mode()
def test_freed_slots_give_their_memory_back(gpt_folder, monkeypatch):
    monkeypatch.setattr(dense_cache, "_KEPT_BYTES", 20 * 2**20)
    decoder, length = gpt_engine(gpt_folder).model.decoder, 16 * 1024  # 16 MB a slot
    prompt = Prefilled(length, torch.ones(decoder.spec.cache_shape(1, length))[:, 0])
    cache, before = dense_cache.make_cache(decoder, 64, length), psutil.Process().memory_info()
    for slot in range(16):
        cache.insert(slot, prompt)
        cache.free(slot, length)
    assert psutil.Process().memory_info().rss - before.rss < 64 * 2**20

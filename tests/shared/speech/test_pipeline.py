"""The pipeline's decisions, over an engine whose answers the test writes."""

import itertools
from concurrent.futures import CancelledError, Future
from dataclasses import replace

import numpy as np
import pytest

from shared import cancellation
from shared.audio.inputs import AudioLimits
from shared.speech.engine import Abilities, Decoding, Passage, SpeechOptions, Word
from shared.speech.gaps import is_miscounted
from shared.speech.pipeline import SpeechPipeline
from support.audio import ENGLISH, joined, samples

SHORT = samples("en-conf-onlyperson")
LONG = joined(list(ENGLISH) * 2, 0.5)[0]  # one chunk, of 25 seconds


def said(text, finished=True, score=-0.2, end=None, **more):
    passage = Passage(text, tuple(text.encode()[::4]), score, None if end is None else 0.0, end)
    return Decoding((passage,), finished, score, **more)


def plenty(task):
    """Text of an ordinary length that names the chunk's start."""
    filler = np.random.default_rng(task.chunk.start).bytes(round(task.chunk.seconds * 7)).hex()
    return said(f" {task.chunk.offset:.0f}:{filler}", language="en")


class Scripted:
    abilities = Abilities(3, segment_times=True, languages=frozenset({"en", "fr"}))
    alive = True

    def __init__(self, *answers):
        self.answers, self.waves = list(answers), []

    def submit(self, tasks, owner):
        self.waves.append(tasks)
        futures = [Future() for _ in tasks]
        cancellation.watch(futures)
        for task, future in zip(tasks, futures, strict=True):
            if not future.cancelled():
                future.set_result(self.answers.pop(0) if self.answers else plenty(task))
        return futures

    @property
    def tasks(self):
        return [task for wave in self.waves for task in wave]


def run(engine, audio, **options):
    return SpeechPipeline(engine, AudioLimits()).start(audio, SpeechOptions(**options)).result()[0]


def test_a_loop_is_retried_hotter_with_seeds_that_repeat():
    loop = said(" again" * 60, finished=False)
    engines = [Scripted(loop, loop, said(" Fine.")) for _ in range(2)]
    for engine in engines:
        transcript = run(engine, SHORT, max_new_tokens=90)
        assert (transcript.text, transcript.truncated) == ("Fine.", False)
        assert transcript.segments[0].temperature == 0.4
    first, second = ([task.options for task in engine.tasks] for engine in engines)
    assert first == second
    assert len({options.seed for options in first}) == 3


def test_low_confidence_keeps_the_likeliest_try():
    engine = Scripted(said(" A.", score=-1.5), said(" B.", score=-1.2), said(" C.", score=-2))
    assert run(engine, SHORT).text == "B."
    assert run(Scripted(said(" A.", score=-1.5)), SHORT, retries=False).text == "A."


def test_what_the_model_takes_for_no_speech_is_dropped():
    assert run(Scripted(said(" you", score=-1.5, no_speech_probability=0.9)), SHORT).text == ""


@pytest.mark.parametrize("first", [said(" Cut short", finished=False), said(" Far too little.")])
def test_a_reached_limit_or_sparse_text_splits_the_chunk(first):
    engine = Scripted(first)
    transcript = run(engine, LONG)
    _, left, right = (task.chunk for task in engine.tasks)
    assert (left.start, right.start) == (0, len(left.samples))
    assert len(left.samples) + len(right.samples) == len(LONG)
    assert len(transcript.segments) == 2 and not transcript.truncated


def test_decoding_resumes_after_the_last_timestamp():
    engine = Scripted(said(" The opening part.", end=10.0))
    first, second = run(engine, LONG, segment_times=True).segments
    assert first.end == second.start == pytest.approx(10, abs=0.02)


def test_segments_keep_their_order_and_the_first_chunk_sets_the_language():
    engine = Scripted(replace(said(" x"), language="fr", finished=False))
    transcript = run(engine, np.tile(LONG, 6))
    starts = [segment.start for segment in transcript.segments]
    assert starts == sorted(starts) and len(starts) > 6
    assert [task.options.language for task in engine.waves[0]] == [None]
    assert engine.tasks[1].options.language == "fr"
    assert max(map(len, engine.waves)) == 3


def test_a_cancelled_request_submits_no_more():
    engine, request = Scripted(), cancellation.Cancellation()
    segments = iter(SpeechPipeline(engine, AudioLimits()).start(np.tile(LONG, 9), SpeechOptions()))
    request.run(lambda: next(segments))
    request.cancel()
    with pytest.raises(CancelledError):
        request.run(lambda: list(segments))
    assert len(engine.waves) == 2


def test_a_continuous_engine_gets_a_retry_while_other_chunks_still_run():
    class FirstChunkOnly(Scripted):
        """Holds the other chunks until the first has been split, and its first half has come."""

        abilities = replace(Scripted.abilities, continuous=True)

        def submit(self, tasks, owner):
            self.waves.append(tasks)
            futures = [Future() for _ in tasks]
            held.extend(zip(tasks, futures, strict=True))
            for task, future in held:
                if task is self.tasks[0] and not future.done():
                    future.set_result(said(" Cut short", finished=False))
                elif len(self.tasks) > 3 and not future.done():
                    future.set_result(plenty(task))
            return futures

    engine, held = FirstChunkOnly(), []
    transcript = run(engine, np.tile(LONG, 6), language="en")
    assert [len(tasks) for tasks in engine.waves[:4]] == [1, 1, 1, 1]
    assert engine.waves[3][0].chunk.start == 0
    starts = [segment.start for segment in transcript.segments]
    assert starts == sorted(starts) and len(starts) == len(engine.tasks) - 1


def test_the_transcript_grows_by_one_segment_at_a_time():
    engine = Scripted(said(" Cut short", finished=False))
    work = SpeechPipeline(engine, AudioLimits()).start(np.tile(LONG, 3), SpeechOptions("en"))
    assert [work.transcripts[0].segments[-1] is segment for segment in work] == [True] * 4


@pytest.mark.parametrize(
    ("spans", "miscounted"),
    [
        ([(0, 1.6), (2, 3.6), (4, 5.6)], False),
        ([(0, 1.6), (4, 5.6)], False),  # an utterance with no words is a gap, which is filled
        ([(0, 1.6), (2, 3.6), (3.6, 3.7), (4, 5.6)], True),
        ([(0, 1.6), (2, 2.8), (4, 5.6)], True),
    ],
    ids=["right", "one skipped", "one invented", "one half covered"],
)
def test_word_times_show_whether_repeats_were_counted_right(spans, miscounted):
    edges = (np.linspace(start, end, 5) for start, end in spans)
    aligned = [[Word(" word", *pair) for pair in itertools.pairwise(one)] for one in edges]
    assert is_miscounted(aligned, [(0, 1.6), (2, 3.6), (4, 5.6)]) == miscounted

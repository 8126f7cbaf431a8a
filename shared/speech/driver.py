"""Run chunks on an engine, a few at a time, and give their outcomes in order.

What is handed to the engine follows from its results alone, and never from timing.
"""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from shared.audio.chunks import Chunk
from shared.runtime.feed import Feed, OrderedFeed, WaveFeed
from shared.speech.channels import Channel
from shared.speech.engine import Align, Decoding, RewritesText, SpeechEngine, SpeechOptions, Task
from shared.speech.family import Family, Outcome
from shared.speech.steps import StepsRunner

# Finished chunks wait for a slow one before them. This bounds how many, as a multiple of those in
# flight.
_MOST_AHEAD = 4

Tag = TypeVar("Tag")


@dataclass(frozen=True)
class ChunkJob(Generic[Tag]):
    channel: Channel
    chunk: Chunk
    tag: Tag  # the caller's own


def _feed_for(engine: SpeechEngine, chunks: int) -> Feed[Task]:
    abilities = engine.abilities
    if not abilities.continuous:
        return WaveFeed(engine.submit)
    if not abilities.in_order:
        return Feed(engine.submit)
    # Some of those in flight have finished, and wait for their turn. A chunk may be cut in two.
    return OrderedFeed(engine.submit, min(chunks + 1, -(-abilities.chunks_in_flight * 3 // 4)))


def drive(
    engine: SpeechEngine,
    family: Family,
    jobs: Iterator[ChunkJob[Tag]],
    options: SpeechOptions,
    expected_chunks: int = 1,
) -> Generator[tuple[ChunkJob[Tag], Outcome], None, None]:
    abilities = engine.abilities
    size, feed = abilities.chunks_in_flight, _feed_for(engine, expected_chunks)
    detects = len(abilities.languages) > 1 and not options.multilingual
    rewrite = engine.rewrite_text if isinstance(engine, RewritesText) else None
    begun: deque[tuple[ChunkJob[Tag], StepsRunner]] = deque()
    in_flight: dict[int, tuple[Task, StepsRunner]] = {}  # by the id of the task
    job: ChunkJob[Tag] | None = None
    tasks: list[Task] = []

    def busy() -> int:
        """Alignments do not count: they take no slot, so asking for them must change no batch."""
        kinds = (type(task) for task, _ in in_flight.values())
        return sum(kind is not Align or not abilities.continuous for kind in kinds)

    def awaits_language(channel: Channel) -> bool:
        unknown = detects and channel.language is None
        return unknown and any(earlier.channel is channel for earlier, _ in begun)

    def rewritten(result: Any, task: Task) -> Any:
        if not (rewrite and isinstance(result, Decoding)):
            return result
        passages = (replace(one, text=rewrite(one.text, task.options)) for one in result.passages)
        return replace(result, passages=tuple(passages))

    try:
        while True:
            finished = []
            while begun and begun[0][1].done:
                finished.append(begun.popleft())
            while busy() < size and len(begun) < size * _MOST_AHEAD:
                if not (job := job or next(jobs, None)) or awaits_language(job.channel):
                    break
                steps = family.transcribe(job.chunk, job.channel, options, abilities)
                begun.append((job, runner := StepsRunner(steps, parallel=abilities.continuous)))
                job, started = None, runner.start()
                in_flight |= {task.id: (task, runner) for task in started}
                tasks += started
                # While the batch fills, the engine starts on 1 chunk, then on 2, 4 and so on.
                # One that never waits gets each at once.
                if busy() < size and (abilities.in_order or busy().bit_count() == 1):
                    feed.put(tasks, more=True)
                    tasks = []
            feed.put(tasks)
            yield from ((one, runner.result) for one, runner in finished)
            if not in_flight:
                return
            task, result = feed.take()
            _, runner = in_flight.pop(task.id)
            tasks = runner.resume(task, rewritten(result, task))
            in_flight |= {task.id: (task, runner) for task in tasks}
    finally:
        feed.close()

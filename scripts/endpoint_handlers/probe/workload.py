"""The requests that `load` sends in turn, and how much work each of them is."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.console import Failure, note, warn

_MOST_BYTES = 256 * 2**20  # of inputs held in memory


@dataclass(frozen=True)
class WorkUnit:
    name: str
    priced: str  # the amount that a cost is given for
    per_priced: float


AUDIO = WorkUnit("audio seconds", "an hour of audio", 3600)
TEXTS = WorkUnit("texts", "a million texts", 1e6)
TOKENS = WorkUnit("tokens", "a million tokens", 1e6)


@dataclass(frozen=True)
class LoadRequest:
    """One request's inputs."""

    inputs: Any
    amount: float  # in the workload's unit
    size: int  # bytes, or characters


def of_recordings(inputs: Iterable[InputItem]) -> Iterator[LoadRequest]:
    from shared.audio.recordings import read_recordings
    from shared.errors import RequestError

    for one in inputs:
        try:
            (recording,) = read_recordings([one.content], math.inf)
            yield LoadRequest(one.content, recording.seconds, len(one.content))
        except RequestError as error:
            warn(f"{one.name} is left out. {error}.")


def of_texts(inputs: Iterable[InputItem], batch: int) -> Iterator[LoadRequest]:
    """Every request is full, and is never filled up with repeats, which a handler scores once."""
    contents, count = (one.content for one in inputs), 0
    while len(texts := list(itertools.islice(contents, batch))) == batch:
        count += 1
        yield LoadRequest(
            texts if batch > 1 else texts[0], batch, sum(len(str(text)) for text in texts)
        )
    if texts and not count:
        raise Failure(f"--batch is {batch}, and there are only {len(texts)} texts. Give more.")


def first_of(work: Iterable[LoadRequest], most: int) -> list[LoadRequest]:
    held, size = [], 0
    for one in itertools.islice(work, most):
        held.append(one)
        if (size := size + one.size) >= _MOST_BYTES:
            note(f"Only the first {len(held):,} requests' inputs are used, to bound memory.")
            break
    if not held:
        raise Failure("None of the inputs can be sent.")
    random.Random(0).shuffle(held)  # a short step sends only the first, and files are often sorted
    return held


def generated_tokens(reply: Any) -> int | None:
    """Of all the sequences in a reply that has TGI's `details`."""
    if isinstance(reply, list):
        counts = list(map(generated_tokens, reply))
        return None if None in counts else sum(filter(None, counts))
    details = reply.get("details") if isinstance(reply, dict) else None
    return details.get("generated_tokens") if isinstance(details, dict) else None

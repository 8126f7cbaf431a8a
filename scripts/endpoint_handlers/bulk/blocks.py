"""Items go to the model in blocks, whose bounds depend on the input alone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.client.models import ModelClient
from endpoint_handlers.console import Failure

Given = TypeVar("Given")
Made = TypeVar("Made")

BLOCK_SIZE = 4 * 2**20  # characters, or bytes of recordings
_AHEAD = 4  # for each thread, the most finished blocks that wait for a slow one before them


class InputItem(NamedTuple):
    source: str
    place: int | str  # follows the source in a message
    content: Any  # a text, a pair, a recording, or None
    size: int = 0
    problem: str | None = None  # found on reading it
    known: ItemResult | None = None  # from an earlier run

    @property
    def name(self) -> str:
        return f"{self.source}{self.place}"

    @property
    def ready_result(self) -> ItemResult | None:
        """Its result, if that needs no model."""
        if self.problem:
            return {"error": self.problem}
        return {} if self.content is None else self.known


def in_blocks(items: Iterable[InputItem], most: int) -> Iterator[list[InputItem]]:
    block: list[InputItem] = []
    size = 0
    for item in items:
        if block and (len(block) == most or size + item.size > BLOCK_SIZE):
            yield block
            block, size = [], 0
        block.append(item)
        size += item.size
    if block:
        yield block


def in_order(
    function: Callable[[Given], Made], values: Iterable[Given], threads: int
) -> Iterator[tuple[Given, Made]]:
    """Each value and its result. Unlike a pool's `imap`, it reads only a few values ahead."""
    if threads == 1:
        yield from ((value, function(value)) for value in values)
        return
    # Unlike an executor's, this pool's threads do not keep an interrupted process alive.
    with ThreadPool(threads) as pool:
        begun: deque[tuple[Given, AsyncResult[Made]]] = deque()
        for value in values:
            begun.append((value, pool.apply_async(function, (value,))))
            while begun and (len(begun) >= threads * _AHEAD or begun[0][1].ready()):
                first, future = begun.popleft()
                yield first, future.get()
        yield from ((value, future.get()) for value, future in begun)


@dataclass(frozen=True)
class Refusal:
    """In place of an item's reply."""

    message: str


@dataclass(frozen=True)
class BlockSender:
    model: ModelClient
    parameters: dict[str, Any]
    takes_lists: bool
    sample: Any  # an input that the model is known to take

    def _ask(self, inputs: list[Any]) -> tuple[list[Any], str | None]:
        """A reply for each input, or else the error."""
        is_recording = isinstance(inputs[0], bytes | Path)
        alone = len(inputs) == 1 and (is_recording or not self.takes_lists)
        answer = self.model.ask(inputs[0] if alone else inputs, self.parameters)
        if answer.error is not None:
            return [], answer.message or "The request was refused"
        replies = [answer.reply] if alone else answer.reply
        if not isinstance(replies, list) or len(replies) != len(inputs):
            return [], "The reply does not hold one result for each input"
        return replies, None

    def replies(self, inputs: list[Any], *, whole: bool = False) -> list[Any]:
        """Halve a refused request until only the items to blame are left."""
        replies, error = self._ask(inputs)
        if error is None:
            return replies
        # If the sample fails in the same words, a parameter or the endpoint is at fault.
        if whole and self._ask([self.sample])[1] == error:
            raise Failure(error)
        if len(inputs) == 1:
            return [Refusal(error)]
        half = len(inputs) // 2
        return self.replies(inputs[:half]) + self.replies(inputs[half:])

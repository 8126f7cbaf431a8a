"""What a run over recordings and a run over rows have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.options import Destination, RunOptions
from endpoint_handlers.bulk.runner import make_importable
from endpoint_handlers.client.parameters import parse_parameters
from endpoint_handlers.console import Failure, complain
from endpoint_handlers.outputs import protect
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.sources import Source
from endpoint_handlers.tables.table import TableOptions


def find_inputs(folder: Folder, files: list[Path], table: TableOptions) -> list[Path]:
    """Check local files and their options. It also makes the folder's modules importable."""
    make_importable(folder)
    files = [file.expanduser() for file in files]
    if missing := [str(file) for file in files if not file.exists()]:
        raise Failure(f"There is no file {', '.join(missing)}.")
    if folder.takes_audio:
        refuse_text_options(folder, column=table.column, pair_column=table.pair_column)
    return files


def refuse_text_options(folder: Folder, **values: Any) -> None:
    refuse_options(f"is for text, and {folder.name} takes recordings.", **values)


class Shard(NamedTuple):
    """The part of a run that one worker takes at a time."""

    sources: list[Source]
    outputs: list[Path]  # one for each source


class BulkRun(ABC):
    """The inputs and outputs of one `run` command, or of one of its shards."""

    unit: str  # what messages call an item
    total: int  # known after `read`
    failed = answered = 0
    parameters: dict[str, Any]  # `given_parameters`, and those that the output needs
    destination: Destination

    def __init__(
        self,
        folder: Folder,
        given: list[Source],
        options: RunOptions,
        outputs: list[Path] | None = None,
    ) -> None:
        """A shard is given its `outputs`, which were named among all the run's."""
        self.folder, self.given, self.options = folder, given, options
        self.given_parameters, self.is_shard = parse_parameters(options.parameter), bool(outputs)
        if folder.takes_audio:
            pair_column = options.table.pair_column
            refuse_text_options(
                folder, truth=options.truth, threshold=options.threshold, pair_column=pair_column
            )
            if options.each == "sentence":
                raise Failure(f"--each sentence is for text, and {folder.name} takes recordings.")

    def protect(self, inputs: Iterable[Path | None], outputs: Sequence[Path | None]) -> None:
        outputs = [*outputs, self.destination.journal]
        if cache := self.options.cache and self.options.cache.expanduser():
            taken = filter(None, [*outputs, self.destination.path])
            if os.path.realpath(cache) in map(os.path.realpath, taken):
                raise Failure(f"{cache} cannot be both the cache and an output.")
        protect(filter(None, inputs), outputs)

    def take_all(self, items: Iterable[InputItem], results: Iterable[ItemResult]) -> None:
        for item, result in zip(items, results, strict=True):
            self.take(result)
            if "error" in result:
                self.failed += 1
                complain(f"{item.name}: {result['error']}")
            elif result:
                self.answered += 1

    @abstractmethod
    def read(self) -> None:
        """Go through the input, and stop at anything doubtful."""

    @abstractmethod
    def shards(self) -> list[Shard]:
        """In place of `read`, for an output that is a folder. It checks what is quick to check."""

    @abstractmethod
    def expect(self, example: ItemResult) -> None:
        """Have this result's columns, whether or not any item does."""

    @abstractmethod
    def items(self) -> Iterable[InputItem]: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the input, which must be the same for a run to resume."""

    @abstractmethod
    def check(self, result: ItemResult) -> None:
        """Stop if a new result cannot give the output that was asked for."""

    @abstractmethod
    def take(self, result: ItemResult) -> None:
        """Called with each item's result in order, as soon as it is known."""

    @abstractmethod
    def deliver(self, results: Iterator[ItemResult]) -> None:
        """Called with the same results again, once there will be no more."""

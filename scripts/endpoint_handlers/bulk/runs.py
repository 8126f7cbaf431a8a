"""What a run over recordings and a run over rows have in common."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from endpoint_handlers.arguments import refuse_options
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.options import Destination, RunOptions
from endpoint_handlers.client.parameters import parse_parameters
from endpoint_handlers.console import Failure, complain
from endpoint_handlers.project.folders import MANIFEST, Folder
from endpoint_handlers.tables.table import TableOptions


def find_inputs(folder: Folder, files: list[Path], table: TableOptions) -> list[Path]:
    """Check the files and their options. It also makes the folder's modules importable."""
    # A staged folder has its own shared/, and one outside the checkout has none beside it.
    sys.path[:0] = [str(path) for path in (folder.path, folder.root) if str(path) not in sys.path]
    files = [file.expanduser() for file in files]
    if missing := [str(file) for file in files if not file.exists()]:
        raise Failure(f"There is no file {', '.join(missing)}.")
    if folder.takes_audio:
        refuse_text_options(folder, column=table.column, pair_column=table.pair_column)
    return files


def refuse_text_options(folder: Folder, **values: Any) -> None:
    refuse_options(f"is for text, and {folder.name} takes recordings.", **values)


def _batch(folder: Folder) -> int | None:
    batch = folder.table("run").get("batch")
    if batch is not None and (type(batch) is not int or batch < 1):
        raise Failure(f"`batch` under [run] in {folder.path / MANIFEST} must be 1 or more.")
    return batch


class BulkRun(ABC):
    """The inputs and outputs of one `run` command."""

    unit: str  # what messages call an item
    total: int
    failed = 0
    parameters: dict[str, Any]  # `given_parameters`, and those that the output needs
    destination: Destination

    def __init__(self, folder: Folder, given: list[Path], options: RunOptions) -> None:
        self.folder, self.given, self.options = folder, given, options
        self.given_parameters = parse_parameters(options.parameter)
        # The most items in a request. None sends each by itself, not in a list, as the default
        # container needs recordings to be sent.
        self.batch = None if folder.takes_audio and options.url else _batch(folder)

    def take_all(self, items: Iterable[InputItem], results: Iterable[ItemResult]) -> None:
        for item, result in zip(items, results, strict=True):
            self.take(result)
            if "error" in result:
                self.failed += 1
                complain(f"{item.name}: {result['error']}")

    @abstractmethod
    def items(self) -> Iterable[InputItem]: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the input, which must be the same for a run to resume."""

    @abstractmethod
    def to_result(self, reply: Any) -> ItemResult: ...

    @abstractmethod
    def take(self, result: ItemResult) -> None:
        """Called with each item's result in order, as soon as it is known."""

    @abstractmethod
    def deliver(self, results: Iterator[ItemResult]) -> None:
        """Called with the same results again, once there will be no more."""

"""What `compare` and `load` send: the inputs that `run` would, or the folder's sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import Item
from endpoint_handlers.bulk.recordings import find_recordings, with_samples
from endpoint_handlers.bulk.rows import Rows
from endpoint_handlers.bulk.runs import find_inputs
from endpoint_handlers.client.parameters import parse_parameters
from endpoint_handlers.console import warn
from endpoint_handlers.file_names import short_names
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.tables.table import TableOptions


@dataclass(frozen=True)
class Input:
    name: str
    content: Any  # a text, a pair, or a recording's bytes


class Inputs:
    """The inputs in order. A recording is read only when its turn comes."""

    def __init__(
        self, folder: Folder, files: list[Path], table: TableOptions, parameters: list[str] | None
    ) -> None:
        given, samples = find_inputs(folder, files, table), folder.sample_inputs()
        self.parameters, self.sample = with_samples(parse_parameters(parameters)), samples[0]
        self._rows: Rows | None = None
        self.left_out = 0  # the inputs so far that could not be read
        if folder.takes_audio:
            given = given or [folder.path / folder.table("smoke")["audio"]]
            self.files = find_recordings(given)
            names = short_names(self.files, given)
            self._items = [
                Item(name, "", file) for name, file in zip(names, self.files, strict=True)
            ]
        else:
            self.files = given
            self._items = [Item("the sample", "", text) for text in samples]
            self._rows = Rows(folder, given, table, self.parameters) if given else None
        tables = self._rows.tables.values() if self._rows else ()
        self.total = sum(one.texts for one in tables) or len(self._items)

    def __iter__(self) -> Iterator[Input]:
        for item in self._rows.items() if self._rows else self._items:
            name = f"{item.source}{item.place}"
            if item.problem:
                self.left_out += 1
                warn(f"{name} is left out. {item.problem}.")
            elif isinstance(item.content, Path):
                yield Input(name, item.content.read_bytes())
            elif item.content is not None:
                yield Input(name, item.content)

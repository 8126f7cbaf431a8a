"""What `compare` and `load` send: the inputs that `run` would, or the folder's sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk.blocks import Item
from endpoint_handlers.bulk.command import prepare, refuse_other_kind, takes_audio
from endpoint_handlers.bulk.options import BulkOptions
from endpoint_handlers.bulk.recordings import find_recordings, with_samples
from endpoint_handlers.bulk.rows import Rows
from endpoint_handlers.console import warn
from endpoint_handlers.outputs import short_names
from endpoint_handlers.project.folders import Folder


@dataclass(frozen=True)
class Input:
    name: str
    content: Any  # a text, a pair, or a recording's bytes


class Inputs:
    """They are read as they are needed."""

    def __init__(self, folder: Folder, files: list[Path], options: BulkOptions) -> None:
        given = prepare(folder, files)
        refuse_other_kind(folder, options)
        self.parameters, smoke = with_samples(options.parameters), folder.table("smoke")
        self._rows: Rows | None = None
        self.left_out = 0  # so far, of those that cannot be read
        if takes_audio(folder):
            self.sample = (folder.path / smoke["audio"]).read_bytes()
            given = given or [folder.path / smoke["audio"]]
            self.files = find_recordings(given)
            names = short_names(self.files, given)
            self._items = [
                Item(name, "", file) for name, file in zip(names, self.files, strict=True)
            ]
        else:
            texts = smoke["inputs"] if isinstance(smoke["inputs"], list) else [smoke["inputs"]]
            self.sample, self.files = texts[0], given
            self._items = [Item("the sample", "", text) for text in texts]
            self._rows = Rows(folder, given, options) if given else None
        tables = self._rows.tables.values() if self._rows else ()
        self.total = sum(table.texts for table in tables) or len(self._items)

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

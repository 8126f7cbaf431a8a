"""What `compare` and `load` send: the inputs that `run` would, or the folder's sample."""

from collections.abc import Iterator
from pathlib import Path

from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.recordings import find_recordings, with_samples
from endpoint_handlers.bulk.rows import InputRows
from endpoint_handlers.bulk.runs import find_inputs
from endpoint_handlers.client.parameters import parse_parameters
from endpoint_handlers.console import warn
from endpoint_handlers.project.folders import Folder
from endpoint_handlers.tables.table import TableOptions


class ProbeInputs:
    """The inputs in order. A recording is read only when its turn comes."""

    def __init__(
        self, folder: Folder, files: list[Path], table: TableOptions, parameters: list[str] | None
    ) -> None:
        given, samples = find_inputs(folder, files, table), folder.sample_inputs()
        self.parameters, self.sample = with_samples(parse_parameters(parameters)), samples[0]
        self._rows: InputRows | None = None
        self.left_out = 0  # the inputs so far that could not be read
        if folder.takes_audio:
            given = given or [folder.path / folder.table("smoke")["audio"]]
            self._items = find_recordings(given)
        else:
            self._items = [InputItem("the sample", "", text) for text in samples]
            self._rows = InputRows(folder, given, table, self.parameters) if given else None
        tables = self._rows.tables.values() if self._rows else ()
        self.total = sum(one.texts for one in tables) or len(self._items)

    def __iter__(self) -> Iterator[InputItem]:
        for item in self._rows.items() if self._rows else self._items:
            if item.problem:
                self.left_out += 1
                warn(f"{item.name} is left out. {item.problem}.")
            elif isinstance(item.content, Path):
                yield item._replace(content=item.content.read_bytes())
            elif item.content is not None:
                yield item

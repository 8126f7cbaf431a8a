"""`Model`: a model folder as a function of batches, for programs and for `run`."""

import functools
import os
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, overload

from endpoint_handlers.arguments import WAIT_SECONDS
from endpoint_handlers.bulk import columns
from endpoint_handlers.bulk.blocks import InputItem
from endpoint_handlers.bulk.items import PAIR, RECORDING_COLUMNS, recording_item, text_item
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.recordings import with_samples
from endpoint_handlers.bulk.runner import ModelSpec, Runner
from endpoint_handlers.client.models import LocalModel, given_settings
from endpoint_handlers.client.process import ChildProcess
from endpoint_handlers.client.resources import worker_environment
from endpoint_handlers.console import Failure
from endpoint_handlers.project.folders import Folder, find_folder
from endpoint_handlers.tables.header import DEFAULT_COLUMN, matching
from endpoint_handlers.tables.table import listed

if TYPE_CHECKING:
    import pyarrow as pa


class _HasColumns(Protocol):
    @property
    def columns(self) -> Any: ...


Frame = TypeVar("Frame", bound=_HasColumns)

# Ray and Spark unpickle a Model anew for each task, so its process must outlive the copy.
_KEPT_FOR_COPIES = 2


class _Processes:
    """The running models of this process. A Model and its copies share one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.running: weakref.WeakValueDictionary[str, ChildProcess] = weakref.WeakValueDictionary()
        self.kept: deque[ChildProcess] = deque(maxlen=_KEPT_FOR_COPIES)


_PROCESSES = _Processes()
os.register_at_fork(after_in_child=_PROCESSES.__init__)  # type: ignore[misc]


def _absolute(source: str | os.PathLike[str]) -> str:
    """A worker may start in another folder. A Hub id stays as it is."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(source)


class Model:
    """A model that adds its results to texts or recordings, as `endpoint-handlers run` does.

    It loads at its first call, in a process of its own, so it can be pickled and forked. A bad
    item gets its `error`. What would fail every item raises `Failure`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Folder,
        weights: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        column: str | None = None,
        pair_column: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        threshold: float | None = None,
        cache: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        concurrency: int = 4,
        wait: int = WAIT_SECONDS,
        in_process: bool = False,
    ) -> None:
        """`in_process` is for a program that does nothing else: a handler changes its process."""
        folder = model if isinstance(model, Folder) else find_folder(os.fspath(model))
        if url is not None and weights:
            raise Failure("Weights cannot go with a URL: the endpoint has its own.")
        if threshold is not None and not 0 <= threshold <= 1:
            raise Failure(f"The threshold must be between 0 and 1, not {threshold}.")
        if pair_column and not folder.table("run").get("pairs"):
            raise Failure(f"pair_column needs a model that takes pairs, unlike {folder.name}.")
        self.spec = ModelSpec(
            folder=folder,
            weights=_absolute(weights) if weights else None,
            url=url,
            token=url and (token or os.environ.get("ENDPOINT_TOKEN")),
            parameters=with_samples(dict(parameters or {})),
            threshold=threshold,
            cache=Path(cache).expanduser().absolute() if cache else None,
            concurrency=concurrency if url else LocalModel.concurrency,
            wait=wait,
        )
        self._column, self._pair_column, self._threads = column, pair_column, threads
        # A worker on another machine must give the results that this one would.
        self._settings = given_settings(folder)
        self._id, self._is_copy, self._in_process = uuid.uuid4().hex, False, in_process
        self._runner: Runner | None = None
        self._process: ChildProcess | None = None

    def __repr__(self) -> str:
        return f"Model({self.spec.folder.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runner": None, "_process": None, "_is_copy": True}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Unload the model. Another call would load it again."""
        if loaded := self._runner or _PROCESSES.running.get(self._id):
            loaded.close()
        self._runner = self._process = None

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._in_process:
            with _PROCESSES.lock:
                self._runner = self._runner or Runner(self.spec)
            return getattr(self._runner, method)(*arguments)
        with _PROCESSES.lock:
            process = _PROCESSES.running.get(self._id)
            if not (process and process.alive):
                environment = self._settings | worker_environment(self._threads)
                process = ChildProcess(functools.partial(Runner, self.spec), environment)
                _PROCESSES.running[self._id] = process
                if self._is_copy:
                    _PROCESSES.kept.append(process)
        self._process = process
        return process.call(method, *arguments)

    def describe(self, earlier: dict[str, Any] | None = None) -> dict[str, Any]:
        """All that decides its replies. `earlier` is an earlier description, to compare with."""
        return dict(self._call("describe", earlier))

    def start(self) -> None:
        """Load the model, or wake the endpoint, now."""
        self._call("start")

    def answer(self, block: Sequence[InputItem]) -> list[ItemResult]:
        """For `run`, which makes its own blocks: each item's result, from one request."""
        return list(self._call("answer", block))

    def example(self) -> ItemResult:
        """The result for the folder's sample."""
        return dict(self._call("example"))

    @overload
    def __call__(self, data: Frame) -> Frame: ...
    @overload
    def __call__(self, data: Mapping[str, Any]) -> Mapping[str, Any]: ...
    @overload
    def __call__(self, data: Iterable[Any]) -> list[dict[str, Any]]: ...
    def __call__(self, data: Any) -> Any:
        """A list gives a list of dicts. A table gives one of its kind, with more columns."""
        from endpoint_handlers.bulk import frames  # it loads pyarrow

        if (own := frames.column_names(data)) is None:
            rows, added = self._rows(frames.cells(data), None)
            return [{name: row.get(name) for name in added} for row in rows[1:]]
        usual = RECORDING_COLUMNS if self.spec.folder.takes_audio else (DEFAULT_COLUMN,)
        cells = frames.column_cells(data, _find(own, [self._column] if self._column else usual))
        seconds = self._pair_column and frames.column_cells(data, _find(own, [self._pair_column]))
        rows, added = self._rows(cells, seconds or None)
        return frames.extended(data, _to_arrow(rows, columns.new_names(added, own)))

    def _rows(
        self, cells: list[Any], seconds: list[Any] | None
    ) -> tuple[list[ItemResult], list[str]]:
        """The example's row and then each cell's, and the names of their columns."""
        items = list(map(self._item, cells, seconds or [None] * len(cells)))
        rows = self._call("rows", items)
        return rows, columns.in_column_order({name: None for row in rows for name in row})

    def _item(self, cell: Any, second: Any) -> InputItem:
        options = self.spec.folder.table("run")
        if self.spec.folder.takes_audio:
            return recording_item("", "", cell, None)
        if options.get("pairs") and isinstance(cell, Mapping) and DEFAULT_COLUMN in cell:
            cell, second = cell[DEFAULT_COLUMN], cell.get(PAIR)
        for text in (cell, second):
            if not isinstance(text, str | None):
                return InputItem("", "", None, problem=f"It is {type(text).__name__}, not text")
        return text_item("", "", cell, second, None, verbatim=bool(options.get("verbatim")))


def _find(names: list[Any], wanted: Sequence[str]) -> Any:
    for name in wanted:
        if len(found := matching(names, name)) > 1:
            raise Failure(f"There are {len(found)} columns named {name!r}.")
        if found:
            return found[0]
    raise Failure(f"There is no column {wanted[0]!r}, only {listed(names)}. Name one with column=.")


def _to_arrow(rows: list[ItemResult], names: Mapping[str, str]) -> "pa.Table":
    """The first row, which is the example's, only gives the columns their types."""
    from endpoint_handlers.tables.arrow_types import ColumnTypes

    types = ColumnTypes()
    types.add(rows)
    return types.table(rows[1:], names)

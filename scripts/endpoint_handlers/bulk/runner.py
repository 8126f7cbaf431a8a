"""What stands behind a `Model` once it is called: its client, its cache and its threshold."""

import functools
import math
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from endpoint_handlers.bulk import columns
from endpoint_handlers.bulk.blocks import BlockSender, InputItem, Refusal, in_blocks, in_order
from endpoint_handlers.bulk.cache import ResultCache, cache_keys, content_hash
from endpoint_handlers.bulk.journal import ItemResult
from endpoint_handlers.bulk.kept_pieces import PieceFile
from endpoint_handlers.client import transcripts
from endpoint_handlers.client.models import LocalModel, ModelClient, ModelStopped
from endpoint_handlers.client.parameters import SPLIT, is_on
from endpoint_handlers.console import Failure
from endpoint_handlers.project.folders import MANIFEST, Folder, find_folder, list_files
from endpoint_handlers.sources import Source

_THRESHOLD = 0.5
_ROUNDING = 1e-6  # of a score


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    folder: Folder
    weights: str | None
    url: str | None
    token: str | None = field(repr=False)
    parameters: dict[str, Any]
    threshold: float | None
    cache: Path | None
    concurrency: int
    wait: int
    pieces: Path | None = None  # where a run keeps the finished pieces of long recordings

    @property
    def batch(self) -> int | None:
        """The most items in a request. None sends each by itself, and not in a list."""
        batch = self.folder.table("run").get("batch")
        if batch is not None and (type(batch) is not int or batch < 1):
            manifest = self.folder.path / MANIFEST
            raise Failure(f"`batch` under [run] in {manifest} must be 1 or more.")
        # The default container takes no list of recordings.
        return None if self.folder.takes_audio and self.url else batch


def make_importable(folder: Folder) -> None:
    """A staged folder has its own shared/, and one outside the checkout has none beside it."""
    first = [str(folder.path), str(folder.root)]
    sys.path[:] = dict.fromkeys([*first, *sys.path])


def installed_here(folder: Folder) -> Folder:
    """A folder that another machine found. The package may have another path on this one."""
    return folder if (folder.path / MANIFEST).is_file() else find_folder(folder.name)


def _client(folder: Folder, spec: ModelSpec) -> ModelClient:
    if spec.url is None:
        return LocalModel(folder, spec.weights)
    from endpoint_handlers.client.remote import RemoteModel

    kept = PieceFile(spec.pieces) if spec.pieces else None
    return RemoteModel(
        folder, spec.url, spec.token, concurrency=spec.concurrency, wait=spec.wait, kept=kept
    )


def _opened(content: Any) -> Any:
    """A local file stays a path, so that a client can read a long one in pieces."""
    if isinstance(content, Source):
        with content.open() as stream:
            return stream.read()
    if isinstance(content, Path):
        with Source.of(content).open():
            pass
    return content


class Runner:
    alive = True

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._folder = spec, installed_here(spec.folder)
        make_importable(self._folder)
        self._client = _client(self._folder, spec)
        self._samples = self._folder.sample_inputs()
        self._cache = ResultCache(spec.cache) if spec.cache else None
        self._lock, self._started = threading.RLock(), False
        self._facts: dict[str, Any] | None = None

    def describe(self, earlier: dict[str, Any] | None = None) -> dict[str, Any]:
        with self._lock:
            if self._facts is None:
                self._facts = self._client.describe(earlier)
            return self._facts

    def start(self) -> None:
        with self._lock:
            if not self._started:
                self._client.start()
                self._started = True

    def close(self) -> None:
        if self._cache:
            self._cache.close()

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        """All that decides a reply, apart from the request."""
        facts = self.describe()
        if self._spec.url is None:
            files = list_files(self._folder.path).items()
            code = {name: content_hash(file).hex() for name, file in files if name.endswith(".py")}
            return facts | {"model": self._folder.name, "code": code}
        if not facts.get("fingerprint"):
            raise Failure(
                "A cache needs an endpoint that says what its weights are, as the project's "
                "server does. This one could change them unnoticed."
            )
        return {"fingerprint": facts["fingerprint"], "model": self._folder.name}

    def _ask(self, inputs: list[Any], parameters: dict[str, Any], *, sample: bool) -> list[Any]:
        self.start()
        sender = BlockSender(self._client, parameters, bool(self._spec.batch), self._samples[0])
        try:
            return sender.replies(inputs, whole=not sample)
        except ModelStopped:
            self.alive = False
            raise

    def _replies(
        self, inputs: list[Any], parameters: dict[str, Any], *, sample: bool = False
    ) -> list[Any]:
        """A reply or a Refusal for each. Refusals are not cached, since many are of the moment."""
        if not self._cache:
            return self._ask(inputs, parameters, sample=sample)
        keys = cache_keys(self._identity | {"parameters": parameters}, inputs)
        known = self._cache.get(keys)
        if new := {key: one for key, one in zip(keys, inputs, strict=True) if key not in known}:
            replies = self._ask(list(new.values()), parameters, sample=sample)
            answered = dict(zip(new, replies, strict=True))
            self._cache.put({k: one for k, one in answered.items() if type(one) is not Refusal})
            known |= answered
        return [known[key] for key in keys]

    def _to_results(self, replies: list[Any]) -> list[ItemResult]:
        convert = transcripts.as_transcript if self._folder.takes_audio else columns.to_columns
        splits = is_on(self._spec.parameters, SPLIT)
        return [
            {"error": reply.message}
            if type(reply) is Refusal
            else {"sentences": []}
            if splits and reply == []
            else convert(reply)
            for reply in replies
        ]

    def answer(self, block: Sequence[InputItem]) -> list[ItemResult]:
        """The model loads only if an item needs it."""
        results: list[ItemResult] = []
        inputs: dict[int, Any] = {}
        for index, item in enumerate(block):
            results.append((ready := item.ready_result) or {})
            if ready is None:
                try:
                    inputs[index] = _opened(item.content)
                except Failure as failure:
                    results[index] = {"error": str(failure).rstrip(".")}
        replies = self._replies(list(inputs.values()), self._spec.parameters) if inputs else []
        for index, result in zip(inputs, self._to_results(replies), strict=True):
            results[index] = result
        return self._with_labels(results)

    def _with_labels(self, results: list[ItemResult]) -> list[ItemResult]:
        wanted = self._spec.threshold is not None or any(map(columns.has_scores, results))
        if not wanted or self._threshold is None:
            return results
        return [columns.with_labels(result, self._threshold) for result in results]

    def _sample_scores(self, **changes: Any) -> list[list[float]]:
        """Every label's score for each sample, or nothing if the model gives none."""
        unwanted = ("top_k", SPLIT, "html")
        kept = {name: one for name, one in self._spec.parameters.items() if name not in unwanted}
        samples = self._samples[: self._spec.batch or 1]
        results = self._to_results(self._replies(samples, kept | changes, sample=True))
        scores = [list(columns.label_scores(result).values()) for result in results]
        return scores if all(scores) else []

    @functools.cached_property
    def _threshold(self) -> float | None:
        """None unless the scores are sigmoids. No reply says so, but the samples show it."""
        scores = self._sample_scores()
        is_softmax = all(
            len(row) > 1 and math.isclose(sum(row), 1, abs_tol=_ROUNDING * len(row))
            for row in scores
        )
        if is_softmax or not all(0 <= score <= 1 for row in scores for score in row):
            if self._spec.threshold is not None:
                raise Failure("A threshold needs a head with sigmoid scores, unlike this model's.")
            return None
        if self._spec.threshold is not None:
            return self._spec.threshold
        # A regression head's scores are its logits.
        logits = self._sample_scores(function_to_apply="none")
        differ = logits and not math.isclose(logits[0][0], scores[0][0], abs_tol=1e-3)
        return _THRESHOLD if differ else None

    @functools.cached_property
    def _example(self) -> ItemResult:
        parameters = {name: one for name, one in self._spec.parameters.items() if name != "top_k"}
        replies = self._replies(self._samples[:1], parameters, sample=True)
        (result,) = self._with_labels(self._to_results(replies))
        # Only a transcript that was cut short has this key.
        return result | {"truncated": True} if self._folder.takes_audio else result

    def example(self) -> ItemResult:
        """The sample's result. It gives batches and shards the same columns, whatever they hold."""
        return self._example

    def rows(self, items: Sequence[InputItem]) -> list[ItemResult]:
        """The columns that `run` would add, for the example and then for each item."""
        self.start()
        blocks = in_blocks(items, self._spec.batch or 1)
        answered = in_order(self.answer, blocks, self._client.concurrency)
        results = [self._example, *(result for _, block in answered for result in block)]
        if not self._folder.takes_audio:
            return results
        chunks = is_on(self._spec.parameters, "return_timestamps")
        return [transcripts.table_row(result, chunks=chunks) for result in results]

"""Texts to logits: tokenize, plan batches, and hand them to the model's thread."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from advert_classifier.checkpoint import ClassifierCheckpoint
from advert_classifier.engine import TokenBatch
from advert_classifier.plan import Planner
from advert_classifier.request import ClassificationOptions
from advert_classifier.tokens import Text, Tokens, runs_within
from advert_classifier.windows import mean_logits, windows
from shared.runtime.worker import Worker

# Some models take 100,000 tokens, and one such pass would keep other requests waiting for minutes.
_LONGEST_WINDOW = 8192
_WINDOW_TOKENS_HELD = 262_144


class TextScorer:
    def __init__(
        self,
        checkpoint: ClassifierCheckpoint,
        worker: Worker[TokenBatch, np.ndarray],
        token_budget: int,
    ) -> None:
        self._checkpoint, self._worker, self._token_budget = checkpoint, worker, token_budget
        self._window = min(checkpoint.longest, _LONGEST_WINDOW)

    def logits(self, texts: list[Text], options: ClassificationOptions) -> np.ndarray:
        """[texts, labels]"""
        # In order of size, so that a batch's texts are nearly alike in length.
        distinct = sorted(dict.fromkeys(texts), key=lambda text: len(text.first) + len(text.second))
        length = options.max_length or self._window
        in_one_pass: list[bool] = []

        def single_passes() -> Iterator[tuple[list[Tokens], bool]]:
            for run, last in self._checkpoint.tokenizer.encode_in_runs(distinct, length):
                # A text that fills the window may have been cut, which only max_length allows.
                kept = [bool(options.max_length) or len(tokens.types) < length for tokens in run]
                in_one_pass.extend(kept)
                yield list(itertools.compress(run, kept)), last

        logits = self._run(single_passes(), options)
        if not all(in_one_pass):
            long = [text for text, fits in zip(distinct, in_one_pass, strict=True) if not fits]
            logits = np.vstack([logits, *self._in_windows(long, options)])
            distinct = [*itertools.compress(distinct, in_one_pass), *long]
        rows = dict(zip(distinct, itertools.count()))
        return logits[list(map(rows.__getitem__, texts))]

    def _run(
        self, runs: Iterable[tuple[list[Tokens], bool]], options: ClassificationOptions
    ) -> np.ndarray:
        """The model starts on the first runs while the later ones are tokenized."""
        planner, exact = Planner(self._token_budget), options.function != self._checkpoint.function
        started: dict[Future[np.ndarray], TokenBatch] = {}
        no_rows = np.empty((0, len(options.labels)), np.float32)
        try:
            for tokens, last in runs:
                batches = [TokenBatch(one, exact) for one in planner.add(tokens, last=last)]
                started.update(zip(self._worker.submit(batches, planner), batches, strict=True))
            results = itertools.starmap(self._result, started.items())
            return np.concatenate([no_rows, *results])[planner.places()]
        finally:
            for future in started:
                future.cancel()

    def _result(self, future: Future[np.ndarray], batch: TokenBatch) -> np.ndarray:
        try:
            return future.result()
        except FloatingPointError:
            return self._worker.map([replace(batch, overflowed=True)])[0]

    def _in_windows(
        self, texts: list[Text], options: ClassificationOptions
    ) -> Iterator[np.ndarray]:
        """Each text's logits. Windows are made as the model needs them, to bound their memory."""
        lengths, ends = array("i"), []

        def every_window() -> Iterator[Tokens]:
            for text in texts:
                for window in windows(self._checkpoint.tokenizer, text, self._window):
                    lengths.append(window.length)
                    yield window
                ends.append(len(lengths))

        runs = runs_within(every_window(), _WINDOW_TOKENS_HELD, lambda window: window.length)
        logits = np.concatenate([self._run([(run, True)], options) for run in runs])
        for text, rows in zip(texts, map(slice, [0, *ends], ends), strict=True):
            if self._takes_maximum(text):
                yield logits[rows].max(0)
            else:
                yield mean_logits(logits[rows], np.array(lengths[rows]), options.function)

    def _takes_maximum(self, text: Text) -> bool:
        """Whether a score says that something is anywhere in the text, which a mean would dilute.

        That is so for a multi-label head, and for a reranker: one label, and a pair.
        """
        checkpoint = self._checkpoint
        if checkpoint.config.problem_type == "multi_label_classification":
            return True
        return checkpoint.function == "sigmoid" and bool(text.second)

"""Job-advert sentence classification on Hugging Face Inference Endpoints."""

import gc
import os
import sys

# Not every container puts the repo on the path. In the checkout, shared/ is one level up.
_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = _HERE if os.path.isdir(os.path.join(_HERE, "shared")) else os.path.dirname(_HERE)
sys.path[:0] = [folder for folder in dict.fromkeys((_HERE, _ROOT)) if folder not in sys.path]
if __name__ == "__main__":
    gc.disable()  # until the model loads, since collecting would slow the imports by a third

from collections.abc import Iterable, Iterator
from typing import Any

from advert_classifier.checkpoint import ClassifierCheckpoint
from advert_classifier.engine import BACKENDS, Classifier
from advert_classifier.plan import memory_groups
from advert_classifier.reply import Scores, format_adverts, format_scores, with_lists
from advert_classifier.request import (
    ClassificationLimits,
    ClassificationOptions,
    read_html,
    read_texts,
)
from advert_classifier.scoring import TextScorer
from advert_classifier.sentences import split_adverts
from advert_classifier.tokens import Text

from shared.logs import configure_logging
from shared.options import Parameters
from shared.runtime.footprint import report_memory
from shared.runtime.worker import Worker
from shared.settings import Settings, env_choice, env_flag
from shared.stats import EngineStats


class EndpointHandler:
    splits_sentences = True  # gives the server its playground

    def __init__(self, path: str = "") -> None:
        configure_logging()
        settings = self._settings = Settings.from_env()
        self._limits = ClassificationLimits.from_env()
        self._label_names = env_flag("LABEL_NAMES")
        backend = env_choice("BACKEND", "auto", BACKENDS)
        checkpoint = self._checkpoint = ClassifierCheckpoint.open(
            path, with_graph=backend == "onnx"
        )
        self._worker = Worker(lambda: Classifier(checkpoint, settings, backend))
        assert isinstance(self._worker.model, Classifier)
        self._scorer = TextScorer(checkpoint, self._worker, self._worker.model.token_budget)
        report_memory(__file__)

    @property
    def alive(self) -> bool:
        return self._worker.alive

    @property
    def stats(self) -> EngineStats:
        return self._worker.stats

    def read_options(self, parameters: Parameters) -> ClassificationOptions:
        return ClassificationOptions.read(
            parameters, self._checkpoint, label_names=self._label_names
        )

    def __call__(self, data: dict[str, Any]) -> list[Any]:
        return with_lists(self.lazy_reply(data))

    def lazy_reply(self, data: dict[str, Any]) -> Iterator[Any]:
        """The reply with iterators for its lists. The model has run when this returns."""
        parameters = Parameters(data)
        options = self.read_options(parameters)
        parameters.finish(strict=self._settings.strict_parameters)
        texts = read_texts(data, self._limits, pairs=not options.split_sentences)
        if not options.split_sentences:
            return self._score(texts, options)
        plain = [text.first for text in texts]
        if options.html:
            plain = read_html(plain, self._limits)
        adverts = split_adverts(plain, self._limits.sentences)
        sentences = (Text(sentence.text) for advert in adverts for sentence in advert)
        return format_adverts(adverts, self._score(sentences, options), with_text=options.html)

    def _score(self, texts: Iterable[Text], options: ClassificationOptions) -> Iterator[Scores]:
        logits = [self._scorer.logits(group, options) for group in memory_groups(texts)]
        return (scores for group in logits for scores in format_scores(group, options))


if __name__ == "__main__":
    from shared.entry import main

    main(EndpointHandler, __file__)

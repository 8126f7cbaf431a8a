"""Read a request's texts and options, and refuse what is wrong before any work is done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from advert_classifier.checkpoint import FUNCTIONS, ClassifierCheckpoint
from advert_classifier.markup import plain_text
from advert_classifier.tokens import Text
from shared.cancellation import checked
from shared.errors import RequestError, TooLargeError
from shared.options import Parameters
from shared.settings import env_integer
from shared.values import refusal

_ZERO_SHOT = ("candidate_labels", "hypothesis_template", "multi_label")


@dataclass(frozen=True)
class ClassificationLimits:
    texts: int = 100_000
    characters: int = 50_000_000
    sentences: int = 1_000_000  # after splitting
    html_characters: int = 2_000_000  # of one advert

    @classmethod
    def from_env(cls) -> "ClassificationLimits":
        return cls(
            texts=env_integer("MAX_TEXTS", cls.texts),
            characters=env_integer("MAX_CHARACTERS", cls.characters),
            sentences=env_integer("MAX_SENTENCES", cls.sentences),
            html_characters=env_integer("MAX_HTML_CHARACTERS", cls.html_characters),
        )


@dataclass(frozen=True)
class ClassificationOptions:
    labels: tuple[str, ...]
    function: str
    top_k: int | None
    max_length: int | None  # None reads the whole text
    split_sentences: bool
    html: bool = False

    @classmethod
    def read(
        cls, given: Parameters, checkpoint: ClassifierCheckpoint, *, label_names: bool
    ) -> "ClassificationOptions":
        _refuse_zero_shot(given)
        labels = checkpoint.labels
        if not given.flag("label_names", label_names):
            labels = tuple(f"LABEL_{number}" for number in range(len(labels)))
        function = given.choice("function_to_apply", "default", ("default", *FUNCTIONS))
        shortest, longest = checkpoint.tokenizer.shortest, checkpoint.longest
        split_sentences, html = given.flag("split_sentences", False), given.flag("html", False)
        if html and not split_sentences:
            raise RequestError("html needs split_sentences to be true", parameter="html")
        return cls(
            labels=labels,
            function=checkpoint.function if function == "default" else function,
            top_k=given.integer("top_k", None, 1, 1_000_000),
            max_length=given.integer("max_length", None, shortest, longest),
            split_sentences=split_sentences,
            html=html,
        )


def _refuse_zero_shot(given: Parameters) -> None:
    """Ignoring these would answer another question than the one that was asked."""
    for name in _ZERO_SHOT:
        value = given.raw(name)
        del given.schemas[name]  # the API's schema lists only what is honoured
        if value is not None:
            raise RequestError(
                f"{name} is for zero-shot classification, and this model scores its own fixed "
                "labels. Deploy an NLI model with the zero-shot-classification task instead",
                parameter=name,
            )


def _read_text(item: Any, name: str, pairs: bool) -> Text:
    if isinstance(item, str):
        return Text(item)
    if not isinstance(item, Mapping):
        raise _wrong_type(name, 'a string or {"text", "text_pair"}', item)
    if item.keys() - {"text", "text_pair"}:
        raise refusal(name, 'an object with only "text" and "text_pair"', list(item))
    first, second = item.get("text"), item.get("text_pair")
    if not isinstance(first, str):
        raise _wrong_type(f"{name}.text", "a string", first)
    if not isinstance(second, str | None):
        raise _wrong_type(f"{name}.text_pair", "a string", second)
    if second and not pairs:
        raise RequestError(f"{name} is a pair, which split_sentences cannot take", parameter=name)
    return Text(first, second or "")


def _wrong_type(name: str, allowed: str, value: Any) -> RequestError:
    # Only the type is named: containers log refusals, and the value may hold users' text.
    kind = "null" if value is None else type(value).__name__
    return RequestError(f"{name} must be {allowed}, got {kind}", parameter=name)


def read_texts(data: Mapping[str, Any], limits: ClassificationLimits, *, pairs: bool) -> list[Text]:
    inputs = data.get("inputs")
    if inputs is None:
        inputs = data.get("input")
    if inputs is None:
        raise RequestError("Missing 'inputs': send a text or a list of texts", parameter="inputs")
    if isinstance(inputs, list | tuple):
        _check_limit(len(inputs), limits.texts, "texts (MAX_TEXTS)")
        texts = [_read_text(item, f"inputs[{index}]", pairs) for index, item in enumerate(inputs)]
    else:
        texts = [_read_text(inputs, "inputs", pairs)]
    characters = sum(len(first) + len(second) for first, second in texts)
    _check_limit(characters, limits.characters, "characters (MAX_CHARACTERS)")
    return texts


def read_html(adverts: Sequence[str], limits: ClassificationLimits) -> list[str]:
    for index, advert in enumerate(adverts):
        if len(advert) > limits.html_characters:
            raise TooLargeError(
                f"An HTML advert may hold {limits.html_characters:,} characters "
                f"(MAX_HTML_CHARACTERS), and inputs[{index}] has {len(advert):,}",
                parameter="inputs",
            )
    return [plain_text(advert, f"inputs[{index}]") for index, advert in checked(enumerate(adverts))]


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        message = f"A request may hold {limit:,} {unit}, and this one has {count:,}"
        raise TooLargeError(message, parameter="inputs")

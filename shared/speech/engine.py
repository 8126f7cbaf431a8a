"""What the pipeline asks of a speech engine, and what it gets back."""

import itertools
import math
import statistics
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from shared.audio.chunks import Chunk
from shared.audio.cuts import Cutting
from shared.speakers.options import SpeakerOptions

# Written without spaces between words.
UNSPACED_LANGUAGES = frozenset({"zh", "ja", "th", "lo", "my", "yue"})
# Their letters, as ranges of a regular expression: Thai, Lao, Burmese, kana and Han.
UNSPACED_LETTERS = r"\u0e00-\u0eff\u1000-\u109f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"


@dataclass(frozen=True)
class Abilities:
    chunks_in_flight: int
    beams: bool = False
    segment_times: bool = False  # without them, a chunk is one segment
    word_times: bool = False
    translation: bool = False
    languages: frozenset[str] = frozenset()  # those that a request may name
    # `submit` is then called after each result, with what follows from it, which may be nothing.
    # Otherwise tasks come in waves, each when the last has ended.
    continuous: bool = False
    detection: bool = False  # it takes Detect tasks
    keywords: bool = False
    token_scores: bool = False  # its passages have one of `scores` for each token
    priority: bool = False  # an engine without this ignores the option
    on_gpu: bool = False
    span_detection: bool = False  # it takes DetectSpans tasks
    # With `continuous`: its results are taken in order, and it need never wait for an answer.
    in_order: bool = False
    any_language: bool = False  # its weights do not say which they know, so none is refused


@dataclass(frozen=True)
class SpeechOptions:
    """An engine with more options than these subclasses this."""

    language: str | None = None  # None detects it
    translate: bool = False
    prompt: str = ""
    temperature: float = 0.0
    seed: int = 0
    beams: int = 1
    max_new_tokens: int = 444  # for each chunk
    length_penalty: float = 1.0
    early_stopping: bool = True
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: bool = True  # those that the checkpoint lists, such as music signs
    segment_times: bool = False
    word_times: bool = False
    fast: bool = False
    retries: bool = True
    _: KW_ONLY
    keywords: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()  # the candidates for detection, or none for all
    expected_language: str | None = None  # with no `language`, what speech is unless clearly not
    # None changes language only on clear evidence, and False never does. True detects and labels
    # the language of every utterance.
    multilingual: bool | None = None
    logprobs: bool = False  # the reply gives each token's
    priority: int = 0  # higher goes first
    # The pipeline deals with these, whatever the engine.
    audio_track: int | None = None
    separate_channels: bool = False
    speakers: SpeakerOptions | None = None
    cutting: Cutting | None = None

    @property
    def assumed_language(self) -> str | None:
        return self.language or self.expected_language

    @property
    def names_speakers(self) -> bool:
        return self.separate_channels or self.speakers is not None


class TokenScore(NamedTuple):
    piece: bytes  # which may be part of a character
    log_probability: float
    times: tuple[float, float] = (0.0, 0.0)  # in its chunk, from a model that reads frames


@dataclass(frozen=True)
class Passage:
    """A run of text, with the space before it. Times count from the chunk's start, if known."""

    text: str
    tokens: tuple[int, ...]
    mean_log_probability: float = 0.0
    start: float | None = None
    end: float | None = None
    scores: tuple[TokenScore, ...] = ()


@dataclass(frozen=True)
class Decoding:
    passages: tuple[Passage, ...]
    finished: bool  # the model stopped by itself, not at the token limit or in a loop
    mean_log_probability: float = 0.0
    no_speech_probability: float = 0.0
    language: str | None = None
    language_probability: float = 1.0

    @property
    def text(self) -> str:
        return "".join(passage.text for passage in self.passages)

    @property
    def tokens(self) -> list[int]:
        return [token for passage in self.passages for token in passage.tokens]


@dataclass(frozen=True)
class Word:
    text: str  # with the space before it, so that words join to the text
    start: float
    end: float
    tokens: tuple[int, ...] = ()
    scores: tuple[TokenScore, ...] = ()

    @property
    def probability(self) -> float | None:
        """The mean of its tokens' probabilities, as in openai/whisper."""
        chances = [min(1.0, math.exp(score.log_probability)) for score in self.scores]
        return statistics.fmean(chances) if chances else None


@dataclass(frozen=True)
class _Task:
    chunk: Chunk
    options: SpeechOptions
    id: int = field(default_factory=itertools.count().__next__, init=False, compare=False)


@dataclass(frozen=True)
class Decode(_Task):
    """Gives a Decoding. A sampling engine seeds its generator with `options.seed`."""


@dataclass(frozen=True)
class Align(_Task):
    """Gives a list of Words for each passage, timed from the chunk's start."""

    decoding: Decoding


@dataclass(frozen=True)
class Detect(_Task):
    """Gives the probability of each language, by its code."""

    alone: bool = False  # no other task will use the chunk's encoding


@dataclass(frozen=True)
class DetectSpans(_Task):
    """Gives what Detect would for each span, roughly, from the chunk's one encoding."""

    spans: Sequence[tuple[float, float]]  # in seconds from the chunk's start


Task = Decode | Align | Detect | DetectSpans


class SpeechEngine(Protocol):
    @property
    def abilities(self) -> Abilities: ...

    @property
    def alive(self) -> bool: ...

    def submit(self, tasks: Sequence[Task], owner: Hashable) -> list[Future[Any]]:
        """Start the tasks together. Cancelling a future drops its work."""


@runtime_checkable
class ChecksOptions(Protocol):
    def check_options(self, options: SpeechOptions) -> None:
        """Refuse, before any work, what `Abilities` cannot express."""


@runtime_checkable
class RewritesText(Protocol):
    def rewrite_text(self, text: str, options: SpeechOptions) -> str:
        """Called for each passage on the request's thread, so that the model's is free."""

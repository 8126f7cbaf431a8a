"""What the pipeline asks of a speech engine, and what it gets back."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from shared.audio.chunks import Chunk

# Written without spaces between words.
UNSPACED_LANGUAGES = frozenset({"zh", "ja", "th", "lo", "my", "yue"})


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


@dataclass(frozen=True)
class Passage:
    """A run of text, with the space before it. Times count from the chunk's start, if known."""

    text: str
    tokens: tuple[int, ...]
    mean_log_probability: float = 0.0
    start: float | None = None
    end: float | None = None


@dataclass(frozen=True)
class Decoding:
    passages: tuple[Passage, ...]
    finished: bool  # the model stopped by itself, not at the token limit or in a loop
    mean_log_probability: float = 0.0
    no_speech_probability: float = 0.0
    language: str | None = None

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


@dataclass(frozen=True)
class Decode:
    """Gives a Decoding. A sampling engine seeds its generator with `options.seed`."""

    chunk: Chunk
    options: SpeechOptions


@dataclass(frozen=True)
class Align:
    """Gives a list of Words for each passage, timed from the chunk's start."""

    chunk: Chunk
    options: SpeechOptions
    decoding: Decoding


Task = Decode | Align


class SpeechEngine(Protocol):
    @property
    def abilities(self) -> Abilities: ...

    @property
    def alive(self) -> bool: ...

    def submit(self, tasks: Sequence[Task], owner: Hashable) -> list[Future[Any]]:
        """Start the tasks together. Cancelling a future drops its work."""

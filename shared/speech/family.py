"""What the pipeline leaves to a family of models: how a chunk becomes segments."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shared.audio.chunks import Chunk
from shared.audio.cuts import DEFAULT_CUTTING, Cutting
from shared.speech.channels import Channel
from shared.speech.engine import Abilities, SpeechOptions
from shared.speech.segments import Segment
from shared.speech.steps import Steps


@dataclass
class Outcome:
    segments: list[Segment] = field(default_factory=list)
    truncated: bool = False
    language: str | None = None

    def __add__(self, later: "Outcome") -> "Outcome":
        truncated = self.truncated or later.truncated
        return Outcome(self.segments + later.segments, truncated, self.language or later.language)


@dataclass(frozen=True)
class Family:
    """`transcribe` yields each task that a chunk needs, and is sent its result."""

    chunk_seconds: int  # the longest chunk that its models take
    transcribe: Callable[[Chunk, Channel, SpeechOptions, Abilities], Steps[Outcome]]
    cutting: Cutting = DEFAULT_CUTTING  # of a recording that is longer than a chunk

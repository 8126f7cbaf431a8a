"""Decide where chunks begin and end. Everything here counts in the voice detector's frames."""

import itertools
from dataclasses import dataclass

import numpy as np

from shared.audio import SAMPLE_RATE
from shared.audio.decode import Samples
from shared.audio.silero import FRAME

Span = tuple[int, int]

FRAME_SECONDS = FRAME / SAMPLE_RATE
SPEECH = 0.35  # a low probability, since a missed word costs more than a decoded cough
SHORTEST_SPEECH = 2

# Kept around speech, since the detector is late at soft beginnings.
MARGIN = round(0.5 / FRAME_SECONDS)
# A shorter pause stays in a chunk whole, in case the detector missed a word there.
LONG_SILENCE = round(4 / FRAME_SECONDS)

_AMPLE_PAUSE = round(0.6 / FRAME_SECONDS)
_SMOOTHING = 5


@dataclass(frozen=True)
class Cutting:
    """What a request may change, as OpenAI's `server_vad` does."""

    threshold: float = SPEECH
    margin: int = MARGIN  # kept before speech
    silence: int = LONG_SILENCE  # a pause of this length ends a chunk
    shortest: int = 0  # but in a chunk's first frames, only a long silence does

    def rescaled(self, voice: Samples) -> Samples:
        """Probabilities that pass SPEECH where the given ones pass the threshold."""
        if self.threshold == SPEECH:
            return voice
        return np.interp(voice, [0, self.threshold, 1], [0, SPEECH, 1]).astype(np.float32)

    def lead_to_skip(self, first_speech: int) -> int:
        """Whisper's first timestamp is at most 1 s, so a longer lead would shift the others."""
        skips = first_speech >= min(self.silence, LONG_SILENCE) // 2
        return max(0, first_speech - self.margin) if skips else 0


DEFAULT_CUTTING = Cutting()


def runs(flags: np.ndarray) -> list[Span]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def speech_spans(voice: Samples) -> list[Span]:
    return [(start, end) for start, end in runs(voice >= SPEECH) if end - start >= SHORTEST_SPEECH]


def has_long_silence(voice: Samples) -> bool:
    """Before the speech or within it."""
    spans = speech_spans(voice)
    pauses = (after[0] - before[1] for before, after in itertools.pairwise(spans))
    lead = DEFAULT_CUTTING.lead_to_skip(spans[0][0]) if spans else 0
    return bool(lead) or max(pauses, default=0) >= LONG_SILENCE


def best_cut(voice: Samples, loudness: Samples, earliest: int, latest: int) -> int:
    """A cut in the longest pause (the last, of ample ones), or else at the quietest point."""
    pauses = runs(voice[earliest:latest] < SPEECH)
    if pauses:
        start, end = max(pauses, key=lambda pause: (min(pause[1] - pause[0], _AMPLE_PAUSE), pause))
        if end - start >= _AMPLE_PAUSE:
            return earliest + (start + end) // 2
        if end - start >= _SMOOTHING:
            earliest, latest = earliest + start, earliest + end
    padded = np.pad(loudness, _SMOOTHING // 2, mode="edge")
    smooth = np.convolve(padded, np.ones(_SMOOTHING), mode="valid")
    return earliest + int(smooth[earliest:latest].argmin())


def lookahead(longest: int) -> int:
    """The frames that `next_chunk` must see, unless the recording ends sooner."""
    return longest + 2 * LONG_SILENCE


def next_chunk(
    voice: Samples, loudness: Samples, longest: int, cutting: Cutting = DEFAULT_CUTTING
) -> tuple[int, bool]:
    """How many frames to take from the front, and whether they are speech or to be skipped."""
    spans = speech_spans(voice)
    if not spans:
        ended = len(voice) < lookahead(longest)
        return len(voice) - (0 if ended else LONG_SILENCE), False
    if lead := cutting.lead_to_skip(spans[0][0]):
        return lead, False
    following = [start for start, _ in spans[1:]] + [len(voice)]
    tail = min(MARGIN, cutting.silence // 2)
    for (_, end), resumes in zip(spans, following, strict=True):
        enough = cutting.silence if end >= cutting.shortest else LONG_SILENCE
        if resumes - end >= enough and end + tail <= longest:
            return end + tail, True
    if len(voice) <= longest:
        return len(voice), True
    # Leave the next chunk more than a scrap, in which a model would find phantom words.
    latest = min(longest, len(voice) - LONG_SILENCE // 2)
    return best_cut(voice, loudness, max(longest // 2, spans[0][0] + 1), latest), True

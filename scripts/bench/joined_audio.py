"""Long recordings made of the benchmark's clips."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.harness import CACHE
from bench.speech import Clip

_RATE = 16_000
_SILENCE_DECIBELS = 30
_MUSIC_DECIBELS_BELOW = 10


def join_clips(
    name: str,
    clips: Sequence[Clip],
    *,
    trim: bool = False,
    pause: float | Sequence[float] = 0,
    music: Path | None = None,
) -> tuple[Path, list[tuple[float, float]]]:
    """Write one file, and give it with each clip's span in seconds, with the pause after it."""
    import librosa
    import soundfile

    parts = [librosa.load(clip.file, sr=_RATE)[0] for clip in clips]
    if trim:
        parts = [librosa.effects.trim(part, top_db=_SILENCE_DECIBELS)[0] for part in parts]
    pauses = np.broadcast_to(pause, len(parts))
    parts = [np.pad(one, (0, round(gap * _RATE))) for one, gap in zip(parts, pauses, strict=True)]
    samples = np.concatenate(parts)
    if music is not None:
        tune = np.resize(librosa.load(music, sr=_RATE)[0], len(samples))
        samples = samples + tune * samples.std() / tune.std() * 10 ** (-_MUSIC_DECIBELS_BELOW / 20)
    file = CACHE / f"{name}.flac"
    file.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(file, samples / max(1.0, np.abs(samples).max()), _RATE)
    ends = itertools.accumulate((len(part) / _RATE for part in parts), initial=0.0)
    return file, list(itertools.pairwise(ends))

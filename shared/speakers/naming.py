"""Give the clusters their names, and join their subsegments into turns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from shared.speakers.subsegments import Subsegment
from shared.speakers.turns import Turn, letters
from shared.speakers.voices import Voices

# Lower than within a recording, since a sample may come from another day and another microphone.
_SAME_VOICE = 0.55
_PAUSE_SECONDS = 0.5  # a shorter one does not end a turn


def _recognise(voices: Voices, labels: np.ndarray, known: Mapping[str, Voices]) -> dict[int, str]:
    """Each name goes to one label at most, and to none if nobody sounds like its sample."""
    if not known:
        return {}
    speakers, numbers, names = voices.grouped(labels), np.unique(labels).tolist(), list(known)
    similarity = np.hstack([speakers.similarity(one) for one in known.values()])
    # Clipped, so that a choice between two strangers cannot displace a true match.
    margins = (similarity - _SAME_VOICE).clip(0)
    pairs = zip(*linear_sum_assignment(margins, maximize=True), strict=True)
    return {numbers[row]: names[column] for row, column in pairs if margins[row, column]}


def name_turns(
    subsegments: Sequence[Subsegment],
    voices: Voices,
    labels: np.ndarray,
    known: Mapping[str, Voices],
) -> list[Turn]:
    groups: dict[int, list[Subsegment]] = {}
    for subsegment, label in zip(subsegments, labels.tolist(), strict=True):
        groups.setdefault(label, []).append(subsegment)
    names, unused = _recognise(voices, labels, known), letters(known)
    turns: list[Turn] = []
    for label, group in groups.items():
        name = names.get(label) or next(unused)
        for subsegment in group:
            start, end = round(subsegment.start, 3), round(subsegment.end, 3)
            if turns and turns[-1].speaker == name and start - turns[-1].end < _PAUSE_SECONDS:
                turns[-1] = replace(turns[-1], end=max(end, turns[-1].end))
            else:
                turns.append(Turn(start, end, name, label in names))
    return sorted(turns, key=lambda turn: turn.start)

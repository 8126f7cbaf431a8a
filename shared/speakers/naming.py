"""Give the clusters their names, and join their pieces into turns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from shared.speakers.pieces import Piece
from shared.speakers.turns import Turn, letters

_SAME_VOICE = 0.45
_PAUSE_SECONDS = 0.3  # a shorter one does not end a turn


def _voice(pieces: Sequence[Piece]) -> np.ndarray:
    total = np.sum([piece.embedding * piece.clean_seconds for piece in pieces], axis=0)
    voice: np.ndarray = total / max(np.linalg.norm(total), 1e-9)
    return voice


def name_turns(
    pieces: Sequence[Piece], labels: Sequence[int], known: Mapping[str, Sequence[Piece]]
) -> list[Turn]:
    groups: dict[int, list[Piece]] = {}
    for piece, label in zip(pieces, labels, strict=True):
        groups.setdefault(label, []).append(piece)
    names = {}
    if known:
        scores = np.array(
            [[_voice(a) @ _voice(b) for b in known.values()] for a in groups.values()]
        )
        for row, column in zip(*linear_sum_assignment(scores, maximize=True), strict=True):
            if scores[row, column] > _SAME_VOICE:
                names[row] = list(known)[column]
    unused = letters(known)
    turns: list[Turn] = []
    for number, group in enumerate(groups.values()):
        name = names.get(number) or next(unused)
        for piece in group:
            start, end = round(piece.start, 3), round(piece.end, 3)
            if turns and turns[-1].speaker == name and start - turns[-1].end < _PAUSE_SECONDS:
                turns[-1] = replace(turns[-1], end=max(end, turns[-1].end))
            else:
                turns.append(Turn(start, end, name, number in names))
    return sorted(turns, key=lambda turn: turn.start)

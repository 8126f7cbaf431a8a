"""Greedy CTC: each frame has a token, of which blanks and repeats are dropped."""

from dataclasses import dataclass

import numpy as np

from shared.models.frames import Frames
from shared.runtime.work import Work
from shared.speech.frames.search import Choose, Emission


@dataclass(frozen=True)
class CtcSearch:
    blank: int

    def __call__(self, frames: Frames, choose: Choose | None = None) -> Work[list[list[Emission]]]:
        every_score, found = frames.rows.float().log_softmax(1), []
        scores, tokens = (part.cpu().numpy() for part in every_score.max(1))
        for clip, (start, length) in enumerate(zip(frames.starts, frames.lengths, strict=True)):
            own = slice(start, start + length)
            if choose:
                token = self.blank
                for row, choices in enumerate(every_score[own].cpu().numpy(), start):
                    token = tokens[row] = choose(choices, (self.blank, token), clip)
                    scores[row] = choices[token]
            found.append(self._collapsed(tokens[own], scores[own]))
            yield 0
        return found

    def _collapsed(self, tokens: np.ndarray, scores: np.ndarray) -> list[Emission]:
        """A token's probability is the highest in its run."""
        firsts = np.flatnonzero(np.diff(tokens, prepend=-1))
        counts, peaks = np.diff(firsts, append=len(tokens)), np.maximum.reduceat(scores, firsts)
        runs = map(Emission, *(part.tolist() for part in (tokens[firsts], firsts, counts, peaks)))
        return [run for run in runs if run.token != self.blank]

"""Compare voices, whatever the amount of speech that each was heard in.

An embedding is its speaker's voice plus noise, whose variance falls as 1 / seconds. Noise lowers
every cosine, so a fixed threshold on cosines splits short turns or joins long ones. Dividing by
the expected loss (the correction for attenuation) puts one voice near 1 at every length.
"""

from dataclasses import dataclass

import numpy as np

_NOISE_SECONDS = 1.15  # an embedding of this much speech is half voice and half noise
_MOST_AGREEMENT = 1.15  # in clean audio, one voice's embeddings are this much more alike


def reliability(seconds: np.ndarray) -> np.ndarray:
    """The expected cosine between an embedding of this much speech and the voice itself."""
    return np.sqrt(seconds / (seconds + _NOISE_SECONDS))


@dataclass(frozen=True)
class Voices:
    """Each row sums the embeddings of some speech, weighted so that rows can be added."""

    sums: np.ndarray
    seconds: np.ndarray

    @classmethod
    def of(cls, embeddings: np.ndarray, seconds: np.ndarray) -> "Voices":
        return cls(embeddings * np.sqrt(seconds * (seconds + _NOISE_SECONDS))[:, None], seconds)

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, rows: np.ndarray) -> "Voices":
        return Voices(self.sums[rows], self.seconds[rows])

    def __add__(self, other: "Voices") -> "Voices":
        return Voices(self.sums + other.sums, self.seconds + other.seconds)

    def grouped(self, labels: np.ndarray) -> "Voices":
        """One row for each label, in the labels' sorted order."""
        _, rows = np.unique(labels, return_inverse=True)
        sums = np.zeros((rows.max() + 1, self.sums.shape[1]))
        np.add.at(sums, rows, self.sums)
        return Voices(sums, np.bincount(rows, self.seconds))

    @property
    def directions(self) -> np.ndarray:
        return self.sums / np.linalg.norm(self.sums, axis=1, keepdims=True).clip(1e-9)

    @property
    def independent_seconds(self) -> np.ndarray:
        """Less than `seconds` where the same audio recurs, as a jingle or a prompt does.

        Its noise then does not average out, which shows as a longer sum than a voice could give.
        """
        power = np.square(self.sums).sum(1) / np.square(self.seconds).clip(1e-9)
        noise = (power / _MOST_AGREEMENT - 1).clip(1e-9)
        return np.minimum(self.seconds, _NOISE_SECONDS / noise)

    def similarity(self, others: "Voices") -> np.ndarray:
        """[these, others]: an estimate of the cosine between the voices themselves."""
        expected = np.outer(*(reliability(one.independent_seconds) for one in (self, others)))
        return self.directions @ others.directions.T / expected.clip(1e-9)

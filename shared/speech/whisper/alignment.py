"""Time words by following the decoder's attention through the audio."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared.kernels.transfer import HostCopy
from shared.models.decoder import Decoder
from shared.models.whisper.config import WhisperConfig
from shared.models.whisper.features import SAMPLES_A_POSITION
from shared.runtime.work import Work
from shared.speech.engine import UNSPACED_LANGUAGES, Align, Word
from shared.speech.whisper.gaps import Aligned
from shared.speech.whisper.tokens import SECONDS_A_TIMESTAMP, Vocabulary
from shared.speech.words import split_words

_MEDIAN_WIDTH = 7


def entry_frames(affinity: np.ndarray) -> list[int]:
    """The frame at which the best forward path through [tokens, frames] reaches each token."""
    tokens, frames = affinity.shape
    entries = np.zeros((tokens, frames), np.int64)
    best = affinity[0].cumsum(dtype=np.float64)
    for token in range(1, tokens):
        # A path enters this token at some frame, from above or diagonally, and then runs along it.
        arriving = np.maximum(best, np.concatenate([[-np.inf], best[:-1]]))
        running = affinity[token].cumsum(dtype=np.float64)
        gains = arriving - (running - affinity[token])
        peaks = np.maximum.accumulate(gains)
        entered = np.maximum.accumulate(np.where(gains == peaks, np.arange(frames), 0))
        diagonal = arriving[entered] > best[entered]
        entries[token] = 2 * entered + diagonal
        best = peaks + running
    path, frame = [], frames - 1
    for token in range(tokens - 1, 0, -1):
        entered_at, was_diagonal = divmod(int(entries[token, frame]), 2)
        path.append(entered_at)
        frame = entered_at - was_diagonal
    return [0, *reversed(path)]


class Aligner:
    def __init__(self, decoder: Decoder, config: WhisperConfig, vocabulary: Vocabulary) -> None:
        self._decoder, self._config, self._vocabulary = decoder, config, vocabulary

    def __call__(self, tasks: Sequence[Align], cross: Any) -> Work[list[Callable[[], Aligned]]]:
        """`cross` is the chunks' keys and values. Each function given finds one chunk's path."""
        vocabulary, rows, skipped = self._vocabulary, [], []
        for task in tasks:
            untimed = replace(task.options, segment_times=False)
            instructions = vocabulary.instructions(task.decoding.language or "en", untimed)
            tokens = [vocabulary.start, *instructions, *task.decoding.tokens]
            rows.append(tokens[: self._config.text_positions])
            skipped.append(len(instructions))  # the row before a token is the one that predicts it
        frames = [-(-len(task.chunk.samples) // SAMPLES_A_POSITION) for task in tasks]
        affinities = yield from self._affinities(rows, cross, frames)
        copies = (HostCopy(own[first:]) for own, first in zip(affinities, skipped, strict=True))
        return [functools.partial(self._words, *pair) for pair in zip(tasks, copies, strict=True)]

    def _words(self, task: Align, copy: HostCopy) -> Aligned:
        affinity = copy.read()
        vocabulary, language = self._vocabulary, task.decoding.language or "en"
        text, frames, starts = task.decoding.tokens, affinity.shape[1], entry_frames(affinity)
        starts += [frames] * (len(text) + 1 - len(starts))
        times = [frame * SECONDS_A_TIMESTAMP for frame in starts]
        passages = task.decoding.passages
        offsets = itertools.accumulate((len(passage.tokens) for passage in passages), initial=0)
        spaced = task.options.translate or language not in UNSPACED_LANGUAGES
        aligned: list[list[Word]] = []
        for passage, offset in zip(passages, offsets, strict=False):
            aligned.append([])
            scores = iter(passage.scores)
            for word, start, end in split_words(passage.tokens, vocabulary.decode, spaced):
                own = tuple(itertools.islice(scores, len(word.tokens)))
                first, last = times[offset + start], times[offset + end]
                aligned[-1].append(replace(word, start=first, end=last, scores=own))
        return aligned

    def _affinities(
        self, rows: list[list[int]], cross: Any, frames: list[int]
    ) -> Work[list[Tensor]]:
        """How much the alignment heads attend from each row's tokens to each of its frames."""
        decoder, shapes = self._decoder, zip(map(len, rows), frames, strict=True)
        totals = [torch.zeros(shape, device=decoder.runtime.device) for shape in shapes]

        def watch(row: int, scores: Tensor) -> None:
            weights = scores[..., : frames[row]].softmax(-1)
            spread, mean = torch.std_mean(weights, 1, correction=0, keepdim=True)
            standard = (weights - mean) / spread.clamp_min(1e-12)
            filtered = _median_filter(standard.flatten(0, 1)).view_as(standard)
            totals[row] += filtered.sum(0)

        prompts = decoder.embed_prompts(rows)
        yield from decoder.watch_cross(prompts, cross, self._config.alignment_heads, watch)
        return totals


def _median_filter(rows: Tensor) -> Tensor:
    padded = F.pad(rows, (_MEDIAN_WIDTH // 2,) * 2, mode="replicate")
    # A sorting network over shifted copies is several times faster than torch.median.
    lanes = list(padded.unfold(1, _MEDIAN_WIDTH, 1).unbind(2))
    for sweep in range(_MEDIAN_WIDTH):
        for low in range(sweep % 2, _MEDIAN_WIDTH - 1, 2):
            left, right = lanes[low : low + 2]
            lanes[low : low + 2] = left.minimum(right), left.maximum(right)
    return lanes[_MEDIAN_WIDTH // 2]

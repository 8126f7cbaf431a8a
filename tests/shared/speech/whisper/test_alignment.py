import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shared.audio.chunks import Chunk
from shared.speech.engine import Align, Decode, SpeechOptions
from shared.speech.whisper.alignment import entry_frames
from shared.speech.words import split_words
from support.audio import ENGLISH, samples
from support.whisper import run, tiny


def best_entries(affinity):
    """Dynamic time warping, one cell at a time."""
    best = {(0, 0): (affinity[0, 0], [0])}
    for token, frame in list(itertools.product(*map(range, affinity.shape)))[1:]:
        before = [(token, frame - 1), (token - 1, frame), (token - 1, frame - 1)]
        score, entries = max(best[cell] for cell in before if cell in best)
        best[token, frame] = (score + affinity[token, frame], [*entries, frame][: token + 1])
    return best[affinity.shape[0] - 1, affinity.shape[1] - 1][1]


@given(st.integers(1, 6), st.integers(1, 12), st.integers(0, 2**31))
def test_the_path_is_the_best_one(tokens, frames, seed):
    affinity = np.random.default_rng(seed).normal(size=(tokens, frames))
    assert entry_frames(affinity) == best_entries(affinity)


@torch.inference_mode()
def test_a_batch_is_aligned_as_its_chunks_are_alone():
    model, options = tiny(), SpeechOptions("en", fast=True)
    chunks = [Chunk(0, samples(name)) for name in list(ENGLISH)[:3]]
    decodings = run(model, [Decode(chunk, options) for chunk in chunks])
    tasks = [Align(chunk, options, one) for chunk, one in zip(chunks, decodings, strict=True)]
    requests = [model.request(task) for task in tasks]
    list(model.prefill([(request, None) for request in requests]))  # as a GPU gets them
    assert [request.result() for request in requests] == run(model, tasks)
    assert len({len(request.result()[0]) for request in requests}) > 1


def split(text, spaced=True):
    vocabulary = tiny().vocabulary
    return [
        word.text for word, _, _ in split_words(vocabulary.encode(text), vocabulary.decode, spaced)
    ]


@pytest.mark.parametrize(
    "expected",
    [[" C'est", " l'été !", " « Déjà ? »"], [" It's", " 3.5,", ' "fine".'], [" ..."]],
)
def test_punctuation_stays_with_its_word(expected):
    assert split("".join(expected)) == expected


@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd")), st.booleans()
)
def test_words_join_to_the_text(text, spaced):
    assert "".join(split(text, spaced)) == text

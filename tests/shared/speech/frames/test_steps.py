"""Cutting, recovery and keywords, with no model."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.audio import cuts
from shared.audio.chunks import Chunk
from shared.audio.silero import FRAME
from shared.speech.engine import Decoding, Passage, SpeechOptions, TokenScore
from shared.speech.frames.family import FRAMES
from shared.speech.frames.keywords import KeywordBias
from shared.speech.frames.recovery import hear


def voice_of(*spans, seconds):
    times = np.arange(round(seconds / cuts.FRAME_SECONDS)) * cuts.FRAME_SECONDS
    return np.any([(start <= times) & (times < end) for start, end in spans], 0).astype(np.float32)


def run(steps, said):
    """`said` gives a chunk's words, each with its start in the recording and its probability."""
    answer = None
    try:
        while True:
            if isinstance(step := steps.send(answer), list):
                answer = [run(one, said) for one in step]
                continue
            words = [(text, start - step.chunk.offset, p) for text, start, p in said(step.chunk)]
            scores = [
                TokenScore(f" {w}".encode(), math.log(p), (at, at + 0.9)) for w, at, p in words
            ]
            answer = Decoding((Passage("", (0,) * len(scores), scores=tuple(scores)),), True)
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize(
    ("probability", "retries", "expected"),
    [(0.9, True, "one two three"), (0.4, True, "one three"), (0.9, False, "one three")],
)
def test_skipped_speech_is_decoded_alone_and_kept_if_it_is_likely(probability, retries, expected):
    voice = voice_of((0, 1), (2, 3), (4, 5), seconds=5)

    def said(chunk):
        whole = [("one", 0, 0.9), ("three", 4, 0.9)]
        return whole if chunk.seconds > 4 else [("two", 2, probability)]

    chunk = Chunk(0, np.ones(len(voice) * FRAME, np.float32), voice)
    words = run(hear(chunk, SpeechOptions(retries=retries)), said)
    assert [word.text.strip() for word in words] == expected.split()
    assert [round(word.start, 3) for word in words] in ([0, 2, 4], [0, 4])


def test_a_short_pause_ends_a_chunk_once_it_is_long_enough_to_show_its_language():
    voice = voice_of((0, 1), (2, 4), (5, 6), seconds=60)
    frames, is_speech = cuts.next_chunk(voice, voice, 937, FRAMES.cutting)
    assert is_speech and 4 < frames * cuts.FRAME_SECONDS < 5


PIECES = dict(enumerate([b"", b" ", b" K", b" C", b"ar", b"l", b"a", b"A", b"o"]))


def scores(**logits):
    return np.array([logits.get(piece.decode().strip() or "x", -30) for piece in PIECES.values()])


def test_a_keyword_wins_a_close_call_and_not_a_clear_one():
    for gap, expected in ((2, b" K"), (12, b" C")):
        bias = KeywordBias(["Karl"], PIECES)
        assert PIECES[bias(scores(C=0, K=-gap), (0,), 0)] == expected


@given(st.lists(st.floats(-30, 0), min_size=len(PIECES), max_size=len(PIECES)))
def test_no_keyword_begins_in_silence(logits):
    assert KeywordBias(["Karl"], PIECES)(np.array([1, *logits[1:]]), (0,), 0) == 0

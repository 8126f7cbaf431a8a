"""Giving words and chunks to the speakers of given turns."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shared.audio.chunks import Chunk
from shared.speakers.turns import Turn
from shared.speech.engine import Word
from shared.speech.segments import Segment
from shared.speech.speakers import cut_at_changes, label_segments

WORD_SECONDS = 0.3

spans = st.tuples(st.floats(0, 20), st.floats(0.01, 8), st.sampled_from("ABC"))
any_turns = st.lists(spans, max_size=8).map(
    lambda spans: [Turn(start, start + seconds, name) for start, seconds, name in sorted(spans)]
)


def spoken(text, start=0.0):
    words = tuple(
        Word(f" {word}", start + WORD_SECONDS * at, start + WORD_SECONDS * (at + 1), (at,))
        for at, word in enumerate(text.split())
    )
    return Segment(f" {text}", start, words[-1].end, words, tuple(range(len(words))))


def lines(segments, *turns):
    return [f"{one.speaker}:{one.text}" for one in label_segments(segments, turns)]


def test_a_segment_is_split_where_the_speaker_changes():
    turns = [Turn(0, 0.9, "A"), Turn(0.9, 1.8, "B")]
    first, second = label_segments([spoken("Are you there? Yes I am.")], turns)
    assert (first.speaker, first.text, first.tokens) == ("A", " Are you there?", (0, 1, 2))
    assert (second.speaker, second.text, second.start) == ("B", " Yes I am.", first.end)


def test_a_change_that_is_a_word_off_moves_to_the_sentences_end():
    segments = [spoken("Are you there? Yes I am.")]
    for change in (0.7, 1.1):
        turns = (Turn(0, change, "A"), Turn(change, 1.8, "B"))
        assert lines(segments, *turns) == ["A: Are you there?", "B: Yes I am."]


def test_a_sentence_does_not_flicker_in_an_overlap_or_a_gap():
    segments = [spoken("We met Dr. Lee last week in Paris.")]
    whole = ["A: We met Dr. Lee last week in Paris."]
    assert lines(segments, Turn(0, 2.4, "A"), Turn(0.6, 1.5, "B")) == whole
    assert lines(segments, Turn(0, 0.9, "A"), Turn(0.9, 1.1, "B"), Turn(1.5, 2.4, "A")) == whole


def test_a_one_word_answer_is_a_turn():
    turns = (Turn(0, 0.6, "A"), Turn(0.6, 0.9, "B"), Turn(0.9, 1.5, "A"))
    assert lines([spoken("Ready now? Yes. Then go.")], *turns) == [
        "A: Ready now?",
        "B: Yes.",
        "A: Then go.",
    ]


def test_words_far_from_any_turn_go_to_the_nearer_and_letters_follow_the_words():
    turns = (Turn(0, 1, "A"), Turn(2, 3, "B"), Turn(20, 21, "Zoe", known=True))
    assert lines([spoken("Near.", 5), spoken("Far.", 17)], *turns) == ["A: Near.", "Zoe: Far."]


@given(any_turns, st.lists(st.text("ab.,", min_size=1, max_size=3), min_size=1, max_size=30))
def test_no_word_is_lost_or_moved(turns, words):
    segments = [spoken(" ".join(words)), Segment(" Untimed.", 10, 12), spoken("The end.", 12)]
    labelled = label_segments(segments, turns)
    for field in ("words", "tokens", "text"):
        before, after = (
            [x for one in all for x in getattr(one, field)] for all in (segments, labelled)
        )
        assert before == after
    order = "".join(dict.fromkeys(one.speaker for one in labelled))
    assert "ABC".startswith(order)


def chunk_at(start, seconds):
    return Chunk(start * 16_000, np.ones(seconds * 16_000, np.float32), np.ones(seconds * 32))


def test_a_chunk_is_cut_between_turns_but_not_for_an_interjection():
    turns = [Turn(8, 13, "A"), Turn(11, 12, "B"), Turn(14, 17, "B"), Turn(17, 17.3, "A")]
    parts = cut_at_changes(chunk_at(10, 8), turns)
    assert [(round(part.offset, 1), name) for part, name in parts] == [(10, "A"), (13.5, "B")]


@given(any_turns)
def test_a_chunks_parts_make_up_the_chunk(turns):
    chunk, at = chunk_at(4, 12), 4 * 16_000
    for part, name in cut_at_changes(chunk, turns):
        assert part.start == at and part.seconds > 0.2 and name in "ABC"
        at += len(part.samples)
    assert at == chunk.start + len(chunk.samples)

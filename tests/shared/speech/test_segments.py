import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.speech import quality
from shared.speech.engine import Decoding, Passage, Word
from shared.speech.segments import build_segments, fit_to_speech
from shared.speech.whisper.gaps import divide, find_gaps, looks_skipped

TIMES = st.none() | st.floats(0, 30)


@given(st.lists(st.tuples(TIMES, TIMES), max_size=6))
def test_segments_are_in_order_whatever_the_model_says(times):
    passages = tuple(Passage(" a", (1,), 0, start, end) for start, end in times)
    segments = build_segments(Decoding(passages, True), None, 100, (0, 12), 0)
    clock = [100, *(time for one in segments for time in (one.start, one.end)), 112]
    assert len(segments) == len(times) and clock == sorted(clock)


@pytest.mark.parametrize(
    ("word", "fitted"),
    [
        ((2.7, 5.15), (4.9, 5.15)),
        ((2.2, 5.02), (2.2, 3.1)),
        ((2.65, 4.4), (4.9, 5)),
        ((3.5, 4), (3.5, 4)),
    ],
)
def test_a_word_gives_up_the_pause_beside_it(word, fitted):
    found = fit_to_speech(Word(" a", *word), [(0, 3), (5, 8)])
    assert (found.start, found.end) == pytest.approx(fitted)


def test_a_skipped_utterance_is_found_and_the_words_part_around_it():
    words = [Word(" Before.", 0, 1), Word(" A", 1.9, 2.1), Word(" sentence", 2.1, 7)]
    speech = [(0, 1.1), (2, 5), (6, 7)]
    (gap,) = find_gaps([words], speech)
    assert (gap.start, gap.end) == (1.75, 5.25)
    parts = divide(Decoding((Passage("", ()),), True), [words], [gap])
    assert [part.text for part, _ in parts] == [" Before.", " A sentence"]


def test_a_slowly_said_number_is_no_gap():
    assert (
        find_gaps([[Word(" Call", 0, 0.4), Word(" 0142685300", 0.4, 5)]], [(0, 2), (2.4, 5)]) == []
    )


def test_a_loop_is_told_from_a_phrase_said_three_times():
    phrase = list(range(12))
    assert quality.loop_start([99, *phrase * 3]) is None
    assert quality.loop_start([99, *phrase * 6]) == 13
    assert quality.repeats_a_phrase([*phrase, 50, *phrase, 51])
    assert not quality.repeats_a_phrase([*phrase, 5, 5])


def test_timestamps_move_to_the_speech_near_them():
    passages = (Passage(" a", (1,), 0, 0, 5.2), Passage(" b", (1,), 0, 5.2, 12))
    speech = [(0.9, 3), (4.9, 9)]
    segments = build_segments(Decoding(passages, True), None, 100, (0, 12), 0, speech)
    assert [(one.start, one.end) for one in segments] == [(100.8, 103), (104.8, 109)]


@pytest.mark.parametrize(
    ("spans", "skipped"),
    [
        ([(0, 3), (4, 7), (8, 11)], False),
        ([(0, 3), (8, 11)], True),
        ([(0, 3), (3, 11)], True),
        ([(0, 7), (8, 11)], True),
    ],
)
def test_timestamps_and_the_amount_of_text_show_a_skipped_sentence(spans, skipped):
    passages = tuple(Passage(" word" * 9, (), 0, *span) for span in spans)
    assert looks_skipped(Decoding(passages, True), [(0, 3), (4, 7), (8, 11)]) == skipped

"""Several channels: what is mixed, and what is left of each when they are taken apart."""

from concurrent.futures import CancelledError

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.audio.chunks import Chunker
from shared.audio.inputs import AudioLimits, read_audio
from shared.audio.windows import with_context
from shared.cancellation import Cancellation
from support.audio import ENGLISH, FRENCH, RATE, encode, joined, silence, wav

ONE, OTHER = (joined(list(names), 0.3)[0][: 11 * RATE] for names in (ENGLISH, FRENCH))


def read(inputs):
    return read_audio(inputs, AudioLimits())[0]


def chords(seed):
    """As loud as the speech, with new notes twice a second."""
    notes = 220 * 2 ** (np.random.default_rng(seed).integers(0, 24, (22, 3)) / 12)
    hertz = np.repeat(notes, RATE // 2, axis=0)
    tune = np.sin(2 * np.pi * hertz.cumsum(0) / RATE).sum(1)
    return tune / tune.std() * ONE.std()


def likeness(a, b):
    return np.corrcoef(a[: len(ONE)], b[: len(ONE)])[0, 1]


@pytest.mark.parametrize(
    ("layout", "count", "speaking"), [("5.1", 6, 2), ("5.1", 6, 3), ("7.1", 8, 2), ("stereo", 2, 1)]
)
def test_the_mix_favours_the_channel_with_speech(layout, count, speaking):
    channels = [ONE if number == speaking else chords(number) for number in range(count)]
    content = encode(np.stack(channels, 1) / 2, "flac", "flac", RATE, layout)
    assert likeness(read(content).samples(), ONE) > 0.9  # an even mix gives 0.35 to 0.7


def test_the_centre_leads_the_voices_around_it():
    channels = np.zeros((len(ONE), 6))
    channels[:, 0], channels[:, 2] = OTHER / OTHER.std() * ONE.std(), ONE
    mixed = read(encode(channels / 2, "flac", "flac", RATE, "5.1")).samples()
    assert likeness(mixed, ONE) > 0.95


def test_two_sides_that_take_turns_are_both_mixed_whole():
    left, right = np.concatenate([ONE, 0 * OTHER]), np.concatenate([0 * ONE, OTHER])
    mixed = read(np.stack([left, right], 1)).samples()
    np.testing.assert_allclose(mixed, (left + right) / 2, atol=1e-6)


@pytest.mark.parametrize(("decibels", "delay"), [(-40, 0), (-20, 0.013), (-30, 0.35)])
def test_a_faint_copy_of_another_channel_is_not_speech(decibels, delay):
    dulled = np.convolve(ONE, [0.5, 0.3, 0.2])
    copy = np.concatenate([silence(delay), dulled])[: len(ONE)] * 10 ** (decibels / 20)
    recording = read(wav(np.stack([ONE, copy], 1), 8000))
    assert {number for number, _ in Chunker().channel_chunks(recording)} == {0}


@pytest.mark.parametrize("gain", [1, 0.03])
def test_someone_who_speaks_at_the_same_time_is_kept_however_quiet(gain):
    sides = np.stack([ONE, gain * OTHER], 1)
    first, second = np.concatenate([*read(sides + sides[:, ::-1] / 300).channel_blocks()]).T
    assert likeness(first, ONE) > 0.99 and likeness(second, OTHER) > 0.98


def test_separate_channels_are_decoded_once():
    recording, passes = read(np.stack([np.tile(ONE, 4), np.tile(OTHER, 4)], 1)), []
    source, recording.source = recording.source, lambda: passes.append(1) or source()
    numbers = [number for number, _ in Chunker().channel_chunks(recording)]
    assert (sorted(numbers), len(passes)) == ([0, 0, 1, 1], 1)


@given(st.lists(st.integers(0, 40)), st.integers(1, 30), st.integers(0, 30))
def test_blocks_cover_the_stream_once_and_have_their_context(sizes, size, context):
    stream, taken = np.arange(sum(sizes)), 0
    for held, own in with_context(np.split(stream, np.cumsum(sizes, dtype=int)), size, context):
        assert held[own].tolist() == stream[taken : taken + size].tolist()
        assert {*stream[max(0, taken - context) : taken + size + context]} <= {*held}
        taken += size
    assert taken >= len(stream)


def test_the_search_for_speech_stops_when_the_client_leaves():
    recording, request = read(silence(40)), Cancellation()
    request.cancel()
    for work in (lambda: list(Chunker().chunks(recording)), lambda: read(silence(1))):
        with pytest.raises(CancelledError):
            request.run(work)

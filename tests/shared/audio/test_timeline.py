"""Every sample is decoded, and lies at the time that a player shows for it."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.audio.inputs import AudioLimits, read_audio
from shared.audio.timeline import with_silences
from shared.errors import RequestError, TooLargeError
from support.audio import RATE, encode, silence, wav
from support.recordings import TIMED, muxed

TONE = (0.5 * np.sin(np.arange(RATE) * 0.2)).astype(np.float32)


def read(content, track=None, **limits):
    return read_audio(content, AudioLimits(**limits), track)[0]


def tones(recording):
    """When each tone starts and ends."""
    samples = recording if isinstance(recording, np.ndarray) else recording.samples()
    loud = np.abs(samples[: len(samples) // 160 * 160]).reshape(-1, 160).max(1) > 0.15
    return (np.flatnonzero(np.diff(loud, prepend=False, append=False)) / 100).tolist()


@pytest.mark.parametrize("container", TIMED)
def test_audio_that_starts_after_its_video_and_has_a_hole(container):
    recording = read(muxed([(5, TONE), (16, TONE)], container=container, video_from=0))
    assert tones(recording) == pytest.approx([5, 6, 16, 17], abs=0.11)
    assert recording.seconds == pytest.approx(17.2, abs=0.15)


@pytest.mark.parametrize("container", ["matroska", "mpegts"])
def test_a_stream_that_was_cut_from_a_longer_one_starts_at_zero(container):
    content = muxed([(602, TONE)], container=container, video_from=600)
    assert tones(read(content)) == pytest.approx([2, 3], abs=0.11)


@pytest.mark.parametrize("container", ["mp4", "matroska", "webm"])
def test_a_wild_timestamp_adds_no_silence(container):
    content = muxed([(0, TONE), (10 * 3600, TONE)], container=container)
    assert tones(read(content)) == pytest.approx([0, 1, 1.2, 2.2], abs=0.11)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_long_hole_takes_no_memory_and_counts_towards_the_limit(container):
    content = muxed([(0, TONE), (900, TONE)], container=container, rate=44_100)
    tracemalloc.start()
    assert sum(map(len, read(content).blocks())) / RATE == pytest.approx(901.2, abs=0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    with pytest.raises(TooLargeError):
        read(content, seconds=600)


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([0, 0.5, 12, -30, 1e6]), min_size=1, max_size=5),
    st.sampled_from([None, -500, 3, 900, 1e9]),
)
def test_only_a_jump_that_lasts_and_is_believable_becomes_silence(jumps, glitch):
    items, clock = [], 100.0
    for jump in jumps:
        clock += jump
        for number in range(100):
            error = 0.04 * (number % 3 - 1) * bool(number) if number != 70 else glitch
            items.append((None if error is None else clock + error, 0.02, len(items)))
            clock += 0.02
    placed = list(with_silences(items, 100.0))
    assert [item for _, _, item in placed] == list(range(len(items)))
    found = {item: silence for silence, _, item in placed if silence}
    assert found == pytest.approx({100 * n: j for n, j in enumerate(jumps) if 0 < j < 1e6})


WRITERS = {
    "vorbis": lambda audio, rate: wav(audio, rate, "VORBIS", "OGG"),
    "opus": lambda audio, rate: encode(audio, "ogg", "libopus", rate),
    "wav": wav,
    "flac": lambda audio, rate: wav(audio, rate, kind="FLAC"),
    "mp3": lambda audio, rate: encode(audio, "mp3", "libmp3lame", rate, bit_rate=64_000),
    "adts": lambda audio, rate: encode(audio, "adts", "aac", rate),
    "webm": lambda audio, rate: encode(audio, "webm", "libopus", rate),
    "m4a": lambda audio, rate: encode(audio, "ipod", "aac", rate),
    "mpegts": lambda audio, rate: encode(audio, "mpegts", "aac", rate),
}


@pytest.mark.parametrize("rates", [(48_000, 16_000), (16_000, 48_000), (24_000, 24_000)])
@pytest.mark.parametrize("name", WRITERS)
def test_joined_files_are_read_whole(name, rates):
    part = np.concatenate([silence(0.5), np.tile(TONE, 2), silence(0.5)])
    content = b"".join(WRITERS[name](part, rate) for rate in rates)
    assert tones(read(content)) == pytest.approx([0.5, 2.5, 3.5, 5.5], abs=0.25)


def test_long_joined_files_are_measured_together():
    content = b"".join(WRITERS["vorbis"](silence(20), rate) for rate in (8000, 22_050))
    assert read(content).seconds == pytest.approx(40, abs=0.2)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_the_default_track_comes_first_and_another_can_be_chosen(container):
    tracks = ([(0, np.concatenate([silence(lead), TONE]))] for lead in (1, 2, 3))
    content = muxed(*tracks, container=container, default=1)
    assert [round(tones(track)[0]) for track in read(content).tracks()] == [2, 3, 1]
    assert [round(tones(track)[0]) for track in read(content, 0).tracks()] == [1]
    for inputs in (content, TONE):
        with pytest.raises(RequestError, match="audio_track must be below"):
            read(inputs, 3)


def test_channels_can_be_taken_apart():
    left, right = np.concatenate([TONE, silence(1)]), np.concatenate([silence(1), -TONE])
    recording = read(wav(np.stack([left, right], 1), 8000))
    assert [tones(one) for one in np.concatenate([*recording.channel_blocks()]).T] == [
        pytest.approx([0, 1], abs=0.02),
        pytest.approx([1, 2], abs=0.02),
    ]
    with pytest.raises(RequestError, match="channels must be mix"):
        read(np.zeros((RATE, 17))).check_separable()

"""A long file is decoded and searched in ranges, and gives what one pass would."""

import functools
import random
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

from shared.audio import decode, ranges
from shared.audio.chunks import Chunker
from shared.audio.inputs import AudioLimits, read_audio
from support.audio import ENGLISH, RATE, encode, joined, wav
from support.recordings import muxed

SPEECH = joined(list(ENGLISH) * 4, 0.6)[0][: 36 * RATE]
STEREO = np.stack([SPEECH, SPEECH * 0.7], 1)
FILES = {
    "mp3": lambda: encode(STEREO, "mp3", "libmp3lame", 44_100, "stereo"),
    "m4a": lambda: encode(SPEECH, "ipod", "aac", 22_050),
    "adts": lambda: encode(SPEECH, "adts", "aac", 16_000),
    "webm": lambda: encode(SPEECH, "webm", "libopus", 48_000, bit_rate=24_000),
    "vorbis": lambda: wav(SPEECH, RATE, "VORBIS", "OGG"),
    "flac": lambda: wav(STEREO, RATE, kind="FLAC"),
}
FILES = {name: functools.cache(write) for name, write in FILES.items()}


@pytest.fixture(autouse=True)
def apart(monkeypatch):
    """With short ranges. Gives, for each, whether it was decoded apart."""
    found, decode_apart = [], ranges._decode_apart

    def watched(*arguments):
        found.append(bool(frames := decode_apart(*arguments)))
        return frames

    monkeypatch.setattr(ranges, "_RANGE_SECONDS", 5)
    monkeypatch.setattr(ranges, "_decode_apart", watched)
    return found


def assert_as_in_one_pass(content, decibels=90):
    found, expected = (
        np.concatenate([one.frames[:, 0] for one in decode.file_blocks([content], 0, in_ranges=on)])
        for on in (True, False)
    )
    assert len(found) == len(expected)
    assert np.linalg.norm(found - expected) <= np.linalg.norm(expected) * 10 ** (-decibels / 20)


@pytest.mark.parametrize("name", FILES)
def test_each_codec_gives_the_same_samples(name, apart):
    # These two fill bands with noise, from a generator that runs through the whole stream.
    assert_as_in_one_pass(FILES[name](), 30 if name in ("m4a", "adts", "webm") else 90)
    assert apart.count(False) == 2 < len(apart) - 4


@pytest.mark.parametrize("container", ["mp4", "matroska", "webm"])
def test_holes_keep_their_places(container, apart):
    runs = [(0, SPEECH[: 12 * RATE]), (12.6, SPEECH[: 13 * RATE]), (60, SPEECH[: 14 * RATE])]
    assert_as_in_one_pass(muxed(runs, container=container), 30)
    assert any(apart)


def test_a_change_of_channels_or_rate_midway():
    mono, slow = (encode(SPEECH, "mp3", "libmp3lame", rate) for rate in (44_100, 16_000))
    assert_as_in_one_pass(FILES["mp3"]() + mono + slow + FILES["mp3"]())


@pytest.mark.parametrize("name", ["mp3", "adts", "flac"])
def test_damage_loses_no_more(name):
    content, draw = bytearray(FILES[name]()), random.Random(0)
    for share in (0.3, 0.6):
        start = int(len(content) * share)
        content[start : start + 3000] = draw.randbytes(3000)
    assert_as_in_one_pass(bytes(content), 20)


def chunks_of(content):
    return Chunker().chunks(read_audio(content, AudioLimits())[0])


def test_the_cuts_do_not_depend_on_the_number_of_threads(monkeypatch):
    def cut(threads):
        monkeypatch.setenv("THREADS", str(threads))
        chunks = chunks_of(FILES["mp3"]() * 4)
        return [(one.start, one.samples.tobytes(), one.voice.tobytes()) for one in chunks]

    assert len(alone := cut(1)) > 4 and alone == cut(3) == cut(8)


def test_memory_is_flat_with_length_and_stopping_leaves_nothing(monkeypatch):
    def peak(content):
        tracemalloc.start()
        assert sum(1 for _ in chunks_of(content))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    monkeypatch.setenv("THREADS", "1")
    short, long = (FILES["adts"]() * count for count in (8, 32))
    assert peak(long) < 1.5 * peak(short)
    before = threading.active_count(), psutil.Process().num_fds()
    next(chunks := chunks_of(long))
    chunks.close()
    assert (threading.active_count(), psutil.Process().num_fds()) == before

import base64
import io
import itertools
import socket
import tracemalloc
from unittest import mock

import librosa
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from shared.audio import decode
from shared.audio.inputs import AudioLimits, decode_base64, read_audio
from shared.errors import RequestError, TooLargeError
from support.audio import FORMATS, RATE, SAMPLE, encode, noise, samples, silence, wav


def decoded(inputs, **limits):
    (recording,) = read_audio(inputs, AudioLimits(**limits))
    return recording.samples()


@pytest.mark.parametrize(
    "name", ["wav-mulaw-8k", "wav-24bit-96k", "wav-float", "flac", "ogg-vorbis", "stereo"]
)
def test_samples_match_librosa(name):
    content = FORMATS[name](samples())
    expected, _ = librosa.load(io.BytesIO(content), sr=RATE)
    ours = decoded(content)
    assert abs(len(ours) - len(expected)) <= 1
    np.testing.assert_allclose(ours[: len(expected) - 1], expected[:-1], atol=2e-4)


def test_opposite_phase_does_not_cancel():
    clip = samples()
    np.testing.assert_allclose(decoded(wav(np.stack([clip, -clip], 1))), clip, atol=1e-4)


def test_every_form_gives_the_same_samples():
    clip, content = samples(), SAMPLE.read_bytes()
    text = base64.b64encode(content).decode()
    forms = [
        bytearray(content),
        text,
        base64.encodebytes(content).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(content).decode().rstrip("="),
        f"data:audio/webm;codecs=opus,vorbis;base64,{text}",
        {"bytes": content},
        {"bytes": text, "path": "/ignored"},
        {"raw": clip, "sampling_rate": RATE},
        {"array": clip.tolist(), "sampling_rate": "16000"},
        {"array": np.stack([clip, clip]), "sampling_rate": RATE},
        clip,
        clip.tolist(),
        (clip * 32768).astype(np.int16),
    ]
    for form in forms:
        np.testing.assert_allclose(decoded(form), clip, atol=1e-6)
    assert len(read_audio(forms, AudioLimits())) == len(forms)


@given(st.binary(max_size=200), st.booleans(), st.booleans(), st.integers(1, 80))
def test_base64_round_trips_however_it_is_written(content, url_safe, padded, width):
    text = (base64.urlsafe_b64encode if url_safe else base64.b64encode)(content).decode()
    text = text if padded else text.rstrip("=")
    lines = [text[start : start + width] for start in range(0, len(text), width)]
    with mock.patch("shared.audio.inputs._BASE64_BLOCK", 7):
        assert decode_base64("\n".join(lines)) == content
        if content:
            with pytest.raises(RequestError):
                decode_base64(f"{text}{'=' * width}{text}")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, "Invalid input format"),
        (7, "Invalid input format"),
        ({"url": "x"}, "Invalid input format"),
        ([0.1, "x"], "Invalid input format"),
        ([0] * 200_000 + ["x" * 200_000], "Invalid input format"),  # 160 GB as an array
        (str(SAMPLE), "Invalid base64"),
        ("http://127.0.0.1/a.wav", "Invalid base64"),
        (b"", "Invalid or empty"),
        (wav(silence(0)), "Invalid or empty"),
        (b"not audio at all" * 50, "cannot be decoded"),
        ([0.1, float("nan")], "NaN"),
        (wav(np.array([0.1, np.inf]), subtype="FLOAT"), "NaN"),
        ({"raw": [0.1], "sampling_rate": 0}, "sampling_rate must be"),
        ({"raw": [0.1]}, "sampling_rate must be"),
        (wav(noise(1), 100), "sampling rate must be"),
        ([SAMPLE.read_bytes(), b""], "clip 1 of the list"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_audio_is_refused(inputs, message):
    with pytest.raises(RequestError, match=message):
        read_audio(inputs, AudioLimits())


@pytest.mark.parametrize("name", ["flac", "mp3-cover-art", "webm", "wav-float", "ogg-vorbis"])
def test_a_cut_off_file_is_read_as_far_as_it_goes(name):
    content = FORMATS[name](np.tile(samples(), 3))
    assert 0.3 < len(decoded(content[: len(content) // 2])) / (3 * len(samples())) < 0.6


def test_the_rate_may_change_midway():
    first = encode(noise(2), "adts", "aac", 44_100)
    second = encode(np.stack([noise(2)] * 2, 1), "adts", "aac", 22_050, "stereo")
    assert len(decoded(first + second)) / RATE == pytest.approx(4, abs=0.25)


@given(st.sampled_from(sorted(FORMATS)), st.randoms(use_true_random=False))
def test_a_damaged_file_decodes_or_is_refused(name, random):
    content = bytearray(FORMATS[name](noise(0.3)))
    for _ in range(6):
        content[random.randrange(min(len(content), 400))] = random.randrange(256)
    try:
        assert np.isfinite(decoded(bytes(content), seconds=60)).all()
    except RequestError as error:
        assert str(error)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    (tmp_path / "secret.wav").write_bytes(wav(samples()))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav"
        playlists = ["ffconcat version 1.0\nfile secret.wav\n"] + [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{target}\n#EXT-X-ENDLIST\n"
            for target in (url, "secret.wav")
        ]
        for playlist in playlists:
            with pytest.raises(RequestError):
                decoded(playlist.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_limits_count_the_whole_request():
    clip = wav(silence(4))
    assert len(read_audio([clip] * 2, AudioLimits(seconds=10))) == 2
    with pytest.raises(TooLargeError, match="10 seconds"):
        read_audio([clip] * 3, AudioLimits(seconds=10))
    with pytest.raises(TooLargeError, match="at most 2 clips"):
        read_audio([clip] * 3, AudioLimits(clips=2))


def test_a_small_file_of_many_hours_is_refused_in_bounded_memory():
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", 4000, 1, format="FLAC") as output:
        for _ in range(50):
            output.write(np.zeros(4000 * 360, np.int16))
    assert len(file.getvalue()) < 500_000
    tracemalloc.start()
    with pytest.raises(TooLargeError, match="14400 seconds"):
        read_audio(file.getvalue(), AudioLimits())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


def test_a_long_float_file_is_scanned_and_then_decoded_whole():
    audio = noise(300)
    np.testing.assert_array_equal(decoded(wav(audio, subtype="FLOAT")), audio)
    audio[-9] = np.nan
    with pytest.raises(RequestError, match="NaN"):
        read_audio(wav(audio, subtype="FLOAT"), AudioLimits())


@pytest.mark.parametrize(
    "name", sorted(set(FORMATS) - {"wav-float", "amr"})
)  # AMR's lack durations
def test_a_long_file_is_measured_by_its_packets_and_decoded_once(name):
    content, frames, count = FORMATS[name](noise(35)), decode._frames, itertools.count()

    def counted(*file):
        return (next(count) * 0 or frame for frame in frames(*file))

    with mock.patch.object(decode, "_frames", counted):
        (recording,) = read_audio(content, AudioLimits())
        measured, at_first = recording.seconds, next(count)
        length = len(recording.samples())
    assert at_first < next(count) / 10
    assert measured == pytest.approx(35, abs=0.3)
    assert recording.seconds == pytest.approx(length / RATE, abs=0.001)
    with pytest.raises(TooLargeError):
        read_audio(content, AudioLimits(seconds=34))


def test_packets_that_understate_the_length_do_not_get_past_the_limit():
    with mock.patch.object(decode, "packet_seconds", lambda *file: 40.0):
        (recording,) = read_audio(wav(silence(100)), AudioLimits(seconds=60))
    with pytest.raises(TooLargeError, match="60 seconds"):
        recording.samples()

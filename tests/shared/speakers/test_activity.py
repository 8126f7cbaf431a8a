"""Windows to tracks, and tracks to subsegments, with a model that reads speakers from samples."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.speakers.activity import FRAME, FRAME_SECONDS, WINDOW_FRAMES, Stitcher, Stretch
from shared.speakers.subsegments import find_subsegments

MIDDLE = 495  # of the samples that a frame of the real model sees


def segment(windows):
    """A sample's bits are the speakers. Like the real model, it numbers them anew each time."""
    draw = np.random.default_rng(len(windows))
    codes = [window[MIDDLE::FRAME][:WINDOW_FRAMES, None].astype(int) for window in windows]
    return np.float32([(code >> draw.permutation(3)) & 1 for code in codes])


def stitched(samples, block):
    stitcher = Stitcher(segment)
    parts = [samples[at : at + block] for at in range(0, len(samples), block)]
    return [*(stitcher.push(part, last=False) for part in parts), stitcher.push([], last=True)]


@settings(max_examples=30)
@given(st.integers(0, 2500), st.integers(0, FRAME - 1), st.integers(20_000, 700_000))
def test_every_frame_comes_once_and_a_speaker_keeps_a_track(frames, extra, block):
    codes = np.resize(np.repeat([1, 3, 2, 0, 4], 37), frames)
    samples = np.pad(np.repeat(codes, FRAME), (0, extra)).astype(np.float32)
    stretches = stitched(samples, block)
    lengths = [len(stretch.active) for stretch in stretches]
    assert [stretch.first_frame for stretch in stretches] == np.cumsum([0, *lengths[:-1]]).tolist()
    heard = np.concatenate([stretch.samples for stretch in stretches])
    assert np.array_equal(heard.ravel(), samples[: frames * FRAME])
    active = np.concatenate([stretch.active for stretch in stretches])
    expected = [((codes >> speaker) & 1).tolist() for speaker in range(3)]
    assert sorted(active.T.astype(int).tolist()) == sorted(expected)


def test_little_more_than_a_window_is_held_back():
    stretches = stitched(np.ones(20_000 * FRAME, np.float32), 1000 * FRAME)
    assert len(stretches[-1].active) < 2 * WINDOW_FRAMES


def test_speech_is_cut_where_it_is_quiet_and_overlap_is_not_embedded():
    samples, active = np.ones((400, FRAME), np.float32), np.zeros((400, 3), bool)
    samples[97:104] = 0.01
    active[:200, 0] = active[170:260, 1] = active[220:250, 2] = active[300:305, 0] = True
    found = [
        (
            round(subsegment.start / FRAME_SECONDS),
            subsegment.track,
            subsegment.clean_seconds,
            len(clip) // FRAME,
        )
        for subsegment, clip in find_subsegments(Stretch(1000, samples, active))
    ]
    assert found == [
        (1000, 0, 100 * FRAME / 16_000, 100),
        (1100, 0, 70 * FRAME / 16_000, 70),
        (1170, 1, 30 * FRAME / 16_000, 30),
        (1220, 2, 0, 30),  # never alone, so the mixture is all there is
        (1300, 0, 0, 0),
    ]

"""Files with the timestamps and tracks that video, calls and joined recordings have."""

import io
from fractions import Fraction

import av
import numpy as np
import soxr

from support.audio import RATE

# Each container that stores timestamps, with a codec and the rates that it takes.
TIMED = {
    "mp4": ("aac", (22_050, 44_100, 48_000)),
    "matroska": ("flac", (8000, 16_000, 44_100)),
    "webm": ("libopus", (16_000, 48_000)),
    "mpegts": ("mp2", (32_000, 48_000)),
}


def _packets(stream, runs):
    """The runs are encoded as one, and each one's packets are then moved to its time."""
    rate = size = stream.rate
    parts = [soxr.resample(audio, RATE, rate) for _, audio in runs]
    parts = [np.pad(part, (0, rate // 5)) for part in parts]
    whole = np.concatenate(parts).astype(np.float32)
    packets = []
    for first in range(0, len(whole), size):
        frame = av.AudioFrame.from_ndarray(whole[None, first : first + size], "flt", "mono")
        frame.rate, frame.pts, frame.time_base = rate, first, Fraction(1, rate)
        packets += stream.encode(frame)
    starts = np.cumsum([0, *map(len, parts[:-1])]) / rate
    for packet in packets + stream.encode(None):
        number = max(0, np.searchsorted(starts, float(packet.pts * packet.time_base) + 0.1) - 1)
        packet.pts = packet.dts = packet.pts + round(
            (runs[number][0] - starts[number]) / packet.time_base
        )
        yield packet


def muxed(*tracks, container="mp4", rate=48_000, video_from=None, default=0):
    """Each track is a list of (timestamp, samples). Runs must lie at least 0.2 s apart."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        streams = [output.add_stream(TIMED[container][0], rate, layout="mono") for _ in tracks]
        streams[default].disposition = av.stream.Disposition.default.value
        packets = []
        if video_from is not None:
            video = output.add_stream("libvpx" if container == "webm" else "mpeg4", rate=25)
            video.width, video.height, video.pix_fmt = 64, 64, "yuv420p"
            output.start_encoding()
            for number in range(5):
                image = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8), format="rgb24")
                image.pts = round(25 * video_from) + number
                packets += video.encode(image)
            packets += video.encode(None)
        output.start_encoding()
        for stream, runs in zip(streams, tracks, strict=True):
            packets += _packets(stream, runs)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()

"""Real clips, and ways to write them as people's files are written."""

import io
import re

import av
import numpy as np
import soundfile
import soxr

from support.handlers import ROOT

RATE = 16_000
SAMPLE = ROOT / "whisper_fr" / "samples" / "conf-onlyperson.flac"
SAMPLE_TEXT = "Vous êtes présentement le seul participant dans cette conférence."
FRENCH = {
    "fr-conf-leaderhasleft": "Le responsable a quitté la conférence.",
    "fr-privacy-prompt": (
        "Veuillez entrer votre numéro de téléphone en commençant par l'indicatif régional."
    ),
    "fr-all-circuits-busy-now": "Toutes les lignes sont occupées pour l'instant.",
    "fr-pbx-invalid": "Désolé, ce numéro de poste n'est pas valide. Veuillez essayer de nouveau.",
}
ENGLISH = {
    "en-conf-onlyperson": "You are currently the only person in this conference.",
    "en-all-circuits-busy-now": "All circuits are busy now.",
    "en-agent-pass": "Please enter your password followed by the pound key.",
    "en-conf-leaderhasleft": "The leader has left the conference.",
}
_TITLE = "Reunion a Noel"


def clip_file(name):
    return ROOT / "tests" / "data" / f"{name}.flac"


def samples(name=None):
    return soundfile.read(clip_file(name) if name else SAMPLE, dtype="float32")[0]


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level=0.1):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def words(text):
    return re.findall(r"\w+", text.lower())


def joined(names, pause):
    """The clips with pauses after them, and each one's span in seconds."""
    parts, spans, clock = [], [], 0
    for name in names:
        clip = samples(name)
        spans.append((clock / RATE, (clock + len(clip)) / RATE))
        parts += [clip, silence(pause)]
        clock += len(clip) + len(parts[-1])
    return np.concatenate(parts), spans


def wav(audio, rate=RATE, subtype="PCM_16", kind="WAV"):
    file = io.BytesIO()
    audio = audio if rate == RATE else soxr.resample(audio, RATE, rate)
    soundfile.write(file, audio, rate, subtype, format=kind)
    return file.getvalue()


def encode(audio, container, codec, rate=48_000, layout="mono", picture=None, bit_rate=96_000):
    """`audio` is [frames] or [frames, channels]. `picture` is a video codec, for one frame."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        stream.bit_rate = bit_rate
        output.metadata["title"] = stream.metadata["title"] = _TITLE
        if picture:
            video = output.add_stream(picture, rate=1)
            video.width = video.height = 64
            video.pix_fmt = "rgb24" if picture == "png" else "yuv420p"
            image = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8), format="rgb24")
            output.mux(video.encode(image) + video.encode(None))
        packed = np.ascontiguousarray(audio, np.float32).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
        frame.rate = RATE
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def streamed_wav(audio):
    """As a recorder writes to a pipe: the header cannot know the length."""
    content = bytearray(wav(audio))
    data = content.index(b"data")
    content[4:8] = content[data + 4 : data + 8] = b"\xff" * 4
    return bytes(content)


def with_broken_tags(content):
    """The title that `encode` wrote, in Latin-1 where the format says UTF-8."""
    assert _TITLE.encode() in content
    return content.replace(_TITLE.encode(), "Réunion à Noël".encode("latin-1"))


def surround(audio):
    channels = np.zeros((len(audio), 6), np.float32)
    channels[:, 2] = audio
    return channels


FORMATS = {
    "wav-mulaw-8k": lambda audio: wav(audio, 8000, "ULAW"),
    "wav-24bit-96k": lambda audio: wav(audio, 96_000, "PCM_24"),
    "wav-float": lambda audio: wav(audio, 44_100, "FLOAT"),
    "wav-streamed": streamed_wav,
    "wav-broken-tags": lambda audio: with_broken_tags(encode(audio, "wav", "pcm_s16le")),
    "webm-broken-tags": lambda audio: with_broken_tags(encode(audio, "webm", "libopus")),
    "flac": lambda audio: wav(audio, 22_050, kind="FLAC"),
    "mp3-cover-art": lambda audio: encode(audio, "mp3", "libmp3lame", 44_100, picture="png"),
    "ogg-vorbis": lambda audio: wav(audio, 44_100, "VORBIS", "OGG"),
    "webm": lambda audio: encode(audio, "webm", "libopus"),
    "m4a-index-last": lambda audio: encode(audio, "ipod", "aac", 44_100),
    # PyAV cannot write AMR, so this is always one clip, as SoX wrote it.
    "amr": lambda _: clip_file("fr-all-circuits-busy-now").with_suffix(".amr").read_bytes(),
    "mp4-video": lambda audio: encode(audio, "mp4", "aac", picture="mpeg4"),
    "stereo": lambda audio: wav(np.stack([audio, audio / 2], 1), 44_100),
    "stereo-opposite-phase": lambda audio: wav(np.stack([audio, -audio], 1), 44_100),
    "5.1": lambda audio: encode(surround(audio), "ac3", "ac3", layout="5.1", bit_rate=384_000),
}
EVERYDAY_FORMATS = ("wav-broken-tags", "mp3-cover-art", "m4a-index-last", "webm")

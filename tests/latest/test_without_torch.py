"""What needs no torch, on the newest Python and libraries, and on the oldest PyAV."""

import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from endpoint_handlers.project.scaffold import scaffold
from shared.audio.inputs import AudioLimits, read_audio
from support import host
from support.audio import FORMATS, encode, samples
from support.handlers import ROOT
from support.server import assert_serves_its_sample, started_by_its_script

pytestmark = pytest.mark.latest
LATEST = ROOT / ".venv-latest-light"
DECODE = """
import pathlib, sys, numpy
from shared.audio.inputs import AudioLimits, read_audio
for file in map(pathlib.Path, sys.argv[1:]):
    (recording,) = read_audio(file.read_bytes(), AudioLimits())
    numpy.save(f"{file}.npy", recording.samples())
"""
IN_RANGES = """
import numpy
from shared.audio import decode, ranges
content, apart, decode_apart = open("long", "rb").read(), [], ranges._decode_apart
ranges._decode_apart = lambda *given: apart.append(frames := decode_apart(*given)) or frames
found, expected = (
    numpy.concatenate([one.frames[:, 0] for one in decode.file_blocks([content], 0, in_ranges=on)])
    for on in (True, False)
)
numpy.testing.assert_allclose(found, expected, atol=1e-4)
assert sum(map(bool, apart)) >= 2, apart
"""


def oldest_pyav(folder):
    """The oldest major version that the requirements allow. Its first releases lack wheels."""
    lines = (ROOT / "whisper_fr/requirements.txt").read_text().splitlines()
    (allowed,) = (Requirement(line).specifier for line in lines if line.startswith("av"))
    (lowest,) = (clause.version for clause in allowed if clause.operator == ">=")
    environment = host.layer(Path(sys.prefix), folder)
    install = ("-m", "pip", "install", "--only-binary", ":all:", f"av<{lowest}.1")
    host.run(environment / "bin/python", *install, cwd=folder)
    return environment


@pytest.mark.parametrize("age", ["newest", "oldest"])
def test_every_format_decodes_as_it_does_on_the_pinned_versions(age, tmp_path):
    environment = LATEST if age == "newest" else oldest_pyav(tmp_path / "oldest")
    print(host.describe(environment))
    for name, write in FORMATS.items():
        (tmp_path / name).write_bytes(write(samples()))
    python = environment / "bin/python"
    host.run(python, "-c", DECODE, *FORMATS, cwd=tmp_path, PYTHONPATH=str(ROOT))
    for name in FORMATS:
        (expected,) = read_audio((tmp_path / name).read_bytes(), AudioLimits())
        expected, decoded = expected.samples(), np.load(tmp_path / f"{name}.npy")
        # Versions of FFmpeg differ in how much of a codec's last frame they keep.
        assert abs(len(decoded) - len(expected)) < 1024, name
        both = min(len(decoded), len(expected))
        np.testing.assert_allclose(decoded[:both], expected[:both], atol=1e-3, err_msg=name)


@pytest.mark.parametrize("age", ["newest", "oldest"])
def test_a_long_files_ranges_are_decoded_apart(age, tmp_path):
    environment = LATEST if age == "newest" else oldest_pyav(tmp_path / "oldest")
    mono = np.resize(samples(), 100 * 16_000)
    parts = (np.stack([mono, mono], 1), "stereo"), (mono, "mono")
    content = b"".join(encode(one, "mp3", "libmp3lame", 16_000, layout) for one, layout in parts)
    (tmp_path / "long").write_bytes(content)
    host.run(environment / "bin/python", "-c", IN_RANGES, cwd=tmp_path, PYTHONPATH=str(ROOT))


def test_a_new_folders_start_script_serves_its_sample(tmp_path):
    repo = host.staged(scaffold("toy", tmp_path), tmp_path / "repository", "smoke")
    with started_by_its_script(repo, LATEST) as server:
        assert_serves_its_sample(server, repo)

"""Model folders and imports that were written for the released commit."""

import importlib
import sys
from pathlib import Path

import pytest

from support import host

OFFERED = "values errors logs options settings entry checkpoint completion runtime.worker"
OFFERED += " speech.engine speech.pipeline speech.segments audio.inputs audio.chunks"


@pytest.mark.parametrize("name", ["lengths", "seconds"])
def test_a_released_folder_passes_check_unchanged(name, tmp_path):
    command = Path(sys.executable).with_name("endpoint-handlers")
    folder = Path(__file__).with_name("folders") / name
    assert f"{name} passed its check" in host.run(command, "check", folder, cwd=tmp_path).stdout


@pytest.mark.parametrize("module", OFFERED.split())
def test_a_released_import_path_stays(module):
    assert importlib.import_module(f"shared.{module}").__doc__

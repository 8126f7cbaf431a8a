import os
import subprocess
import sys
from unittest import mock

from shared.telemetry import turn_off_telemetry
from support.handlers import ROOT

NAMES = ("HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY", "VLLM_NO_USAGE_STATS")
START = """
import os
from huggingface_hub import constants
from shared.logs import configure_logging
configure_logging()
from shared.audio.chunks import Chunker
Chunker()
print(constants.HF_HUB_DISABLE_TELEMETRY, os.environ.get("VLLM_NO_USAGE_STATS"))
"""


def test_a_handlers_libraries_report_nothing_and_leave_no_device_id(tmp_path):
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "-c", START], env=environment, text=True)
    assert printed.split() == ["True", "1"]
    assert not list(tmp_path.rglob("*"))


def test_the_user_can_turn_it_on():
    with mock.patch.dict(os.environ, dict.fromkeys(NAMES, "0")):
        turn_off_telemetry()
        assert {os.environ[name] for name in NAMES} == {"0"}

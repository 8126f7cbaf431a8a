"""However a process ends, the model that it merged or converted does not stay on disk."""

import os
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest
from transformers import GPT2LMHeadModel

from support.finetunes import adapt, save_gpt2
from support.handlers import ROOT
from support.toy import write

# As a handler does, it loads on a thread of its own. Writing waits for the test's signal.
LOADS = """
import sys, threading
from shared.finetunes import preparing

def write(contents, out):
    (out / "model.safetensors").write_text("merged")
    if sys.argv[2] == "merging":
        print(flush=True)
        threading.Event().wait()
    return out

preparing.prepare = write
thread = threading.Thread(target=preparing.loadable, args=(sys.argv[1], "gpt"), daemon=True)
thread.start()
thread.join()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("moment", ["merging", "serving"])
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_nothing(tmp_path, moment, ending):
    weights, temporary = write(tmp_path / "weights", {"config.json": "{}"}), tmp_path / "it's $HOME"
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", LOADS, str(weights), moment],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdin=PIPE,
        stdout=PIPE,
        start_new_session=True,
    ) as process:
        process.stdout.readline()
        written = [*temporary.glob("*/model.safetensors")]
        os.killpg(process.pid, ending)
        process.stdout.read()  # which ends when every process that it started has
    assert written and not [*temporary.iterdir()]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_terminated_handler_removes_its_merged_adapter_before_it_ends(tmp_path):
    adapt(GPT2LMHeadModel.from_pretrained(save_gpt2(tmp_path / "base")), tmp_path / "adapter")
    command = [sys.executable, ROOT / "custom_gpt/handler.py", "--weights", tmp_path / "adapter"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "LOG_LEVEL": "INFO"}
    with subprocess.Popen(command, env=environment, stderr=PIPE, text=True) as process:
        next(line for line in process.stderr if "Merging the adapter" in line)
        written = [*tmp_path.glob("weights-*")]
        process.terminate()
        assert process.wait() == -signal.SIGTERM
        assert written and not [*tmp_path.glob("weights-*")]

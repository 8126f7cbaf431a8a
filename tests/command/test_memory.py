"""Will it fit: start-up's figure against a real load, and `deploy`'s against an instance."""

import random
import re
import sys
from pathlib import Path

import pytest

from endpoint_handlers import cli as command_line
from endpoint_handlers.check.rehearsal import SCRIPT
from endpoint_handlers.hub import fitting
from endpoint_handlers.probe.options import LoadPlan
from endpoint_handlers.project.folders import Folder
from shared.runtime.footprint import BUSY_REQUESTS
from support import audio, host
from support.handlers import ROOT
from support.server import serving
from support.toy import REPO, append, swap, toy_weights

DRY_RUN = ("deploy", "toy", "--dry-run")


def figure(log, words):
    return int(re.search(words.replace("#", r"([\d,]+)"), log)[1].replace(",", ""))


def heavy_load(folder, scratch):
    """Inputs and options of `load` that fill the batch and the cache."""
    if folder.takes_audio:
        clips = [*(audio.FRENCH if folder.name == "whisper_fr" else audio.ENGLISH)]
        speech, _ = audio.joined(clips * 8, 0.6)
        (file := scratch / "speech.wav").write_bytes(audio.wav(speech[: 90 * audio.RATE]))
        return [file]
    words, chance = " ".join(audio.ENGLISH.values()).split(), random.Random(0)
    generates = "cache" in folder.table("memory")
    lengths = [450] * 8 if generates else chance.choices([8, 12, 20, 40, 300], k=512)
    texts = (" ".join(chance.choices(words, k=length)) for length in lengths)
    (file := scratch / "texts.txt").write_text("\n".join(texts))
    generating = ["-p", "num_return_sequences=32", "-p", "max_new_tokens=12"]
    return [file, *(generating if generates else ["--batch", 64])]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "weights"),
    [*((name, None) for name in host.FOLDERS), ("whisper_vllm", "facebook/wav2vec2-base-960h")],
)
def test_the_prediction_is_above_the_peak_under_load_and_near_it(
    name, weights, tmp_path, monkeypatch
):
    folder = Folder.read(ROOT / name)
    # On two cores `load` would stop adding clients before it has this many.
    monkeypatch.setattr(LoadPlan, "clients", [BUSY_REQUESTS])
    with serving(name, weights) as server:
        options = ["--url", server.url, "--seconds", 3, *heavy_load(folder, tmp_path)]
        with pytest.raises(SystemExit, match="0"):
            command_line.main(["load", name, *map(str, options)])
        status, log = Path(f"/proc/{server.process.pid}/status").read_text(), server.log
    peak, predicted = figure(status, r"VmHWM:\s*#") // 1024, figure(log, "expect up to #")
    print(f"{name}: {peak} MiB at the peak.", *re.findall("Memory: .*|With all .*", log))
    assert peak < predicted < 1.5 * peak
    if not weights and "cache" in folder.table("memory"):  # which `deploy` takes for the default
        assert figure(log, "cache may take #") == folder.table("memory")["cache"]


def test_a_new_folder_reports_in_the_default_container_and_any_in_the_server(cli, toy, tmp_path):
    cli("stage", "toy", "--out", repo := tmp_path / "repo", "--weights", toy / "smoke")
    done = host.run(sys.executable, "-P", SCRIPT, "default", repo, repo, cwd=tmp_path)
    assert 10 < figure(done.stderr, "Memory: # MiB are in use") < 500
    swap(repo / "handler.py", "        report_memory(__file__)\n", "")
    with serving(repo) as server:
        assert server.log.count("MiB are in use") == 1


def test_deploy_holds_the_weights_and_the_cache_against_the_instance(
    cli, hub, toy, endpoints, monkeypatch
):
    assert "needs about 0.4 GB to start. intel-spr x1 has 2 GB." in cli(*DRY_RUN).stdout
    assert fitting._parameters(fitting.Snapshot.read(REPO).files["model.safetensors"]) == 6
    monkeypatch.setattr(fitting, "_parameters", lambda file: 2**30)
    assert "about 4.4 GB to start" in cli(*DRY_RUN).stderr  # only a warning: it declares nothing

    append(toy / "endpoint.toml", "[memory]\nbytes_a_parameter = 1\ncache = 1024\nrequest = 64")
    assert "up to 2.5 GB under load" in cli(*DRY_RUN).stderr
    small = ("--env", "CACHE_MEGABYTES=256")
    assert "up to 1.8 GB under load" in cli(*DRY_RUN, *small).stdout
    assert "up to 2.2 GB under load" in cli(*DRY_RUN, *small, "--server").stderr
    wide = ("--env", "DTYPE=float32")
    assert "Choose a larger instance" in cli(*DRY_RUN, *wide, ok=False).output
    assert "may run out" in cli(*DRY_RUN, *wide, "--force").stderr

    monkeypatch.setattr(fitting, "_parameters", lambda file: 14 * 2**30)
    four = ("--instance-type", "nvidia-l4", "--instance-size", "x4")
    assert "29.5 GB to start" in (output := cli(*DRY_RUN, *four, ok=False).output)
    assert "has 24 GB on a GPU" in output


def test_base_models_count_whether_or_not_they_are_bundled(cli, hub, toy, endpoints, monkeypatch):
    swap(toy / "endpoint.toml", "[smoke]", 'base_models = { one = "a", two = "b" }\n[smoke]')
    hub.push("lab/base", toy_weights())
    bundled = {"two/model.safetensors": toy_weights()["model.safetensors"]}
    hub.push(REPO, {"config.json": '{"a": "lab/base", "b": "lab/gone"}', **bundled})
    monkeypatch.setattr(fitting, "_parameters", lambda file: 2**28)
    assert "about 3.4 GB to start" in cli(*DRY_RUN).output

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from endpoint_handlers.project.weights import select
from support import host
from support.bulk import COMMAND
from support.server import serving
from support.toy import add_hook, append, read, swap, toy_weights, write


def test_a_staged_folder_answers_outside_the_checkout(cli, toy, tmp_path):
    cli("stage", "toy", "--out", tmp_path / "out")
    assert host.answer(tmp_path / "out")["label"] == "positive"


def test_a_staged_folder_brings_the_server_and_its_requirements(cli, toy, tmp_path):
    cli("stage", "toy", "--out", "out")
    assert "fastapi" in (tmp_path / "out/requirements-server.txt").read_text()
    with serving(tmp_path / "out", PYTHONPATH="") as server:
        assert server.http.post("/", json={"inputs": "Broken."}).json()["label"] == "negative"


def test_a_staged_folder_answers_from_its_own_weights(cli, toy, tmp_path):
    cli("stage", "toy", "--out", "out", "--weights", write(tmp_path / "my model", toy_weights()))
    assert str(tmp_path) not in "".join(map(str, read(tmp_path / "out").values()))
    assert host.answer(tmp_path / "out")["label"] == "negative"


def test_only_the_named_parts_of_shared_and_their_imports_are_vendored(cli, toy, tmp_path):
    swap(toy / "endpoint.toml", "shared = []", 'shared = ["runtime/device.py"]')
    write(toy, {".env": "A=1", "__pycache__/handler.pyc": "", ".git/config": ""})
    cli("stage", "toy", "--out", "out")
    names = read(tmp_path / "out").keys()
    runtime = {name for name in names if name.startswith("shared/runtime")}
    reached = ("__init__", "device", "footprint", "memory")
    assert runtime == {f"shared/runtime/{name}.py" for name in reached}
    assert not [name for name in names if name.startswith((".", "__pycache__", "shared/speech"))]


@pytest.mark.parametrize(
    ("tensors", "others"),
    [
        (["model.safetensors"], ["pytorch_model.bin", "tf_model.h5", "model.onnx", "optimizer.pt"]),
        (
            [
                *(f"model-0000{n}-of-00002.safetensors" for n in "12"),
                "model.safetensors.index.json",
            ],
            ["pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin"],
        ),
        (["pytorch_model.bin"], ["training_args.bin", "checkpoint-9/model.safetensors"]),
        (["pytorch_model.bin", "adapter_model.safetensors", "adapter_config.json"], []),
        (["adapter_model.safetensors", "model.safetensors"], ["adapter_model.bin"]),
        (["gpt.pth"], ["rng_state.pth"]),
        (["ckpt.pt", "meta.pkl"], ["model_00100.pt"]),
        (["model_100000.pt"], ["model_05000.pt", "model_99999.pt"]),
    ],
)
def test_one_format_is_taken_with_configs_and_tokenizer_and_never_code(tensors, others):
    companions = ["config.json", "generation_config.json", "merges.txt", "spiece.model", "LICENSE"]
    never = ["handler.py", "requirements.txt", "README.md", "trainer_state.json", "a/config.json"]
    assert select(tensors + others + companions + never) == sorted(tensors + companions)


def test_hub_weights_are_credited_and_their_licence_is_carried(cli, hub, toy, tmp_path):
    files = toy_weights(licence="mit")
    revision = hub.push("lab/model", files | {"handler.py": "theirs", "LICENSE": "MIT"})
    cli("stage", "toy", "--out", "out", "--weights", "lab/model")
    staged = read(tmp_path / "out")
    assert staged["model.safetensors"] == files["model.safetensors"]
    assert staged["handler.py"] == (toy / "handler.py").read_bytes()
    assert staged["LICENSE"] == b"MIT"
    card = staged["README.md"].decode()
    assert "license: mit\nbase_model: lab/model\n" in card
    assert revision in card
    assert "apache-2.0" not in card
    credit = json.loads(staged["endpoint-handlers.json"])["weights"]
    licence = {"license": "mit"}
    assert credit == {"repo": "lab/model", "revision": revision, "licence": licence, "base": None}


def test_staging_again_replaces_an_earlier_stage_and_nothing_else(cli, toy, tmp_path):
    out = tmp_path / "out"
    cli("stage", "toy", "--out", out, "--weights", toy / "smoke")
    cli("stage", "toy", "--out", out)
    assert not (out / "model.safetensors").exists()

    for name in ("handler.py", "notes.txt"):
        before = read(write(out, {name: "my work"}))
        assert "did not write" in cli("stage", "toy", "--out", out, ok=False).output
        assert read(out) == before
        (out / name).unlink()


def test_a_hook_adds_files_and_cannot_touch_the_source(cli, toy, tmp_path):
    big = toy_weights() | {"model.safetensors": bytes(11 * 2**20)}
    source = write(tmp_path / "source", big)
    add_hook(toy, "(out / 'model.safetensors').write_text(' '.join(sys.argv[1::2]))\n")
    cli("stage", "toy", "--out", "out", "--weights", "source", "--bundle")
    assert (tmp_path / "out/model.safetensors").read_text() == f"{source} --bundle"
    assert read(source) == big


def test_a_converting_hook_alone_writes_the_weights(cli, toy, tmp_path):
    add_hook(toy, "(out / 'model.safetensors').write_text(source)\n", "replaces_copy = true")
    write(tmp_path, {"run/ckpt.pt": "with optimizer state"})
    for source in ("run", "run/ckpt.pt"):
        cli("stage", "toy", "--out", "out", "--weights", source)
        assert (tmp_path / "out/model.safetensors").read_text() == str(tmp_path / source)
        assert not (tmp_path / "out/ckpt.pt").exists()


def test_a_failing_hook_leaves_the_earlier_stage(cli, toy, tmp_path):
    add_hook(toy, "sys.exit('The number of heads is unknown')\n")
    cli("stage", "toy", "--out", "out")
    before = read(tmp_path / "out")
    failed = cli("stage", "toy", "--out", "out", "--weights", "toy/smoke", ok=False)
    assert "The number of heads is unknown" in failed.output
    assert read(tmp_path / "out") == before


@pytest.mark.parametrize("command", [("stage", "--out", "work/out"), ("check",), ("publish",)])
def test_sigterm_leaves_no_copy_of_the_weights(hub, toy, tmp_path, command):
    add_hook(toy, "import os\nos.kill(os.getppid(), 15)\n")
    (tmp_path / "work").mkdir()
    line = [Path(sys.executable).with_name("endpoint-handlers"), *command]
    environment = os.environ | {"TMPDIR": str(tmp_path / "work")}
    assert subprocess.run([*line, "toy", "--weights", "toy/smoke"], env=environment).returncode
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tyo", "--out", "out"], "There is no model 'tyo'. Choose one of "),
        (["toy", "--out", "toy/out"], "is inside the folders being staged"),
        (["toy", "--out", "out", "--weights", "../no/such"], "neither a folder, a file nor a Hub"),
        (["toy", "--out", "out", "--weights", "lab/none"], "there is no such repo"),
        (["toy", "--out", "out", "--weights", "toy"], "holds no weights"),
        (["toy", "--out", "out", "--weights", "toy/smoke/model.safetensors"], "weights' folder"),
        (["toy", "--out", "out", "--bundle"], "--bundle needs --weights"),
        (["toy", "--out", "out", "--weights", "toy/smoke", "--bundle"], "no base models"),
    ],
)
def test_mistakes_are_named(cli, toy, tmp_path, arguments, message):
    assert message in cli("stage", *arguments, ok=False).output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shared = []", 'shared = ["wisper"]', "shared/wisper, which does not exist"),
        ("shared = []", "shared = [", "not valid TOML"),
        ("expect =", "expected =", "needs `expect` under [smoke]"),
    ],
)
def test_a_broken_manifest_is_named(cli, toy, old, new, message):
    swap(toy / "endpoint.toml", old, new)
    assert message in cli("stage", "toy", "--out", "out", ok=False).output


def test_the_command_never_imports_torch_or_shared(tmp_path):
    code = (
        "import pkgutil, sys, endpoint_handlers as package\n"
        "for module in pkgutil.walk_packages(package.__path__, 'endpoint_handlers.'):\n"
        "    if '.client.speech.' not in module.name: __import__(module.name)\n"
        "heavy = lambda: print(sorted({'torch', 'shared', 'transformers'} & sys.modules.keys()))\n"
        "heavy(); package.project.folders.make_shared_importable()\n"
        "import endpoint_handlers.client.speech.sender; heavy()"
    )
    assert host.run(sys.executable, "-c", code, cwd=tmp_path).stdout == "[]\n['shared']\n"


def test_a_folder_may_bring_its_own_start_script(cli, toy, tmp_path):
    cli("stage", "toy", "--out", "out")
    assert "handler.py --serve" in (tmp_path / "out/serve.sh").read_text()
    write(toy, {"serve.sh": "# mine"})
    cli("stage", "toy", "--out", "out")
    assert (tmp_path / "out/serve.sh").read_text() == "# mine"


def test_sigterm_removes_what_was_being_staged(toy, tmp_path):
    hook = "import os, signal, time\nos.kill(os.getppid(), signal.SIGTERM)\ntime.sleep(60)"
    write(toy, {"toy_hook.py": hook})
    append(toy / "endpoint.toml", '[stage]\nhook = "toy_hook"\n')
    line = [COMMAND, "stage", toy, "--weights", toy / "smoke", "--out", tmp_path / "new/out"]
    assert subprocess.run(line).returncode == -signal.SIGTERM
    assert not [*(tmp_path / "new").iterdir()]

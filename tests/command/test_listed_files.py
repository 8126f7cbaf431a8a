"""The files that endpoint.toml lists under [weights] go with the weights."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers.project.weights import select
from support.toy import REPO, add_hook, append, read, swap, toy_weights, write

LISTED = {"modules.json": b"[]", "1_Pooling/config.json": b"{}", "2_Dense/a/w.safetensors": b"w"}
UNLISTED = {"1_Pooling/notes.txt": b"", "other/modules.json": b""}
LISTS = 'files = ["modules.json", "1_*/config.json"]\noptional_files = ["2_Dense", "absent.txt"]'


@pytest.fixture(params=["mine", "lab/model"])
def source(request, hub, toy, tmp_path):
    swap(toy / "endpoint.toml", "[weights]", f"[weights]\n{LISTS}")
    write(toy / "smoke", LISTED)
    reads = "        configure_logging()\n"
    swap(toy / "handler.py", reads, f"{reads}        Path(path, '1_Pooling/config.json').stat()\n")
    files = toy_weights() | LISTED | UNLISTED
    write(tmp_path / "mine", files)
    hub.push("lab/model", files)
    return request.param


def assert_listed(files):
    assert LISTED.items() <= files.items()
    assert not UNLISTED.keys() & files.keys()


def test_they_are_staged_rehearsed_published_and_kept(cli, hub, toy, tmp_path, source):
    cli("stage", "toy", "--out", "out", "--weights", source)
    assert_listed(read(tmp_path / "out"))
    cli("publish", "toy", "--weights", source)
    append(toy / "handler.py", "# better\n")
    cli("publish", "toy")
    assert "Nothing to publish" in cli("publish", "toy", "--weights", REPO).output
    assert_listed(hub.files(REPO))


def test_they_go_with_weights_that_a_hook_writes(cli, toy, tmp_path, source):
    add_hook(toy, "(out / 'model.safetensors').write_text('x')\n", "replaces_copy = true")
    cli("stage", "toy", "--out", "out", "--weights", source)
    assert_listed(read(tmp_path / "out"))


def test_they_go_with_weights_that_were_prepared(cli, hub, toy, tmp_path, source):
    swap(toy / "endpoint.toml", "shared = []", 'shared = ["finetunes"]')
    swap(toy / "endpoint.toml", "[weights]", '[weights]\nkind = "gpt"')
    run = {"config.json": b'{"model_type": "gpt2"}', "model.safetensors": b"x"}
    run = {f"checkpoint-1/{name}": content for name, content in run.items()} | LISTED
    write(tmp_path / "run", run)
    hub.push("lab/run", run)
    cli("stage", "toy", "--out", "out", "--weights", "run" if source == "mine" else "lab/run")
    assert_listed(read(tmp_path / "out"))


@pytest.mark.parametrize("value", ['["../up.json"]', '["/etc/a"]', '[[".env"]]', "[1]", '"a"'])
def test_a_list_of_anything_but_paths_inside_the_weights_is_refused(cli, toy, value):
    swap(toy / "endpoint.toml", "[weights]", f"[weights]\nfiles = {value}")
    assert "under [weights]" in cli("stage", "toy", "--out", "out", ok=False).output


@given(st.sets(st.sampled_from(["model.safetensors", "pytorch_model.bin", "a.json", "d/a.json"])))
def test_a_list_adds_its_files_and_never_a_second_format(names):
    chosen = select(names, [["model.safetensors", "pytorch_model.bin"], ["*.json"]])
    assert set(chosen) == {*select(names), *({"a.json"} & names)}

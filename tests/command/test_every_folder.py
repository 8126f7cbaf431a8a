"""Each real folder, with its smoke weights, from the command line to an answer."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download
from packaging.requirements import Requirement

from endpoint_handlers.check import requirement_checks
from endpoint_handlers.hub import endpoint_settings
from endpoint_handlers.hub.options import DeployOptions
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.card import Card
from endpoint_handlers.project.folders import find_folder
from endpoint_handlers.project.record import PublishRecord
from endpoint_handlers.project.staging import Staged, stage_code, write_card
from endpoint_handlers.project.weights import find_weights
from shared.entry import matches
from support import host
from support.handlers import ROOT
from support.hub import Large
from support.loopback import Reply
from support.toy import OLD_HANDLER, OWN_CARD

REPO = "alice/model"


def fetched(source):
    """A folder with these weights, downloaded if they are on the Hub."""
    files = find_weights(source, cache_ok=True).files.values()
    (folder,) = {hub_client.download(file).parent for file in files}
    return folder


@pytest.fixture(scope="module", params=host.FOLDERS)
def folder(request):
    return find_folder(str(ROOT / request.param))


@pytest.fixture(scope="module")
def public_models(folder):
    """The smoke weights and the base models that they name, fetched before the stand-in is up."""
    smoke = fetched(folder.weights("smoke"))
    config = json.loads((smoke / "config.json").read_bytes())
    bases = {name: fetched(name) for key, name in config.items() if key.endswith("_model_id")}
    return {folder.weights("smoke"): smoke} | bases


@pytest.fixture
def smoke_files(folder, public_models, hub, tmp_path):
    """The stand-in serves the public models, and the cache has links to them, to save time."""
    for name, snapshot in public_models.items():
        if not Path(name).is_dir():
            hub.mirror(name, snapshot)
            cached = Path(constants.HF_HUB_CACHE, snapshot.parents[1].name)
            (cached / "blobs").mkdir(parents=True)
            for file in filter(Path.is_file, snapshot.iterdir()):
                blob = cached / "blobs" / file.resolve().name
                if not blob.exists():
                    blob.symlink_to(file.resolve())
    yield {file.name: file for file in public_models[folder.weights("smoke")].iterdir()}
    for big in (tmp_path, hub.storage):
        shutil.rmtree(big)


def assert_answers(folder, tmp_path, **environment):
    repo = snapshot_download(REPO, local_dir=tmp_path / "empty")
    if not folder.table("weights").get("downloads"):
        environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-cache")}
    assert matches(host.answer(repo, **environment), folder.table("smoke")["expect"])


@pytest.mark.parametrize("folder", host.long_except("whisper_fr"), indirect=True)
def test_publish_download_and_answer(folder, smoke_files, cli, hub, tmp_path):
    output = cli(
        "publish", folder.path, "--repo", REPO, "--weights", folder.weights("smoke")
    ).output
    assert "ok     hf-serve" in output
    assert isinstance(hub.repos[REPO].head.files["model.safetensors"], Large)
    assert_answers(folder, tmp_path)


@pytest.mark.parametrize("start", [False, pytest.param(True, marks=pytest.mark.long)])
def test_migrate_and_roll_back(folder, smoke_files, cli, hub, tmp_path, no_rehearsal, start):
    model_code = {file.name: "# theirs" for file in folder.path.glob("*_model*.py")}
    theirs = {"handler.py": OLD_HANDLER, "README.md": OWN_CARD, **model_code}
    hub.push(REPO, smoke_files | theirs)
    before = hub.repos[REPO].head.files
    publish = ("publish", folder.path, "--repo", REPO)
    assert "FORCE=1" in cli(*publish, ok=False).output
    assert hub.repos[REPO].head.files == before

    output = cli(*publish, "--force").output
    assert all(f"{name} (your own model code" in output for name in model_code)
    after = hub.repos[REPO].head.files
    assert {name for name in before if after[name] != before[name]} == theirs.keys()
    assert Card.parse(after["README.md"]).metadata["license"] == "cc-by-nc-4.0"
    assert "Nothing to publish" in cli(*publish).output
    if start:
        assert_answers(folder, tmp_path)

    cli("rollback", folder.path, "--repo", REPO)
    assert hub.repos[REPO].head.files == before


@pytest.mark.long
def test_the_same_weights_twice_make_one_commit(folder, smoke_files, cli, no_rehearsal):
    publish = ("publish", folder.path, "--repo", REPO, "--weights", folder.weights("smoke"))
    cli(*publish)
    assert "Nothing to publish" in cli(*publish).output


@pytest.fixture(scope="module")
def tiny():
    return fetched("openai/whisper-tiny")


@pytest.mark.long
def test_a_mirror_that_lacks_the_smoke_weights_is_enough(tiny, cli, hub):
    hub.mirror("openai/whisper-tiny", tiny)
    output = cli("publish", ROOT / "whisper_fr", "--weights", "openai/whisper-tiny").output
    assert "openai/whisper-tiny answers the sample" in output and "ok     hf-serve" in output


@pytest.mark.long
@pytest.mark.parametrize("page", ["README.md", "docs/deploying.md", "docs/migrating.md"])
def test_the_manuals_publishing_commands_run(tiny, cli, hub, endpoints, page):
    folder = find_folder(str(ROOT / "whisper_fr"))
    hub.mirror(folder.weights("default"), tiny)
    hub.push(REPO, {file.name: file for file in tiny.iterdir()} | {"handler.py": OLD_HANDLER})
    endpoints.reply = Reply(dict.fromkeys(folder.table("smoke")["expect"], "Bonjour"))
    text = (ROOT / page).read_text().replace("you/your-model", REPO)
    lines = re.findall(r"(?m)^make ((?:publish|deploy|status|rollback) [^#\n]*)", text)
    assert len(lines) > 1
    for line in lines:
        command, _, *options = host.make("CLI=echo", "YES=1", *line.split()).split()
        cli(command, folder.path, *options)
    if "deploy" in "".join(lines):
        assert endpoints.settings["alice/whisper-fr"]["type"] == "private"
    else:
        assert hub.files(REPO)["handler.py"].decode() == OLD_HANDLER


def test_it_has_default_weights_and_recommended_hardware(folder):
    assert hub_client.is_repo_id(folder.weights("default"))
    settings = endpoint_settings.for_creation(folder, DeployOptions())
    assert settings["accelerator"] in ("cpu", "gpu")


def test_what_it_adds_to_a_container_stops_below_the_next_major_version(folder, tmp_path):
    staged = stage_code(folder, tmp_path)
    assert not requirement_checks.unbounded(staged)
    # On an image that has nothing, the start script adds every requirement.
    files = ("requirements.txt", "requirements-server.txt", "shared/serving/constraints.txt")
    lines = (line for name in files for line in (tmp_path / name).read_text().splitlines())
    required = [Requirement(text) for line in lines if (text := line.partition("#")[0])]
    bounded = {one.name for one in required if any(c.operator != ">=" for c in one.specifier)}
    assert {one.name for one in required} == bounded


def test_its_card_has_the_recipe_that_deploy_sends(folder, tmp_path):
    (file := tmp_path / "README.md").write_bytes((folder.path / "README.md").read_bytes())
    write_card(Staged(folder, tmp_path, {}, None, None), None, Card.parse(b""), PublishRecord())
    card = file.read_text()
    for instance in ("nvidia-l4", "intel-spr"):
        options = DeployOptions(server=True, instance_type=instance)
        settings = endpoint_settings.for_creation(folder, options)
        image, variables = settings["custom_image"], settings["env"].items()
        fields = [*image.values(), " ".join(settings["container_command"])]
        for field in (*fields, *(f"{name}={value}" for name, value in variables)):
            assert f"`{field}`" in card


def test_no_two_folders_share_a_module_name():
    names = Counter(
        file.relative_to(ROOT / name).parts[0]
        for name in host.FOLDERS
        for pattern in ("*.py", "*/__init__.py")
        for file in (ROOT / name).glob(pattern)
    )
    assert [name for name, count in names.items() if count > 1] == ["handler.py"]

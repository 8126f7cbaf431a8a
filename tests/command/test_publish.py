import hashlib
import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from endpoint_handlers.project.card import Card
from support import host
from support.handlers import ROOT
from support.toy import (
    OLD_HANDLER,
    OWN_CARD,
    REPO,
    add_hook,
    append,
    read,
    swap,
    toy_weights,
    write,
)

pytestmark = pytest.mark.usefixtures("no_rehearsal", "toy")

RECORD = "endpoint-handlers.json"
WRITES = ("create_repo", "preupload", "lfs_batch", "upload", "duplicate", "commit")


def commits(hub):
    return len(hub.repos[REPO].commits)


def card_of(hub):
    return Card.parse(hub.files(REPO)["README.md"])


def test_exactly_the_staged_files_land_in_one_commit_of_a_private_repo(cli, hub, tmp_path):
    hub.push("lab/model", toy_weights(licence="mit"))
    cli("stage", "toy", "--out", "out", "--weights", "lab/model")
    output = cli("publish", "toy", "--weights", "lab/model").output

    landed, staged = hub.files(REPO), read(tmp_path / "out")
    assert landed.keys() == {*staged, ".gitattributes"}
    assert staged.items() <= landed.items()
    assert commits(hub) == 2  # the Hub makes the first
    assert hub.repos[REPO].private
    assert "add    handler.py" in output
    assert "https://endpoints.huggingface.co/new?repository=alice%2Ftoy" in output
    assert f"set its revision to {hub.repos[REPO].head.id}" in output

    record = json.loads(landed[RECORD])
    assert (record["version"], record["model"]) == (2, "toy")
    assert {name: hashes["sha256"] for name, hashes in record["files"].items()} == {
        name: hashlib.sha256(content).hexdigest()
        for name, content in staged.items()
        if name != RECORD
    }


def test_a_repo_is_public_only_when_asked(cli, hub):
    cli("publish", "toy", "--repo", "team/other", "--public")
    assert not hub.repos["team/other"].private


def test_local_weights_are_uploaded_as_large_files_and_answer(cli, hub, tmp_path):
    cli("publish", "toy", "--weights", write(tmp_path / "mine", toy_weights()))
    assert len(hub.called("upload")) == 2  # with the smoke weights
    assert host.answer(snapshot_download(REPO, local_dir="empty"))["label"] == "negative"


@pytest.mark.parametrize(
    ("settings", "downloaded"),
    [(None, False), ("", True), ("reads_weights = false", False), ("replaces_copy = true", False)],
)
def test_hub_weights_are_copied_there(cli, hub, toy, settings, downloaded):
    if settings is not None:
        add_hook(toy, "(out / 'graph.onnx').write_text(source)\n", settings)
    hub.push("lab/model", toy_weights())
    assert "copied on the Hub" in cli("publish", "toy", "--weights", "lab/model").output

    weights = toy_weights()["model.safetensors"]
    assert hub.files(REPO)["model.safetensors"] == weights
    assert hashlib.sha256(weights).hexdigest() not in "".join(hub.called("upload"))
    assert ("model.safetensors" in "".join(hub.called("resolve"))) == downloaded
    assert ("graph.onnx" in hub.files(REPO)) == (settings in ("", "reads_weights = false"))


@pytest.mark.parametrize("lack", ["has_xet", "copies_between_repos"])
def test_weights_that_the_hub_cannot_copy_are_uploaded(cli, hub, lack):
    hub.push("lab/model", toy_weights())
    setattr(hub, lack, False)
    assert "through this machine" in cli("publish", "toy", "--weights", "lab/model").output
    assert hub.files(REPO)["model.safetensors"] == toy_weights()["model.safetensors"]


@pytest.mark.parametrize("first", [[], ["--weights", "lab/model"], ["--weights", "mine"]])
def test_publishing_twice_makes_one_commit(cli, hub, tmp_path, first):
    hub.push("lab/model", toy_weights(licence="mit"))
    write(tmp_path / "mine", toy_weights())
    cli("publish", "toy", *first)
    for again in (first, [], ["--weights", REPO]):
        assert "Nothing to publish" in cli("publish", "toy", *again).output
    assert commits(hub) == 2


def test_weights_and_what_a_hook_made_of_them_outlive_a_change_of_code(cli, hub, toy):
    add_hook(toy, "(out / 'base').mkdir()\n(out / 'base/model.safetensors').write_text('x')\n")
    hub.push("lab/model", toy_weights(licence="mit"))
    cli("publish", "toy", "--weights", "lab/model")
    before = hub.files(REPO)
    append(toy / "handler.py", "# better\n")
    assert "keeps the weights it has" in cli("publish", "toy").output
    assert dict(before.items() ^ hub.files(REPO).items()).keys() == {"handler.py", RECORD}

    (toy / "toy_stage.py").write_text("")
    cli("publish", "toy", "--weights", "toy/smoke")
    assert not hub.files(REPO).keys() & {"base/model.safetensors", "tokenizer.json"}
    assert not card_of(hub).metadata.keys() & {"license", "base_model"}


def test_only_files_that_a_publish_wrote_are_removed(cli, hub, toy):
    write(toy, {"toy_old.py": "", "toy_edited.py": "", "toy_same.py": "# both have it"})
    hub.push(REPO, {"notes.txt": "mine", "shared/mine.py": "", "toy_same.py": "# both have it"})
    cli("publish", "toy")
    hub.push(REPO, {"toy_edited.py": "# by the owner"})
    for name in ("toy_old.py", "toy_edited.py", "toy_same.py"):
        (toy / name).unlink()
    before = hub.files(REPO)
    assert "remove toy_old.py" in cli("publish", "toy").output
    assert before.keys() - hub.files(REPO).keys() == {"toy_old.py"}


def test_an_owners_repo_needs_force_and_keeps_weights_card_and_licence(cli, hub, toy):
    write(toy, {"toy_model.py": ""})
    theirs = {"handler.py": OLD_HANDLER, "toy_model.py": "# tuned", "README.md": OWN_CARD}
    hub.push(REPO, toy_weights() | theirs)
    refused = cli("publish", "toy", ok=False).output
    assert "FORCE=1" in refused
    assert all(f"\n  {name}" in refused for name in theirs)
    assert not hub.called(*WRITES)

    assert "toy_model.py (your own model code" in cli("publish", "toy", "--force").output
    assert toy_weights().items() <= hub.files(REPO).items()
    card = card_of(hub)
    assert card.text.startswith(Card.parse(OWN_CARD.encode()).text)
    assert card.metadata["license"] == "cc-by-nc-4.0"
    assert "## Request" in card.text
    assert "Nothing to publish" in cli("publish", "toy").output


def test_a_hook_reads_the_owners_model_code_before_it_is_replaced(cli, hub, toy):
    write(toy, {"toy_model.py": ""})
    rescue = (
        "from huggingface_hub import hf_hub_download\n"
        "(out / 'prompt.txt').write_text(open(hf_hub_download(source, 'toy_model.py')).read())\n"
        "(out / 'config.json').write_text('{}')\n"
    )
    add_hook(toy, rescue)
    hub.push(REPO, toy_weights() | {"toy_model.py": "PROMPT = 'Say:'"})
    cli("publish", "toy", "--force")
    assert (toy_weights() | {"prompt.txt": b"PROMPT = 'Say:'"}).items() <= hub.files(REPO).items()
    assert "Nothing to publish" in cli("publish", "toy", "--force").output


def test_a_file_edited_on_the_hub_is_the_owners(cli, hub):
    cli("publish", "toy")
    hub.push(REPO, {"handler.py": "# a hot fix"})
    assert "\n  handler.py\n" in cli("publish", "toy", ok=False).output


def test_edits_to_the_card_are_kept_and_those_in_our_section_need_force(cli, hub, toy):
    hub.push("lab/model", toy_weights(licence="mit"))
    cli("publish", "toy", "--weights", "lab/model")
    edited = card_of(hub).encode().replace(b"license: mit", b"license: bsd") + b"\nThanks, all.\n"
    hub.push(REPO, {"README.md": edited})
    assert "Nothing to publish" in cli("publish", "toy").output

    append(toy / "README.md", "\nNews.\n")
    cli("publish", "toy")
    assert card_of(hub).metadata["license"] == "bsd"
    assert "News." in card_of(hub).text
    assert card_of(hub).text.endswith("Thanks, all.\n")

    hub.push(REPO, {"README.md": card_of(hub).encode().replace(b"News.", b"My news.")})
    assert "\n  README.md" in cli("publish", "toy", ok=False).output


def test_weights_that_the_owner_replaced_are_kept_and_lose_the_credit(cli, hub):
    hub.push("lab/model", toy_weights(licence="mit"))
    cli("publish", "toy", "--weights", "lab/model")
    hub.push(REPO, toy_weights(5.0))
    cli("publish", "toy")
    assert toy_weights(5.0).items() <= hub.files(REPO).items()
    assert b"lab/model" not in hub.files(REPO)["README.md"]


@pytest.mark.parametrize("name", ["tf_model.h5", "checkpoint-500/model.safetensors"])
def test_defaults_never_go_into_a_repo_with_weights_of_any_kind(cli, hub, name):
    hub.push(REPO, {name: "theirs"})
    assert "at the top level" in cli("publish", "toy", "--force", ok=False).output
    assert not hub.called(*WRITES)


def test_new_weights_are_refused_where_the_owners_would_still_be_loaded(cli, hub, tmp_path):
    hub.push(REPO, toy_weights())
    write(tmp_path / "new", {"model-1-of-1.safetensors": "new", "config.json": "{}"})
    output = cli("publish", "toy", "--weights", "new", "--force", ok=False).output
    assert "holds model.safetensors, tokenizer.json, which would be loaded" in output


@pytest.mark.parametrize(
    ("name", "loaded"),
    [
        ("generation_config.json", True),
        ("preprocessor_config.json", True),
        ("added_tokens.json", True),
        ("model.fp32-00001-of-00002.safetensors", True),  # vLLM reads every safetensors file
        ("vocab.json", False),
        ("training_config.json", False),
    ],
)
def test_no_file_of_the_old_weights_is_loaded_with_the_new(cli, hub, tmp_path, name, loaded):
    hub.push(REPO, toy_weights() | {name: "{}"})
    new = write(tmp_path / "new", toy_weights(5.0))
    output = cli("publish", "toy", "--weights", new, "--force", ok=not loaded).output
    assert (f"holds {name}, which would be loaded" in output) == loaded
    assert "Warning: " + name not in output


def test_private_weights_go_into_a_public_repo_only_when_asked(cli, hub):
    hub.create("lab/secret", private=True)
    hub.push("lab/secret", toy_weights())
    hub.create(REPO)
    publish = ("publish", "toy", "--weights", "lab/secret")
    assert "lab/secret is private" in cli(*publish, ok=False).output
    assert not hub.called(*WRITES)
    cli(*publish, "--public")
    hub.create("alice/closed", private=True)
    cli(*publish, "--repo", "alice/closed")


def test_a_character_table_goes_with_its_weights(cli, hub):
    table = (ROOT / "tests/released/stored/characters.json").read_bytes()
    weights = {"config.json": '{"model_type": "custom_gpt"}', "model.safetensors": "x"}
    hub.push("lab/letters", weights | {"characters.json": table})
    cli("publish", ROOT / "custom_gpt", "--repo", REPO, "--weights", "lab/letters")
    assert hub.files(REPO)["characters.json"] == table


def test_the_repos_gitignore_drops_nothing(cli, hub):
    hub.push(REPO, {".gitignore": "shared/*\n*.json\n"})
    cli("publish", "toy")
    assert {"shared/entry.py", "config.json", RECORD} <= hub.files(REPO).keys()


def test_another_models_repo_is_refused(cli, hub):
    cli("publish", "toy")
    cli("new", "other")
    assert "holds toy, not other" in cli("publish", "other", "--repo", REPO, ok=False).output


@pytest.mark.parametrize(
    ("content", "message"), [('{"version": 3}', "Upgrade"), ("[1", "is damaged")]
)
def test_a_record_that_cannot_be_read_stops_it(cli, hub, content, message):
    hub.push(REPO, {RECORD: content})
    assert message in cli("publish", "toy", "--force", ok=False).output


def test_a_dry_run_writes_nothing_anywhere(cli, hub, tmp_path, monkeypatch):
    hub.push("lab/model", toy_weights(licence="mit"))
    before = read(tmp_path), read(hub.storage)
    assert (
        "add    handler.py" in cli("publish", "toy", "--weights", "lab/model", "--dry-run").output
    )
    monkeypatch.delenv("HF_TOKEN")
    assert "assumes a new repo" in cli("publish", "toy", "--dry-run").output
    assert "add    handler.py" in cli("publish", "toy", "--repo", REPO, "--dry-run").output
    assert not hub.called(*WRITES)
    assert (read(tmp_path), read(hub.storage)) == before


def test_a_pull_request_leaves_the_repo_as_it_is(cli, hub):
    head = hub.push(REPO, toy_weights())
    assert f"{REPO}/discussions/1" in cli("publish", "toy", "--create-pr").output
    assert hub.repos[REPO].head.id == head
    assert "handler.py" in hub.repos[REPO].pulls[0].files


def test_all_publishes_every_folder_and_goes_on_past_a_broken_one(cli, hub, tmp_path):
    shutil.copytree(ROOT / "shared", tmp_path / "shared")
    shutil.copy(ROOT / "LICENSE", tmp_path)
    for name in ("a_broken", "b_fine"):
        cli("new", name)
    swap(tmp_path / "a_broken/requirements.txt", "loguru", "#")
    assert "1 of 3 failed: a_broken" in cli("publish", "all", ok=False).output
    assert hub.repos.keys() == {"alice/b_fine", REPO}
    assert len(hub.called("whoami")) == 1
    assert "belongs to one model" in cli("publish", "all", "--repo", REPO, ok=False).output


def test_republishing_over_the_released_layout_leaves_none_of_its_modules(cli, hub, tmp_path):
    record = json.loads((ROOT / "tests/released/stored" / RECORD).read_bytes())
    old = {name: f"# {name}".encode() for name in record["files"] if name.endswith(".py")}
    record["files"] = {
        name: {
            "sha256": hashlib.sha256(content).hexdigest(),
            "git_blob": hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest(),
        }
        for name, content in old.items()
    }
    assert {"gpt_engine.py", "shared/runtime/stepping.py"} <= old.keys()
    weights = toy_weights() | {"config.json": '{"model_type": "gpt2"}'}
    hub.push(REPO, weights | old | {RECORD: json.dumps(record)})
    cli("publish", ROOT / "custom_gpt", "--repo", REPO)
    cli("stage", ROOT / "custom_gpt", "--out", tmp_path / "now")
    published, staged = (
        {name for name in files if name.endswith(".py")}
        for files in (hub.files(REPO), read(tmp_path / "now"))
    )
    assert published == staged

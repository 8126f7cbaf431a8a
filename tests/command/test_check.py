"""Each check stops a publish of a folder that is broken in its way, before any upload."""

import json

import pytest

from support.hub import WRITE_TOKEN
from support.toy import append, swap, toy_weights, write

START = "        configure_logging()\n"
CALL = "        parameters = Parameters(data)\n"
SCORE = '"score": round(score, 6)'
PATH_LINE = "sys.path[:0] = "
DATACLASS = "import dataclasses\n@dataclasses.dataclass\nclass Options:\n    size: 'int'\n"


def add(name, text="x"):
    return lambda toy: write(toy, {name: text})


def extend(name, text):
    return lambda toy: append(toy / name, text + "\n")


def change(name, old, new):
    return lambda toy: swap(toy / name, old, new)


def require(line):
    return extend("requirements.txt", f"{line}  # for a reason")


def run_at(line, *code):
    return change("handler.py", line, "".join(f"        {each}\n" for each in code) + line)


def tie_to_thread(toy):
    run_at(START, "import sqlite3", "self._cache = sqlite3.connect(':memory:')")(toy)
    run_at(CALL, "self._cache.execute('select 1')")(toy)


BREAKS = [
    ("syntax", extend("handler.py", "type Alias = int"), "handler.py, line"),
    ("files", add("notes.csv"), "notes.csv looks stray"),
    ("files", add("samples/handler.py.bak"), "handler.py.bak looks stray"),
    ("files", add("pytorch_model.bin"), "pass it with --weights"),
    ("files", lambda toy: (toy / "handler.py").unlink(), "handler.py is missing"),
    ("files", lambda toy: (toy / "README.md").unlink(), "README.md is missing"),
    ("secrets", extend("handler.py", f"TOKEN = '{WRITE_TOKEN}'"), "holds a Hugging Face token"),
    ("secrets", extend("README.md", "AKIA" + "A" * 16), "README.md holds an AWS key"),
    ("imports", extend("handler.py", "from . import helper"), "has a relative import"),
    ("imports", run_at(CALL, "import shared.speech.whisper.gaps"), "which is not vendored"),
    ("requirements", run_at(CALL, "import yaml"), "handler.py imports yaml"),
    ("requirements", change("requirements.txt", "loguru", "#"), "imports loguru"),
    (
        "requirements",
        change("requirements.txt", "0.7,<1", "0.7; os_name == 'nt'"),
        "imports loguru",
    ),
    ("requirements", extend("requirements.txt", "rich"), "Nothing imports rich"),
    ("container packages", require("transformers>=5"), "replaces transformers 4.51.3"),
    ("container packages", require("Transformers<5"), "replaces transformers 5.14.1"),
    ("container packages", require("torch==2.5.1"), "replaces torch 2.6.0"),
    ("container packages", require("huggingface_hub>=1"), "replaces huggingface-hub 0.30.2"),
    ("container packages", require("tokenizers==0.20"), "lower bound only"),
    ("container packages", require("vllm"), "container's torch and transformers"),
    ("container packages", require("optimum[onnxruntime]"), "container's transformers"),
    ("container packages", require("onnxruntime-gpu>=1.20"), "Add <1.27"),
    ("container packages", require("onnxruntime\nonnxruntime-gpu<1.27"), "only one of them"),
    ("container packages", require("--upgrade"), "is not a plain requirement"),
    ("module names", add("tokenizers.py"), "would hide the installed module tokenizers"),
    ("module names", add("queue/__init__.py"), "would hide the installed module queue"),
    ("module names", add("peft.py"), "would hide the installed module peft"),
    ("module names", add("to_onnx.py"), "matches *onnx*"),
    ("module names", add("tfidf.py"), "matches tf*"),
    ("card", change("endpoint.toml", 'model_types = ["word_scores"]', ""), "describes the toy"),
    ("card", add("README.md", "# No front matter"), "has no front matter"),
    ("card", change("README.md", "license: apache-2.0", "license: Apache 2"), "lower-case ids"),
    ("card", change("README.md", "tags:", "language: [en, no]\ntags:"), "a list of names"),
    ("card", extend("README.md", "See [the docs](../docs/api.md)."), "links to ../docs/api.md"),
    ("weights", change("smoke/config.json", "word_scores", "whisper"), "needs word_scores"),
    ("default container", run_at(START, "raise OSError('No such tensor')"), "No such tensor"),
    ("default container", change("handler.py", '"negative"', '"negative", 1: 2'), "must be str"),
    ("default container", change("handler.py", SCORE, '"score": {score}'), "not JSON serializable"),
    ("default container", change("handler.py", SCORE, '"score": 0.5'), "expects one like"),
    ("default container", run_at(CALL, "return {'error': 'Oh no'}"), "Oh no"),
    ("default container", tie_to_thread, "same thread"),
    ("default container", run_at(START, "Path(path, 'cache').touch()"), "cache"),
    ("hf-serve", change("handler.py", PATH_LINE, "_ = "), "No module named 'shared'"),
    ("hf-serve", extend("handler.py", DATACLASS), "dataclass"),
    ("hf-serve", change("handler.py", SCORE, f'{SCORE}, "x": math.nan'), "not JSON compliant"),
]


def assert_stopped(cli, hub, check, message, *options):
    before = set(hub.repos)
    output = cli("publish", "toy", *options, ok=False).output
    assert f"FAILED {check}\n" in output
    assert message in output
    assert set(hub.repos) == before
    assert not hub.called("create_repo", "preupload", "upload", "commit")


@pytest.mark.parametrize(("check", "damage", "message"), BREAKS, ids=[b[2] for b in BREAKS])
def test_a_broken_folder_is_stopped(cli, hub, toy, check, damage, message):
    damage(toy)
    assert_stopped(cli, hub, check, message)


def test_a_card_that_is_not_yaml_is_stopped(cli, hub, toy):
    swap(toy / "README.md", "tags:", "tags: [")
    assert "not valid YAML" in cli("publish", "toy", ok=False).output
    assert not hub.repos


@pytest.mark.parametrize(
    "download",
    [
        "from urllib.request import urlopen; urlopen(os.getenv('HF_ENDPOINT') + '/api/models/a/b')",
        "import huggingface_hub; huggingface_hub.hf_hub_download('a/b', 'config.json')",
    ],
)
def test_a_download_at_start_up_is_stopped_unless_it_is_declared(cli, hub, toy, download):
    hub.push("a/b", toy_weights())
    run_at(START, download)(toy)
    require("huggingface_hub")(toy)
    assert_stopped(cli, hub, "default container", "offline")

    swap(toy / "endpoint.toml", "[weights]", "[weights]\ndownloads = true")
    cacheable = "hf_hub_download" in download
    assert "first run here is online" in cli("check", "toy", ok=cacheable).output


SHARD = "model-00001-of-00002.safetensors"
INDEX = json.dumps({"weight_map": {"a": SHARD, "b": SHARD.replace("1", "2")}})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, "config.json is missing"),
        ({"config.json": "{"}, "config.json is not a JSON object"),
        ({"config.json": '{"model_type": "bert"}'}, "has model_type bert"),
        ({"tokenizer.json": None}, "tokenizer.json or vocab.txt is missing"),
        ({"model.safetensors": None, SHARD: "x"}, "index is missing"),
        (
            {"model.safetensors": None, SHARD: "x", "model.safetensors.index.json": INDEX},
            "model-00002-of-00002.safetensors is in the index, but missing",
        ),
    ],
)
def test_hub_weights_that_do_not_fit_are_stopped(cli, hub, toy, changes, message):
    files = 'files = ["config.json", ["tokenizer.json", "vocab.txt"]]'
    swap(toy / "endpoint.toml", "[weights]", f"[weights]\n{files}")
    hub.push("lab/model", toy_weights() | changes)
    assert_stopped(cli, hub, "weights", message, "--weights", "lab/model")


def test_local_weights_are_really_loaded(cli, hub, toy, tmp_path):
    write(tmp_path / "mine", toy_weights())
    assert "smoke weights" not in cli("check", "toy", "--weights", "mine").output
    write(tmp_path / "mine", {"model.safetensors": "version https://git-lfs.github.com/spec/v1"})
    assert_stopped(cli, hub, "default container", "does not hold this model's", "--weights", "mine")


def test_weights_on_the_hub_stay_there_and_it_says_so(cli, hub, toy):
    hub.push("lab/model", toy_weights())
    output = cli("check", "toy", "--weights", "lab/model").output
    assert "Only the config and file list of lab/model were checked" in output
    assert "The smoke weights (smoke) answer the sample" in output
    assert not [call for call in hub.called("resolve") if "safetensors" in call]


@pytest.fixture(params=["smoke weights", "their base model"])
def without_smoke(request, hub, toy):
    if request.param == "smoke weights":
        swap(toy / "endpoint.toml", 'smoke = "smoke"', 'smoke = "lab/gone"')
    else:
        swap(toy / "endpoint.toml", "[weights]", '[weights]\nbase_models = { base = "base_id" }')
        swap(toy / "smoke/config.json", "{", '{"base_id": "lab/gone",')
    hub.push("lab/model", toy_weights())


@pytest.mark.usefixtures("without_smoke")
def test_named_or_kept_weights_answer_when_the_smoke_weights_are_out_of_reach(cli, hub, toy):
    assert "lab/model answers the sample" in cli("publish", "toy", "--weights", "lab/model").output
    append(toy / "handler.py", "# better\n")
    assert "alice/toy answers the sample" in cli("publish", "toy").output

    hub.push("lab/model", {"model.safetensors": "damaged"})
    output = cli("check", "toy", "--weights", "lab/model", ok=False).output
    assert "does not hold this model's weights" in output
    assert "add WEIGHTS=" in cli("check", "toy", ok=False).output


def test_default_weights_out_of_reach_warn_in_check_and_stop_a_publish(cli, toy):
    swap(toy / "endpoint.toml", 'default = "smoke"', 'default = "lab/gone"')
    assert "The default weights were not checked" in cli("check", "toy").output
    assert "lab/gone: there is no such repo" in cli("publish", "toy", ok=False).output


def test_what_is_declared_or_harmless_passes(cli, toy):
    swap(toy / "endpoint.toml", "optional_imports = [", 'optional_imports = ["flash_attn", ')
    swap(toy / "endpoint.toml", "shared = []", 'shared = []\ninclude = ["*.csv"]')
    write(toy, {"words.csv": "a,b", "train_toy.py": "import pandas\n"})
    append(toy / "README.md", "[The code](handler.py), [a site](https://example.org), `a[0](b)`.")
    append(
        toy / "handler.py",
        "import typing\nif typing.TYPE_CHECKING:\n    import pandas\n"
        "def later():\n    import flash_attn, onnxruntime, yaml\n",
    )
    append(
        toy / "requirements.txt",
        "\r\nPyYAML\r\nonnxruntime-gpu>=1.20,<1.27; platform_machine == 'x86_64'\r\n"
        "onnxruntime; platform_machine != 'x86_64'\r\n",
    )
    assert "toy passed its check" in cli("check", "toy").output


def test_a_requirement_with_no_upper_bound_passes_with_a_warning(cli, toy, no_rehearsal):
    assert "Warning" not in cli("check", "toy").output
    swap(toy / "requirements.txt", ">=0.7,<1", ">=0.7")
    assert "no upper bound for loguru." in cli("check", "toy").output


def test_a_sample_whose_answer_varies_is_held_to_its_shape(cli, toy):
    swap(toy / "endpoint.toml", "shape_only = false", "shape_only = true")
    swap(toy / "handler.py", SCORE, '"score": os.getpid()')
    assert "has the right shape" in cli("smoke", "toy").output
    cli("check", "toy")
    swap(toy / "handler.py", "os.getpid()", '"high"')
    assert "expects one like" in cli("check", "toy", ok=False).output

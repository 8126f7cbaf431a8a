"""What /v1/models says is served."""

import json
import os
import shutil

import pytest

from shared.checkpoints.locating import locate
from shared.serving.fingerprint import fingerprint, weights_name
from support.handlers import ROOT
from support.server import echo_server
from support.toy import write
from support.whisper import TINY

WHISPER = ROOT / "whisper_vllm"
MODEL = {
    "config.json": '{"model_type": "whisper"}',
    "model.safetensors": "weights",
    "tokenizer.json": "{}",
}


def of(weights, folder=WHISPER):
    return fingerprint(str(weights), folder)


def adapter(path, base):
    settings = json.dumps({"base_model_name_or_path": str(base)})
    return write(path, {"adapter_config.json": settings, "adapter_model.safetensors": "lora"})


@pytest.mark.parametrize(
    "change",
    [
        {"model.safetensors": "weightz"},
        {"tokenizer.json": "{ }"},
        {"generation_config.json": '{"language": "fr"}'},
        {"config.json": '{"model_type": "whisper", "d_model": 1}'},
    ],
    ids=lambda change: next(iter(change)),
)
def test_it_follows_the_contents_of_the_weights_and_of_an_adapters_base(tmp_path, change):
    first, second = (write(tmp_path / name, MODEL) for name in "ab")
    write(second, {"README.md": "New", "optimizer.pt": "1", "endpoint-handlers.json": "{}"})
    adapters = [adapter(tmp_path / f"on-{base.name}", base) for base in (first, second)]
    assert of(first) == of(second) != of(adapters[0]) == of(adapters[1])
    write(second, change)
    assert of(first) != of(second) and of(adapters[0]) != of(adapters[1])


def test_only_the_chosen_checkpoint_of_a_run_counts(tmp_path):
    for step in (1, 2):
        write(tmp_path / f"checkpoint-{step}", MODEL)
    before = of(tmp_path)
    write(tmp_path, {"checkpoint-1/model.safetensors": "other"})
    assert of(tmp_path) == before
    write(tmp_path, {"checkpoint-2/model.safetensors": "other"})
    assert of(tmp_path) != before


def test_a_speech_language_models_bases_count(tmp_path):
    bases = {key: write(tmp_path / key, MODEL) for key in ("audio_model_id", "text_model_id")}
    config = json.dumps({"model_type": "asr_model", **bases}, default=str)
    weights = write(tmp_path / "weights", MODEL | {"config.json": config})
    before = of(weights, ROOT / "asr_llm")
    shutil.copytree(bases["audio_model_id"], weights / "encoder")
    assert of(weights, ROOT / "asr_llm") == before
    for changed in (weights / "encoder", bases["text_model_id"]):
        write(changed, {"model.safetensors": "other"})
        assert before != (before := of(weights, ROOT / "asr_llm"))


def test_settings_count_if_they_affect_results_and_files_by_their_contents(tmp_path, monkeypatch):
    weights = write(tmp_path / "w", {n: MODEL[n] for n in ("config.json", "model.safetensors")})
    one, same = (write(tmp_path / name, MODEL) for name in "ab")
    other = write(tmp_path / "c", MODEL | {"tokenizer.json": "{ }", "model.safetensors": "2"})

    def changes(**settings):
        before = of(weights)
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        return of(weights) != before

    assert not changes(DTYPE="auto", API_KEY="a", THREADS=3, MAX_BODY_MB=1, LOG_LEVEL="DEBUG")
    assert changes(DTYPE="float32") and changes(RETRIES=0)
    for name, file in (("TOKENIZER", ""), ("SPEAKER_MODEL", "model.safetensors")):
        found = [changes(**{name: folder / file}) for folder in (one, same, other)]
        assert found == [True, False, True]


def test_a_hub_id_and_a_copy_of_its_files_are_the_same(tmp_path):
    snapshot = locate(TINY)
    for file in snapshot.iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert of(TINY) == of(tmp_path)
    assert weights_name(TINY) == weights_name(str(snapshot)) == TINY


def test_a_published_repo_is_named_for_its_weights(tmp_path):
    write(tmp_path, {"endpoint-handlers.json": '{"weights": {"repo": "lab/model"}}'})
    assert weights_name(str(tmp_path)) == "lab/model"


def test_the_server_gives_both_and_no_path(tmp_path):
    weights = write(tmp_path / "private" / "tuned", {"parts/one.npz": "1", "handler.py": ""})
    with echo_server(WEIGHTS=str(weights)) as server:
        (card,) = server.openai().models.list()
        assert "private" not in server.http.get("/v1/models").text
    assert (card.root, card.fingerprint) == ("tuned", of(weights, tmp_path))
    write(weights, {"parts/one.npz": "2"})
    assert of(weights, tmp_path) != card.fingerprint


@pytest.mark.long
def test_the_server_starts_and_stops_without_waiting_for_the_hash(tmp_path):
    weights = write(tmp_path, {"one.npz": ""})
    os.truncate(weights / "one.npz", 2**40)  # sparse, and far too long to read
    with echo_server(WEIGHTS=str(weights), KEEPALIVE_SECONDS="1") as server:
        assert server.http.post("/", json={"inputs": "x"}).status_code == 200
        with server.http.stream("GET", "/v1/models") as waiting:
            assert next(waiting.iter_bytes()) == b" "
        server.process.terminate()
        server.process.wait(20)

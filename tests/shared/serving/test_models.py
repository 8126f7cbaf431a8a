"""Each model behind the server, with the clients that people use."""

import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
from huggingface_hub import InferenceClient

from shared.entry import matches, sample_request
from support.audio import RATE, SAMPLE, SAMPLE_TEXT, samples, words
from support.handlers import ROOT
from support.live import transcripts
from support.realtime import speak
from support.server import wait_until

FOLDERS = sorted(file.parent.name for file in ROOT.glob("*/endpoint.toml"))


@pytest.mark.parametrize("folder", FOLDERS)
def test_concurrent_samples_are_answered_and_refusals_get_a_true_status(served, folder):
    server = served(folder)
    smoke = tomllib.loads((ROOT / folder / "endpoint.toml").read_text())["smoke"]
    request = sample_request(ROOT / folder, smoke)
    raw = {"content": request["inputs"], "params": request["parameters"]}
    arguments = raw if "audio" in smoke else {"json": request}
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: server.http.post("/", **arguments).json(), range(3)))
    assert all(matches(reply, smoke["expect"]) for reply in replies)
    refused = server.http.post("/", json={"inputs": 5})
    assert refused.status_code == 400
    assert isinstance(refused.json()["error"], str)


def test_whisper_fr_serves_both_clients(served):
    server = served("whisper_fr")
    reply = InferenceClient(server.url).automatic_speech_recognition(
        SAMPLE.read_bytes(), extra_body={"return_timestamps": "word"}
    )
    assert [chunk.text.strip() for chunk in reply.chunks] == SAMPLE_TEXT.split()
    create = server.openai().audio.transcriptions.create
    assert create(file=SAMPLE.read_bytes(), model="any").text == reply.text == SAMPLE_TEXT


@pytest.mark.parametrize("folder", ["whisper_fr", "asr_llm"])
def test_a_live_turn_gets_the_file_routes_words(served, folder):
    server, file = served(folder), ROOT / folder / "samples" / "conf-onlyperson.flac"
    clip = soundfile.read(file, dtype="float32")[0]
    (text,) = transcripts(speak(server, [clip], commits=True, paced=False))
    reply = server.openai().audio.transcriptions.create(file=file.read_bytes(), model="any")
    assert words(text) == words(reply.text) != []


def test_asr_llm_transcribes_and_says_what_it_cannot_do(served):
    smoke = tomllib.loads((ROOT / "asr_llm" / "endpoint.toml").read_text())["smoke"]
    clip = {"file": (ROOT / "asr_llm" / smoke["audio"]).read_bytes(), "model": "any"}
    audio = served("asr_llm").openai().audio
    *_, done = audio.transcriptions.create(**clip, stream=True)
    assert matches({"text": done.text}, smoke["expect"])
    assert done.text.split()[0] in audio.transcriptions.create(**clip, response_format="srt")
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        audio.translations.create(**clip)
    with pytest.raises(openai.BadRequestError, match="cannot time words"):
        audio.transcriptions.create(
            **clip, response_format="verbose_json", timestamp_granularities=["word"]
        )


@pytest.fixture
def complete(served):
    create = served("custom_gpt").openai().completions.create
    return lambda prompt, **fields: create(prompt=prompt, model="any", **fields)


def test_a_completion_stream_joins_to_the_whole_reply(complete):
    fields = {"n": 2, "seed": 7, "max_tokens": 12}
    prompts = ["Once upon a time", "Le café 🙂"]
    whole = complete(prompts, **fields)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert whole.choices[0].text != whole.choices[1].text
    *chunks, last = complete(prompts, stream=True, stream_options={"include_usage": True}, **fields)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason
    assert last.usage == whole.usage


def test_openais_defaults_stops_echo_and_token_ids(complete):
    plain = complete("1, 2, 3, 4,", temperature=0)
    assert (len(plain.choices), plain.usage.completion_tokens, plain.usage.prompt_tokens) == (
        1,
        16,
        8,
    )
    assert plain.choices[0].finish_reason == "length"
    (choice,) = complete([16, 11, 362, 11, 513, 11], temperature=0, stop=" 6", echo=True).choices
    assert (choice.text, choice.finish_reason) == ("1, 2, 3, 4, 5,", "stop")


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_tokens", 0), ("n", 65), ("logprobs", 21), ("best_of", 3), ("top_p", 2)],
)
def test_a_bad_completion_is_refused_under_openais_name(complete, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        complete("Hello", **{name: value})
    assert caught.value.param == name
    assert caught.value.body["message"].startswith(name)


def test_leaving_a_completion_stream_frees_the_model(served, complete):
    with complete("Hello", max_tokens=8000, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    wait_until(lambda: served("custom_gpt").metric("endpoint_open_requests") == 0)
    assert complete("1, 2,", temperature=0, max_tokens=1).choices[0].text == " 3"


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_schema_gives_the_limits_that_requests_meet(served, folder):
    server = served(folder)
    body = server.http.get("/openapi.json").json()["paths"]["/"]["post"]["requestBody"]
    schemas = body["content"]["application/json"]["schema"]["properties"]["parameters"]
    limited = {name: one for name, one in schemas["properties"].items() if "maximum" in one}
    assert limited
    for name, schema in limited.items():
        for value in (-1 - 2 * abs(schema["minimum"]), 2 * schema["maximum"]):
            reply = server.http.post("/", json={"inputs": "a", "parameters": {name: value}})
            assert reply.status_code == 400 and f"{name} must be" in reply.json()["error"]


@pytest.mark.parametrize(
    ("folder", "route", "highest"),
    [("custom_gpt", "/v1/completions", 100), ("asr_llm", "/v1/audio/transcriptions", 10)],
)
def test_openais_routes_describe_the_handlers_own_temperature(served, folder, route, highest):
    paths = served(folder).http.get("/openapi.json").json()["paths"]
    (content,) = paths[route]["post"]["requestBody"]["content"].values()
    assert content["schema"]["properties"]["temperature"]["maximum"] == highest


def test_metrics_follow_the_engine(served, complete):
    server = served("custom_gpt")

    def read(*names):
        return np.array([server.metric(f"endpoint_{name}") for name in names])

    wait_until(lambda: server.metric("endpoint_sequences_running") == 0)
    counters = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
    before = read(*counters)
    complete("1, 2,", n=3, max_tokens=5, extra_body={"ignore_eos": True})
    assert (read(*counters) - before).tolist() == [4, 15, 1]
    endless = {"max_tokens": 900, "n": 30, "stream": True, "extra_body": {"ignore_eos": True}}
    with complete("Hello", **endless):
        wait_until(lambda: server.metric("endpoint_sequences_running"))
        running, waiting = read("sequences_running", "sequences_waiting")
        assert waiting and running + waiting == 30
        used, budget = read("cache_bytes", "cache_budget_bytes")
        assert budget / 2 < used <= budget == 2**30
    wait_until(lambda: server.metric("endpoint_cache_bytes") == 0)


def test_metrics_count_seconds_of_audio(served):
    server = served("whisper_fr")
    before = server.metric("endpoint_audio_seconds_total")
    server.http.post("/", content=SAMPLE.read_bytes())
    added = server.metric("endpoint_audio_seconds_total") - before
    assert added == pytest.approx(len(samples()) / RATE, abs=0.01)

"""Each card's curl and Python examples, run as they are printed, behind each container's rules."""

import json
import re
import subprocess

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError

from endpoint_handlers.project.card_sections import with_sections
from endpoint_handlers.project.folders import Folder
from support.audio import FORMATS, SAMPLE_TEXT, samples
from support.containers import DefaultContainer, HfServe
from support.handlers import ROOT

EXPECTED = {
    "asr_llm": "followed by the pound key",
    "bert_oja_skillless": "LABEL_1",
    "custom_gpt": "seven eight nine ten",
    "whisper_fr": "le seul participant",
    "whisper_vllm": "in this conference",
}


def examples(folder):
    card = with_sections((ROOT / folder / "README.md").read_text(), Folder.read(ROOT / folder))
    assert "<!--" not in card and "hf-serve" in card
    return re.findall(r"```(sh|python)\n(.*?)```", card, re.DOTALL)


@pytest.fixture
def run(monkeypatch, capfd):
    def printed_by(language, code, folder, url):
        monkeypatch.chdir(ROOT / folder)
        monkeypatch.setenv("URL", url)
        monkeypatch.setenv("HF_TOKEN", "any")
        capfd.readouterr()
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            exec(code, {})
        return capfd.readouterr().out

    return printed_by


@pytest.mark.parametrize(
    "folder", sorted(file.parent.name for file in ROOT.glob("*/endpoint.toml"))
)
def test_every_example_works_where_its_card_says(served, run, folder):
    server, in_hf_serve = served(folder), set()
    with DefaultContainer(server) as default, HfServe(server) as hf_serve:
        for language, code in examples(folder):
            assert EXPECTED[folder] in run(language, code, folder, server.url), code
            if "/v1" in code:
                continue
            assert EXPECTED[folder] in run(language, code, folder, default.url), code
            works = EXPECTED[folder] in run(language, code, folder, hf_serve.url)
            assert works == ("Content-Type: audio/" not in code), code
            in_hf_serve |= {language} if works else set()
    assert in_hf_serve == {"sh", "python"}


def test_the_readmes_request_gets_the_reply_that_it_shows(served):
    readme, server = (ROOT / "README.md").read_text(), served("whisper_fr")
    ((request, reply),) = re.findall(r"```sh\n(curl .*)\n```\s+```json\n(.*)", readme)
    request = request.replace("http://127.0.0.1:8000", server.url)
    answer = subprocess.check_output(request, shell=True, cwd=ROOT)
    assert json.loads(answer)["text"] == json.loads(reply)["text"]


def test_inference_client_sends_m4a_only_with_extra_body(served, tmp_path):
    (tmp_path / "call.m4a").write_bytes(FORMATS["m4a-index-last"](samples()))
    with DefaultContainer(served("whisper_fr")) as container:
        transcribe = InferenceClient(container.url).automatic_speech_recognition
        with pytest.raises(BadRequestError, match="not supported"):
            transcribe((tmp_path / "call.m4a").read_bytes())
        reply = transcribe(tmp_path / "call.m4a", extra_body={"return_timestamps": False})
    assert reply.text == SAMPLE_TEXT


def test_inference_client_shows_a_refusal_that_has_a_true_status(served):
    with pytest.raises(BadRequestError, match="temperature must be"):
        InferenceClient(served("custom_gpt").url).text_generation("a", temperature=-1)

import json

import pytest

from support import asr, host
from support.handlers import ROOT

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("asr_host")
    asr.write_language_model(scratch / "smollm3", "smollm3")
    arguments = ("-m", "support.asr_host", scratch)
    done = host.run(host.host_python("asr_llm"), *arguments, cwd=ROOT, PYTHONPATH="tests")
    return json.loads(done.stdout)


def test_group_beam_search_matches_transformers_4_51(report):
    assert report["version"].startswith("4.51.")
    found, expected = zip(*report["llama"], strict=True)
    assert found == expected
    lengths = set(map(len, found))
    assert max(lengths) == 12 and len(lengths) > 3  # some stop by themselves, and some are cut


def test_another_language_model_runs_through_transformers_4(report):
    found, expected = zip(*report["qwen2"], strict=True)
    assert found == expected


def test_smollm3_and_normalize_need_no_newer_transformers(report):
    assert report["smollm3"] == "torch in float32"
    assert report["normalized"] == "The color of London"


def test_the_glm_encoder_asks_for_a_newer_transformers(report):
    assert "glmasr" in report["glm"] and "newer transformers" in report["glm"]


def test_a_bundled_repo_starts_with_no_network(tmp_path):
    repo = host.staged("asr_llm", tmp_path / "repo", "smoke", bundle=True)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    reply = host.answer(repo, host.host_python("asr_llm"), **offline)
    assert reply == {"text": asr.MEMORISED["agent-pass.flac"]}

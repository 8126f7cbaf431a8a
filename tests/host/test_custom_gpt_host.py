"""The training classes, the pickled config, the 8-bit step and chat in the container's versions."""

import json

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from support import gpt, host, llama

pytestmark = pytest.mark.host

_SCRIPT = """
import json, sys, torch
from handler import CustomGPTConfig, EndpointHandler, HuggingFaceGPT

source, out = sys.argv[1:]
HuggingFaceGPT.from_pretrained(source).save_pretrained(out)
config = CustomGPTConfig.from_pretrained(out)
fresh = HuggingFaceGPT(config)
fresh.load_state_dict(HuggingFaceGPT.from_pretrained(out).state_dict())
assert fresh.get_input_embeddings().weight is fresh.get_output_embeddings().weight
request = {"inputs": ["a", "Hello"], "parameters": {"details": True, "temperature": 0}}
logits = fresh(torch.tensor([[1, 2, 3]])).logits.tolist()
print(json.dumps([logits, EndpointHandler(out)(request)]))
"""


def test_a_trainers_checkpoint_loads_saves_and_serves(host_repo, tmp_path):
    model, source, out = gpt.reference(), tmp_path / "model_00005.pt", tmp_path / "saved"
    gpt.save_build_nanogpt(source, gpt.nano_state(model))
    out.mkdir()
    (out / "vocab.json").write_text(json.dumps(gpt.byte_tokenizer().get_vocab()))
    (out / "merges.txt").write_text("#version: 0.2\n")
    python, repo = host.host_python("custom_gpt"), host_repo("custom_gpt")
    done = host.run(python, "-c", _SCRIPT, source, out, cwd=repo, DTYPE="int8")
    logits, replies = json.loads(done.stdout)
    assert (torch.tensor(logits) - model(torch.tensor([[1, 2, 3]])).logits).abs().max() < 1e-4
    for prompt, reply in zip(("a", "Hello"), replies, strict=True):
        start, tokens = gpt.byte_tokenizer().encode(prompt).ids, reply[0]["details"]["tokens"]
        ids = torch.tensor(start + [token["id"] for token in tokens])
        scores = model(ids[None, :-1]).logits[0, len(start) - 1 :, : gpt.TOKENS].log_softmax(-1)
        expected = scores.gather(1, ids[len(start) :, None])[:, 0].tolist()
        assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=0.3)


_CHAT = """
import json, sys
from handler import EndpointHandler

print(json.dumps(EndpointHandler(".")(json.loads(sys.argv[1]))))
"""


def test_a_staged_smollm3_chats_although_transformers_predates_it(tmp_path):
    model = llama.write(tmp_path / "saved", "smollm3")
    repo = host.staged("custom_gpt", tmp_path / "repo", tmp_path / "saved")
    parameters = llama.GREEDY | {"max_new_tokens": 12, "decoder_input_details": True}
    request = json.dumps({"inputs": llama.CONVERSATION, "parameters": parameters})
    done = host.run(host.host_python("custom_gpt"), "-c", _CHAT, request, cwd=repo)
    details = json.loads(done.stdout)[0]["details"]
    prompt = llama.chat_ids(PreTrainedTokenizerFast.from_pretrained(repo), llama.CONVERSATION)
    assert [token["id"] for token in details["prefill"]] == prompt
    llama.assert_follows(model, prompt, details, tolerance=0.4)

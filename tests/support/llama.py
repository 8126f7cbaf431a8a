"""Small random models of the Llama family, with a chat template, as transformers saves them."""

import json

import torch

from support import asr
from support.handlers import make_handler

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TEXT, START_OF_TURN, END_OF_TURN, TOKENS = 256, 257, 258, 261
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où est Paris ? 語"},
    {"role": "assistant", "content": " In France.\n"},
    {"role": "user", "content": "And Rome?"},
]
GREEDY = {"temperature": 0, "num_return_sequences": 1, "details": True}


def write(folder, kind="llama", **changes):
    """Both <|endoftext|> and <|im_end|> end a text, but only generation_config.json says so."""
    model = asr.write_language_model(folder, kind, **changes)
    edit_json(folder / "generation_config.json", eos_token_id=[END_OF_TURN, END_OF_TEXT])
    return model


def edit_json(file, **changes):
    stored = json.loads(file.read_bytes()) if file.exists() else {}
    file.write_text(json.dumps(stored | changes))


def start(folder, dtype="float32", **environment):
    environment |= {"DEVICE": "cpu", "DTYPE": dtype, "RAISE_ERRORS": "1"}
    return make_handler("custom_gpt", folder, **environment)


@torch.inference_mode()
def logprobs(model, tokens, vocabulary=TOKENS):
    """Of the token that follows each of these, [tokens, vocabulary]."""
    return model(torch.tensor([tokens])).logits[0, :, :vocabulary].log_softmax(-1)


def assert_follows(model, prompt, details, tolerance=1e-3, vocabulary=TOKENS):
    """Each new token is transformers' likeliest, to that tolerance, and has its score."""
    new = [token["id"] for token in details["tokens"]]
    expected = logprobs(model, [*prompt, *new[:-1]], vocabulary)[len(prompt) - 1 :]
    chosen = expected[range(len(new)), new]
    found = torch.tensor([token["logprob"] for token in details["tokens"]])
    torch.testing.assert_close(found, chosen, atol=tolerance, rtol=0)
    torch.testing.assert_close(chosen, expected.amax(-1), atol=tolerance, rtol=0)


def chat_ids(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **variables
    )

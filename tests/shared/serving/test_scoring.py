"""GPT-2's log-probabilities, tokenizer and TGI stream, with the clients that people use."""

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError

from shared.completion import Candidate, Token
from shared.serving.completions import _top_logprobs

TEXT = "Le café 🙂 is 日本"


@pytest.fixture
def server(served):
    return served("custom_gpt")


@pytest.fixture
def complete(server):
    create = server.openai().completions.create
    return lambda prompt, **fields: create(prompt=prompt, model="any", **fields)


def test_echo_scores_the_prompt_in_openais_shape(complete):
    reply = complete(TEXT, echo=True, max_tokens=0, logprobs=2)
    (choice,) = reply.choices
    found = choice.logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (TEXT, "length", 0)
    parts = [r" \xe6", r"\x97", r"\xa5", r"\xe6\x9c", r"\xac"]
    assert found.tokens == ["Le", " café", " 🙂", " is", *(f"bytes:{part}" for part in parts)]
    assert found.text_offset == [0, 2, 7, 9, 12, 13, 13, 14, 14]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    rows = zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True)
    assert all(top[token] == logprob and len(top) in (2, 3) for token, logprob, top in [*rows][1:])
    assert complete(TEXT, echo=True, max_tokens=0).choices[0].logprobs is None


def test_part_of_a_character_hides_no_other_token(complete):
    text = "It’s “so”, 日本 日本 — and 🙂 é"
    found = complete(text, echo=True, max_tokens=0, logprobs=20).choices[0].logprobs
    rows = zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True)
    for token, logprob, top in [*rows][1:]:
        assert token and top[token] == logprob
        assert len(top) == 20 or (len(top) == 21 and logprob == min(top.values()))


def test_tokens_with_the_same_text_have_a_key_each():
    twins = tuple(Candidate(number, "A", -float(number), False) for number in (1, 2, 3))
    expected = {r"bytes:\x41": -1, "A": -2, "token_id:3": -3}
    assert _top_logprobs(Token(2, "A", "A", 0, -2.0, False, twins)) == expected
    assert _top_logprobs(Token(9, "A", "A", 0, -9.0, False, twins[:1])) == {
        r"bytes:\x41": -1,
        "A": -9,
    }


def test_new_tokens_follow_the_prompts_offsets_and_stream_alike(complete):
    fields = {"max_tokens": 3, "temperature": 0, "logprobs": 0}
    found = complete("1, 2,", **fields).choices[0].logprobs
    assert (found.tokens, found.text_offset) == ([" 3", ",", " 4"], [5, 7, 8])
    assert [list(top) for top in found.top_logprobs] == [[" 3"], [","], [" 4"]]
    whole = complete("1, 2,", echo=True, **fields).choices[0].logprobs
    chunks = [
        one.choices[0].logprobs for one in complete("1, 2,", echo=True, stream=True, **fields)
    ]
    for name, values in whole.model_dump().items():
        assert [value for chunk in chunks for value in getattr(chunk, name)] == values


def test_logit_bias_takes_the_ids_that_tokenize_gives(server, complete):
    found = server.http.post("/tokenize", json={"prompt": " cat"}).json()
    assert found == {"tokens": [3797], "count": 1, "max_model_len": 1024}
    assert complete("1, 2,", max_tokens=2, logit_bias={"3797": 100}).choices[0].text == " cat cat"
    back = server.http.post("/detokenize", json={"tokens": [3797, 50256]}).json()
    assert back == {"prompt": " cat" + server.http.get("/tokenizer_info").json()["eos_token"]}


@pytest.mark.parametrize(
    ("route", "body"),
    [("/tokenize", {"prompt": [1]}), ("/detokenize", {"tokens": [-1]}), ("/detokenize", {})],
)
def test_the_tokenizer_refuses_by_name(server, route, body):
    reply = server.http.post(route, json=body)
    assert reply.status_code == 400
    assert reply.json()["error"].startswith("prompt" if route == "/tokenize" else "tokens")


@pytest.mark.parametrize("more", [{}, {"stop": [" the", "ing "], "seed": 5}])
def test_inference_client_streams_the_first_sequence(server, more):
    generate = InferenceClient(server.url).text_generation
    fields = {"max_new_tokens": 12, "return_full_text": False, "top_n_tokens": 2} | more
    whole = generate(TEXT, details=True, **fields)
    assert "".join(generate(TEXT, stream=True, **fields)) == whole.generated_text
    events = list(generate(TEXT, stream=True, details=True, **fields))
    assert "".join(event.token.text for event in events) == whole.generated_text
    assert [(event.token.id, event.token.logprob) for event in events] == [
        (token.id, token.logprob) for token in whole.details.tokens
    ]
    assert [event.generated_text for event in events[-1:]] == [whole.generated_text]
    assert all(len(event.top_tokens) == 2 and not event.details for event in events[:-1])
    last, expected = events[-1].details, whole.details
    assert (last.finish_reason, last.seed) == (expected.finish_reason, expected.seed)
    assert (last.generated_tokens, last.input_length) == (len(events), 9)


def test_inference_client_gets_the_prefill_and_hears_a_refusal(server):
    generate = InferenceClient(server.url).text_generation
    reply = generate(TEXT, max_new_tokens=1, details=True, decoder_input_details=True)
    assert "".join(token.text for token in reply.details.prefill) == TEXT
    with pytest.raises(BadRequestError, match="top_p must be"):
        generate(TEXT, stream=True, top_p=9)

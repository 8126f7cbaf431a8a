"""/v1/chat/completions, through stock clients, against SmolLM2 on a real server."""

import openai
import pytest
from huggingface_hub import InferenceClient

from support.llama import SMOLLM2

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
FOLLOW_UP = "And of Italy?"
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def server(served):
    return served("custom_gpt", SMOLLM2)


def create(server, messages=FRANCE, **fields):
    return server.openai().chat.completions.create(model="any", messages=messages, **fields)


def through_openai(server, messages):
    return [
        chunk.choices[0].delta.content for chunk in create(server, messages, stream=True, **GREEDY)
    ]


def through_the_hubs_client(server, messages):
    chunks = InferenceClient(server.url, token="none").chat_completion(
        messages, stream=True, **GREEDY
    )
    return [chunk.choices[0].delta.content for chunk in chunks]


def through_langchain(server, messages):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model="any", **GREEDY)
    return [chunk.content for chunk in model.stream(messages)]


@pytest.mark.parametrize("client", [through_openai, through_the_hubs_client, through_langchain])
def test_a_stock_client_holds_a_streamed_conversation(server, client):
    messages = [*FRANCE]
    for expected in ("Paris", "Rome"):
        pieces = client(server, messages)
        text = "".join(pieces)
        assert len(pieces) > 3 and expected in text
        assert text == create(server, messages, **GREEDY).choices[0].message.content
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": FOLLOW_UP}]


def test_streamed_choices_join_to_the_whole_reply(server):
    fields = {"n": 2, "seed": 1, "max_completion_tokens": 6, "logprobs": True, "top_logprobs": 2}
    story = [{"role": "user", "content": "Tell me a long story."}]
    whole = create(server, story, **fields)
    assert whole.object == "chat.completion" and whole.usage.completion_tokens == 12
    chunks = list(
        create(server, story, stream=True, stream_options={"include_usage": True}, **fields)
    )
    assert {(one.id, one.object) for one in chunks} == {(chunks[0].id, "chat.completion.chunk")}
    assert chunks[-1].usage == whole.usage
    for choice in whole.choices:
        own = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert [one.delta.role for one in own] == [choice.message.role, *[None] * 5]
        assert [one.finish_reason for one in own] == [*[None] * 5, "length"]
        assert "".join(one.delta.content for one in own) == choice.message.content
        assert [t for one in own for t in one.logprobs.content] == choice.logprobs.content
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}


def test_a_reply_ends_with_its_turn_or_at_a_stop_string(server):
    question = [{"role": "user", "content": "Say hello."}]
    (ended,) = create(server, question, temperature=0, logprobs=True).choices
    assert ended.finish_reason == "stop" and ended.logprobs.content[-1].token == "<|im_end|>"
    assert "<|im_end|>" not in ended.message.content
    (stopped,) = create(server, stop=[" Paris"], **GREEDY).choices
    assert stopped.finish_reason == "stop" and "Paris" not in stopped.message.content


def test_part_of_a_character_has_its_bytes(server):
    tokens = server.http.post("/tokenize", json={"prompt": "語"}).json()["tokens"]
    reply = create(server, max_tokens=1, logit_bias={tokens[0]: 100}, logprobs=True)
    content = bytes(reply.choices[0].logprobs.content[0].bytes)
    assert len(tokens) > 1 and content and "語".encode().startswith(content)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
        ({"messages": None}, "messages"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_completion_tokens": 0, "max_tokens": 5}, "max_completion_tokens"),
        ({"n": 0}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
    ],
)
def test_a_refusal_names_the_field(server, fields, name):
    with pytest.raises(openai.BadRequestError) as refused:
        create(server, stream=True, **fields)
    assert refused.value.param == name and refused.value.body["message"].startswith(name)


def test_harmless_values_are_accepted_and_the_docs_example_works(server):
    harmless = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    assert create(server, max_tokens=1, **harmless).usage.completion_tokens == 1
    route = server.http.get("/openapi.json").json()["paths"]["/v1/chat/completions"]["post"]
    example = route["requestBody"]["content"]["application/json"]["example"]
    assert create(server, **example, max_tokens=1).choices[0].message.role == "assistant"


def test_a_conversation_past_the_context_is_too_large(server):
    with pytest.raises(openai.APIStatusError, match=r"messages gives a prompt of .*8,192") as error:
        create(server, [{"role": "user", "content": "1 " * 5000}])
    assert error.value.status_code == 413


def test_weights_with_no_template_say_so(served):
    gpt2 = served("custom_gpt")
    with pytest.raises(openai.BadRequestError, match=r"no chat template.*/v1/completions"):
        create(gpt2)
    assert "/v1/chat/completions" not in gpt2.http.get("/openapi.json").json()["paths"]

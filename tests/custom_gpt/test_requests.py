"""Replies, refusals and streaming."""

import copy
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from huggingface_hub import InferenceClient

from shared.errors import RequestError, TooLargeError
from support import gpt
from support.gpt import ask, byte_tokenizer, texts, token_ids
from support.handlers import handler_module, make_handler


def test_the_default_request(tiny):
    data = {"inputs": "Hello", "parameters": {"generate_kwargs": {"seed": "42"}, "top_k": None}}
    before = copy.deepcopy(data)
    reply = tiny(data)
    assert data == before
    assert reply == tiny({"inputs": "Hello"}) != ask(tiny, "Hello", seed=1)
    assert [list(one) for one in reply] == [["generated_text"]] * 4
    assert len(set(texts(reply))) == 4
    assert texts(reply) == [
        "Hello" + text for text in texts(ask(tiny, "Hello", return_full_text="False"))
    ]


@pytest.mark.parametrize(
    ("prompt", "limits", "new"),
    [
        (5, {}, 27),
        (31, {}, 1),
        (32, {}, 32),
        (200, {}, 32),
        (5, {"max_length": 6}, 1),
        (5, {"max_length": 3, "max_new_tokens": "7"}, 7),
    ],
)
def test_lengths(tiny, prompt, limits, new):
    reply = ask(tiny, "x" * prompt, num_return_sequences=1, ignore_eos=True, details=True, **limits)
    assert len(token_ids(reply)[0]) == reply[0]["details"]["generated_tokens"] == new
    assert texts(reply)[0].startswith("x" * prompt)


@pytest.mark.parametrize("data", [{}, {"inputs": ""}, {"inputs": None}, {"inputs": []}])
def test_no_prompt(tiny, data):
    assert tiny(data) == [{"error": "Input prompt is missing"}]


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        (5, {}, "inputs must be"),
        ({"text": "a"}, {}, "inputs must be"),
        (["a", ""], {}, "Input prompt is missing at index 1"),
        ([[1, 257]], {}, "between 0 and 256"),
        ([[True]], {}, "between 0 and 256"),
        (["a"] * 1025, {}, "1,025 prompts, and the limit is 1,024"),
        (["a" * 2_000_001] * 2, {}, "the limit is 4,000,000"),
        (["a"] * 99, {"max_new_tokens": 8000}, "the limit is 1,000,000"),
        ("abc", {"max_length": 3}, "no room after a prompt of 3 tokens"),
        ("a", {"max_length": 9000}, "the limit is 8,192"),
        ("a", {"max_new_tokens": 0, "return_full_text": False}, "max_new_tokens must be"),
        ("a", {"num_return_sequences": 65}, "between 1 and 64"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": "nan"}, "temperature must be"),
        ("a", {"top_k": 1.5}, "top_k must be"),
        ("a", {"top_p": 2}, "top_p must be"),
        ("a", {"seed": 2**64}, "seed must be"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty must be"),
        ("a", {"presence_penalty": 3}, "presence_penalty must be"),
        ("a", {"stop": [["a"]]}, "stop must be"),
        ("a", {"stop": ["a"] * 33}, "stop must be"),
        ("a", {"do_sample": "maybe"}, "do_sample must be"),
    ],
)
def test_refusals(tiny, inputs, parameters, message):
    (reply,) = ask(tiny, inputs, **parameters)
    assert message in reply["error"]


def test_settings(tiny_folder):
    environment = {"RAISE_ERRORS": "1", "STRICT_PARAMETERS": "1", "MAX_PROMPTS": "2"}
    handler = make_handler("custom_gpt", tiny_folder, **environment)
    with pytest.raises(RequestError, match="'top_q'"):
        ask(handler, "a", top_q=1)
    with pytest.raises(TooLargeError):
        ask(handler, ["a"] * 3)


def test_the_device_argument_beats_the_environment(tiny_folder, monkeypatch, logged):
    monkeypatch.setenv("DEVICE", "cuda:99")
    handler = handler_module("custom_gpt").EndpointHandler(model_dir=str(tiny_folder), device="cpu")
    assert len(texts(ask(handler, "private words \ud800", unknown=1))) == 4
    assert any("on cpu" in line for line in logged)
    assert not any("private" in line for line in logged)


def gather(completion):
    pieces = defaultdict(list)
    for piece in completion:
        pieces[piece.prompt_index, piece.sequence_index].append(piece)
    for own in pieces.values():
        assert [bool(piece.finish_reason) for piece in own] == [False] * (len(own) - 1) + [True]
    return [pieces[key] for key in sorted(pieces)]


def joined(sequences):
    return ["".join(piece.text for piece in pieces) for pieces in sequences]


@pytest.mark.parametrize("full", [True, False])
def test_streamed_pieces_join_to_the_reply(tiny, full):
    parameters = {"max_new_tokens": 40, "stop": ["e", "zz"], "return_full_text": full}
    completion = tiny.complete(["Hé", byte_tokenizer().encode("a").ids], parameters)
    assert (completion.prompt_tokens, completion.sequences) == ((3, 1), 4)
    sequences = gather(completion)
    reply = [one for many in ask(tiny, ["Hé", "a"], details=True, **parameters) for one in many]
    assert joined(sequences) == texts(reply)
    assert [(own[-1].finish_reason, own[-1].generated_tokens) for own in sequences] == [
        (one["details"]["finish_reason"], one["details"]["generated_tokens"]) for one in reply
    ]


def test_complete_refuses_at_once(tiny):
    with pytest.raises(RequestError, match="top_p"):
        tiny.complete(["a"], {"top_p": 9})
    with pytest.raises(RequestError, match="inputs"):
        tiny.complete("abc", None)


def test_cancelling_from_another_thread_ends_the_stream_and_the_work(tiny):
    completion = tiny.complete(["a"], {"max_new_tokens": 8000, "ignore_eos": True})
    pieces = iter(completion)
    next(piece for piece in pieces if piece.generated_tokens)
    threading.Thread(target=completion.cancel).start()
    assert not any(piece.finish_reason for piece in pieces)
    ask(tiny, "a")
    assert not gpt.engine_of(tiny).scheduler.running


def failing_step(handler, failures):
    decoder = gpt.engine_of(handler).model.decoder.torch_decoder
    step, calls = decoder.step, iter(range(10**6))

    def flaky(*arguments):
        if next(calls) in failures:
            raise MemoryError("out of memory")
        return step(*arguments)

    return mock.patch.object(decoder, "step", flaky)


def test_a_failed_batch_resumes_without_repeating_streamed_text(tiny):
    expected = joined(gather(tiny.complete(["a", "bc"], {})))
    with failing_step(tiny, {6}):
        assert joined(gather(tiny.complete(["a", "bc"], {}))) == expected


def test_a_failed_request_leaves_the_next_unaffected(tiny):
    expected = ask(tiny, "a")
    with failing_step(tiny, {3, 4}):
        assert ask(tiny, "a") == [{"error": "out of memory"}]
        with pytest.raises(MemoryError):
            list(tiny.complete(["a"], {}))
    assert ask(tiny, "a") == expected


def test_inference_client_reads_the_reply(tiny):
    class Container(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = tiny(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply, allow_nan=False).encode())

    parameters = {"max_new_tokens": 9, "seed": 3, "top_p": 0.9, "stop": ["\n"], "do_sample": True}
    (expected, *_) = ask(tiny, "Hello", details=True, **parameters)
    with HTTPServer(("127.0.0.1", 0), Container) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            client = InferenceClient(f"http://127.0.0.1:{server.server_port}", token="none")
            assert client.text_generation("Hello", **parameters) == expected["generated_text"]
            details = client.text_generation("Hello", details=True, **parameters).details
        finally:
            server.shutdown()
    assert [token.id for token in details.tokens] == token_ids([expected])[0]

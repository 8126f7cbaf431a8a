"""What the handler takes, returns and refuses."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from advert_classifier import packed
from advert_classifier import tokens as tokenizing
from huggingface_hub import InferenceClient
from numpy.testing import assert_allclose

from shared.errors import RequestError, TooLargeError
from shared.serving.json_writer import json_pieces
from support.classifier import (
    SENTENCES,
    changed_copy,
    reference,
    reference_logits,
    scores,
    start,
    tiny,
)


@pytest.fixture(scope="module")
def handler():
    return start(tiny())


@pytest.fixture
def batches(monkeypatch):
    """The batches that reach the model."""
    seen, run = [], packed.PackedModel.__call__
    monkeypatch.setattr(
        packed.PackedModel, "__call__", lambda self, b: seen.append(b) or run(self, b)
    )
    return seen


def labels(reply):
    return [entry["label"] for entry in reply[0]]


@pytest.mark.parametrize(
    "data",
    [
        {"inputs": "Apply now"},
        {"input": "Apply now"},
        {"inputs": ["Apply now"], "parameters": None},
        {"inputs": {"text": "Apply now", "text_pair": None}, "parameters": {"top_k": None}},
    ],
)
def test_the_reply_is_always_nested_and_in_label_order(handler, data):
    before = copy.deepcopy(data)
    reply = handler(data)
    assert data == before and json.loads(json.dumps(reply)) == reply
    assert len(reply) == 1 and labels(reply) == ["LABEL_0", "LABEL_1", "LABEL_2"]
    got = [entry["score"] for entry in reply[0]]
    assert got == [round(score, 6) for score in got]
    assert_allclose([got], reference(tiny(), ["Apply now"]), atol=1e-5)


def test_label_names_are_off_unless_asked_for(tmp_path):
    names = {"0": "other", "1": "skill", "2": "perk"}
    weights = changed_copy(tiny(), tmp_path, id2label=names, label2id=None)
    plain, named = start(weights), start(weights, LABEL_NAMES="1")
    assert labels(plain({"inputs": "a"}))[1] == "LABEL_1"
    assert labels(plain({"inputs": "a", "parameters": {"label_names": "True"}}))[1] == "skill"
    assert labels(named({"inputs": "a"})) == list(names.values())
    assert labels(named({"inputs": "a", "parameters": {"label_names": False}}))[1] == "LABEL_1"


@pytest.mark.parametrize("top_k", [1, "2", 50])
def test_top_k_sorts(handler, top_k):
    whole = handler({"inputs": SENTENCES})
    best = [sorted(row, key=lambda entry: -entry["score"])[: int(top_k)] for row in whole]
    assert handler({"inputs": SENTENCES, "parameters": {"top_k": top_k}}) == best


@pytest.mark.parametrize(
    ("changes", "asked", "function"),
    [
        ({"problem_type": "multi_label_classification"}, None, torch.sigmoid),
        ({"num_labels": 1}, "default", torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, None, torch.clone),
        ({}, "SIGMOID", torch.sigmoid),
        ({"problem_type": "multi_label_classification"}, "softmax", lambda x: x.softmax(-1)),
    ],
)
def test_the_head_or_the_request_chooses_the_function(changes, asked, function):
    weights = tiny(**changes)
    got = scores(start(weights, DTYPE="int8"), SENTENCES, function_to_apply=asked)
    assert_allclose(got, function(reference_logits(weights, SENTENCES)), atol=0.005)


def test_an_empty_list_gives_an_empty_list(handler):
    assert handler({"inputs": []}) == []
    assert handler({"inputs": [], "parameters": {"split_sentences": True}}) == []


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta"])
def test_odd_texts_are_scored(kind):
    huge = "Python and SQL. " * 625_000
    texts = ["", " ", "😀", "a\0b", "a\ud800b", huge, {"text": "\udfff", "text_pair": huge}]
    plain = [*texts[:4], "a?b", huge[:4000], {"text": "?", "text_pair": huge[:4000]}]
    found = scores(start(tiny(kind)), texts, max_length=128)
    assert_allclose(found, reference(tiny(kind), plain, 128), atol=1e-4)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "Missing 'inputs'"),
        ([], "must be an object"),
        ({"inputs": 3}, "inputs must be a string"),
        ({"inputs": ["a", 3.5]}, r"inputs\[1\] must be a string .* got float"),
        ({"inputs": ["a", "b", None]}, r"inputs\[2\] must be a string .* got null"),
        ({"inputs": [["a", "b"]]}, r"inputs\[0\] must be .*text_pair"),
        ({"inputs": [{"text_pair": "b"}]}, r"inputs\[0\].text must be a string"),
        ({"inputs": [{"text": "a", "text_pair": 1}]}, r"inputs\[0\].text_pair must be"),
        ({"inputs": [{"text": "a", "pair": "b"}]}, r"inputs\[0\] must be an object with only"),
        ({"inputs": "a", "parameters": {"top_k": 0}}, "top_k must be"),
        ({"inputs": "a", "parameters": {"function_to_apply": "tanh"}}, "softmax, sigmoid, none"),
        (
            {"inputs": [{"text": "a", "text_pair": "b"}], "parameters": {"split_sentences": 1}},
            "is a pair",
        ),
        ({"inputs": "a", "parameters": {"html": True}}, "html needs split_sentences"),
        (
            {"inputs": "a", "parameters": {"candidate_labels": ["b"]}},
            "candidate_labels is for zero",
        ),
        ({"inputs": "a", "parameters": {"multi_label": False}}, "scores its own fixed labels"),
    ],
)
def test_refusals_name_the_fault(handler, data, message):
    with pytest.raises(RequestError, match=message):
        handler(data)


def test_unknown_parameters_warn_or_are_refused(handler, logged):
    data = {"inputs": "A private sentence", "parameters": {"topk": 1}}
    assert len(handler(data)[0]) == 3
    assert "topk" in logged[-1] and "private" not in "".join(logged)
    with pytest.raises(RequestError, match="topk"):
        start(tiny(), STRICT_PARAMETERS="1")(data)


def test_limits_are_checked_before_tokenizing(handler, monkeypatch):
    small = start(tiny(), MAX_TEXTS="2", MAX_CHARACTERS="10", MAX_SENTENCES="3")
    assert len(small({"inputs": ["12345", "67890"]})) == 2
    assert len(small({"inputs": "a\nb\nc", "parameters": {"split_sentences": True}})[0]) == 3
    monkeypatch.delattr(tokenizing.ClassifierTokenizer, "encode")
    for one, data, message in (
        (handler, {"inputs": ["a"] * 100_001}, "100,000 texts"),
        (handler, {"inputs": ["a" * 1000] * 50_001}, "50,000,000 characters"),
        (small, {"inputs": ["a"] * 3}, "MAX_TEXTS"),
        (small, {"inputs": {"text": "12345", "text_pair": "678901"}}, "MAX_CHARACTERS"),
        (small, {"inputs": ["a\nb"] * 2, "parameters": {"split_sentences": True}}, "MAX_SENT"),
    ):
        with pytest.raises(TooLargeError, match=message):
            one(data)


def test_texts_with_the_same_tokens_are_computed_once(handler, batches):
    reply = handler({"inputs": ["Apply now", "SQL", "APPLY  NOW", "Apply now"]})
    assert [len(batch) for batch in batches] == [2]
    assert reply[0] == reply[2] == reply[3] != reply[1]
    assert reply[0] is not reply[3]


def test_waiting_requests_share_a_batch(handler, batches, monkeypatch):
    queued, submit = threading.Semaphore(0), handler._worker.submit
    run = packed.PackedModel.__call__

    def submit_and_tell(items, owner):
        futures = submit(items, owner)
        queued.release()
        return futures

    def run_once_all_are_queued(model, batch):
        assert batches or all(queued.acquire(timeout=20) for _ in range(8))
        return run(model, batch)

    monkeypatch.setattr(handler._worker, "submit", submit_and_tell)
    monkeypatch.setattr(packed.PackedModel, "__call__", run_once_all_are_queued)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(handler, [{"inputs": str(number)} for number in range(8)]))
    assert len(batches) <= 2 and sum(map(len, batches)) == 8


def test_a_failed_request_leaves_the_next_unaffected(handler, monkeypatch):
    before = handler({"inputs": SENTENCES})
    with monkeypatch.context() as patch, pytest.raises(ArithmeticError, match="DTYPE=float32"):
        forward = packed.PackedModel.forward
        patch.setattr(packed.PackedModel, "forward", lambda *given: forward(*given) * torch.inf)
        handler({"inputs": SENTENCES})
    assert handler.alive and handler({"inputs": SENTENCES}) == before


def test_split_sentences_scores_each_sentence_of_each_advert(handler):
    adverts = ["Needs:\n• SQL 😀. Apply now!", " \n", "SQL \ud800"]
    reply = handler({"inputs": adverts, "parameters": {"split_sentences": "true", "top_k": 1}})
    assert [[(s["text"], s["start"], s["end"]) for s in advert] for advert in reply] == [
        [("Needs:", 0, 6), ("SQL 😀.", 9, 15), ("Apply now!", 16, 26)],
        [],
        [("SQL ?", 0, 5)],
    ]
    json.dumps(reply, ensure_ascii=False).encode()
    sentences = [sentence for advert in reply for sentence in advert]
    alone = handler({"inputs": [s["text"] for s in sentences], "parameters": {"top_k": 1}})
    assert [sentence["scores"] for sentence in sentences] == alone


def test_html_offsets_count_in_the_plain_text_that_the_reply_gives(handler):
    parameters = {"split_sentences": True, "html": True}
    data = {"inputs": ["<h1>Needs</h1><li>SQL &amp; Go", "<p></p>"], "parameters": parameters}
    plain = "Needs\n\nSQL & Go"
    (sentences,) = handler({"inputs": plain, "parameters": {"split_sentences": True}})
    assert handler(data) == [{"text": plain, "sentences": sentences}, {"text": "", "sentences": []}]
    assert json.loads("".join(json_pieces(handler.lazy_reply(data)))) == handler(data)
    with pytest.raises(TooLargeError, match="MAX_HTML_CHARACTERS"):
        handler(data | {"inputs": "a" * 2_000_001})


def test_inference_client_reads_the_reply(handler):
    class Container(BaseHTTPRequestHandler):
        def do_POST(self):
            data = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(handler(data)).encode())

    with HTTPServer(("127.0.0.1", 0), Container) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = InferenceClient(f"http://127.0.0.1:{server.server_port}", token="unused")
        answer = client.text_classification("Apply now", top_k=2, function_to_apply="softmax")
    expected = handler({"inputs": "Apply now", "parameters": {"top_k": 2}})[0]
    assert [{"label": one.label, "score": one.score} for one in answer] == expected

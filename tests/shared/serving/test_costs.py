"""No body makes the server take much memory, or holds the GIL for long while /health waits."""

import functools
import json
import random
import shutil
import sys
from contextlib import ExitStack

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench.costly_bodies import (
    FORM_ROUTES,
    FORMS,
    HOLE,
    MEGABYTE,
    SHAPES,
    SPLIT,
    TEMPLATES,
    filled,
    form_body,
    list_of,
    string_of,
)
from bench.costs import measure
from support import classifier, gpt
from support.audio import SAMPLE_TEXT, samples
from support.server import echo_server, serving


@pytest.fixture(scope="module")
def gpt2_tokenizer():
    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


@pytest.fixture(scope="module")
def small(tmp_path_factory, gpt2_tokenizer):
    """Each folder's server, on a model so small that what is measured is the request."""

    def weights(folder):
        if folder != "custom_gpt":
            return classifier.tiny() if folder == classifier.FOLDER else None
        path = tmp_path_factory.mktemp("gpt")
        gpt.save_bare(path, gpt.nano_state(gpt.reference(vocab_size=50257)), n_head=4)
        shutil.copy(gpt2_tokenizer, path)
        return path

    with ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(serving(name, weights(name))))


def bounded(server, path, body, content_type="application/json", held_bytes=0):
    """The request itself has a budget: its body, or the text or the samples that it holds."""
    cost = measure(server.process.pid, server.url, path, body, content_type)
    print(f"{len(body) / MEGABYTE:.1f} MB to {path}: {cost}"[-1400:])
    assert cost.status in (200, 400, 413), server.log[-3000:]
    assert cost.megabytes < 300 + max(len(body), held_bytes) / MEGABYTE
    assert cost.health_cpu_seconds < 1
    return cost


def test_the_measure_sees_a_held_gil_but_not_a_mere_wait():
    with echo_server() as server:
        held, waited = (
            measure(server.process.pid, server.url, "/", json.dumps(request).encode())
            for request in ({"inputs": "a", "hold_gil": 0.5}, {"inputs": "a", "seconds": 0.5})
        )
    assert held.health_cpu_seconds > 0.25 > waited.health_cpu_seconds


def generated(count, largest, marks=()):
    """Seeded cases for each route. Sizes are spread evenly on a log scale."""
    for (folder, path), templates in TEMPLATES.items():
        draw = random.Random(f"{folder} {path} {largest}")
        for shape in draw.choices(sorted(SHAPES), k=count):
            place, size = draw.randrange(len(templates)), int(largest / 60 ** draw.random())
            case = (folder, path, templates[place], shape, size)
            yield pytest.param(*case, id=f"{folder}{path}-{place}-{shape}-{size}", marks=marks)


@pytest.mark.parametrize(
    ("folder", "path", "template", "shape", "size"),
    [*generated(2, 20 * MEGABYTE), *generated(25, 205 * MEGABYTE, pytest.mark.long)],
)
def test_a_generated_body(small, folder, path, template, shape, size):
    bounded(small(folder), path, filled(template, SHAPES[shape](size)))


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("size", [5, pytest.param(205, marks=pytest.mark.long)])
def test_a_generated_form(small, name, size):
    path = random.Random(f"{name} {size}").choice(FORM_ROUTES)
    cost = bounded(small("whisper_vllm"), path, *form_body(name, size * MEGABYTE))
    assert cost.status == 400


@pytest.mark.parametrize("folder", ["custom_gpt", classifier.FOLDER, "whisper_vllm"])
def test_millions_of_empty_lists_are_refused(small, folder):
    cost = bounded(small(folder), "/", filled({"inputs": HOLE}, list_of("[]")(30 * MEGABYTE)))
    assert cost.status == 413
    assert b"250,000 lists and objects" in cost.ending


@pytest.mark.parametrize("letters", [300_000, pytest.param(4_000_000, marks=pytest.mark.long)])
def test_a_prompt_with_no_word_break_is_counted_exactly(small, gpt2_tokenizer, letters):
    prompt = "".join(random.Random(0).choices("абвгдежзиклмнопрстуя", k=letters))
    body = json.dumps({"prompt": prompt, "max_tokens": 1}, ensure_ascii=False).encode()
    count = len(Tokenizer.from_file(gpt2_tokenizer).encode(prompt))
    cost = bounded(small("custom_gpt"), "/v1/completions", body)
    assert json.loads(cost.ending)["usage"]["prompt_tokens"] == count


@pytest.mark.long
def test_the_longest_list_of_token_ids_is_answered(small):
    body = json.dumps({"prompt": [50_000] * 4_000_000, "max_tokens": 1}).encode()
    cost = bounded(small("custom_gpt"), "/v1/completions", body)
    assert json.loads(cost.ending)["usage"]["prompt_tokens"] == 4_000_000


@pytest.mark.long
def test_a_long_prompt_is_echoed_for_every_sequence(small):
    server, prompt = small("custom_gpt"), "Été 😀 one two. " * 66_000
    request = {"prompt": prompt, "n": 64, "max_tokens": 2, "seed": 1}
    cost = bounded(server, "/v1/completions", json.dumps(request | {"echo": True}).encode())
    assert cost.reply_bytes > 64 * len(prompt)
    request |= {"n": 2, "prompt": prompt[:600_000]}
    plain, echoed = (
        server.http.post("/v1/completions", json=request | {"echo": echo}).json()
        for echo in (False, True)
    )
    assert echoed["usage"] == plain["usage"]
    expected = [one | {"text": request["prompt"] + one["text"]} for one in plain["choices"]]
    assert echoed["choices"] == expected


@pytest.mark.long
def test_the_most_pairs_are_answered(small):
    body = json.dumps({"inputs": [{"text": "[a]", "text_pair": "{b}"}] * 100_000}).encode()
    assert bounded(small(classifier.FOLDER), "/", body).status == 200


@pytest.mark.long
@pytest.mark.parametrize(
    "inputs",
    [
        lambda: "\n".join(f"Line {number} 😀" for number in range(1_000_000)),
        lambda: [f"{number} {'a.' * 240}😀" for number in range(100_000)],
        lambda: "😀" + "a " * 24_999_999,
        lambda: "\ud800" + "\u0301" * 30_000_000,
    ],
    ids=["sentences", "texts", "one sentence", "no tokens"],
)
def test_adverts_at_the_limits_are_answered(small, inputs):
    text = json.dumps({"inputs": inputs(), "parameters": SPLIT}, ensure_ascii=False)
    body = text.encode(errors="backslashreplace")
    cost = bounded(small(classifier.FOLDER), "/", body, held_bytes=sys.getsizeof(text))
    assert cost.status == 200


def test_base64_takes_less_memory_than_its_text(small):
    body = filled({"inputs": HOLE}, string_of("a")(100 * MEGABYTE))
    bounded(small("whisper_vllm"), "/", body[:1000])  # its threads' heaps are not the body's
    assert bounded(small("whisper_vllm"), "/", body).megabytes < 170


def test_speech_as_a_quarter_of_a_million_frames_is_transcribed(small):
    frames = [[sample, sample] for sample in samples().round(4).tolist()] + [[0, 0]] * 250_000
    request = {"inputs": {"raw": frames, "sampling_rate": 16_000}, "parameters": {"language": "fr"}}
    cost = bounded(small("whisper_vllm"), "/", json.dumps(request).encode())
    assert SAMPLE_TEXT.split()[-1] in json.loads(cost.ending)["text"]


@pytest.mark.long
def test_the_largest_array_of_samples_is_answered(small):
    body = filled({"inputs": HOLE}, list_of("0")(205 * MEGABYTE))
    cost = bounded(small("whisper_vllm"), "/", body, held_bytes=4 * body.count(b"0"))
    assert json.loads(cost.ending) == {"text": ""}


def test_endless_headers_are_refused(small):
    header = f"X-Long: {string_of('a')(MEGABYTE).decode()}\r\n"
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(
                small("custom_gpt").send_raw("/", b"{}", headers=header)
            )
            answer = connection.recv(12)
        except ConnectionError:  # it closed while we were still sending
            answer = b""
    assert answer in (b"HTTP/1.1 400", b"")
    assert "Invalid HTTP request" in small("custom_gpt").log

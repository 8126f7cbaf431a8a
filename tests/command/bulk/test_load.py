"""`load`, and both commands' reports in a browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from endpoint_handlers.client.remote import Answer
from endpoint_handlers.probe.latency import Latency
from endpoint_handlers.probe.options import LoadPlan
from endpoint_handlers.probe.steps import LoadStep, best_step, reason_to_stop, run_step
from support.audio import clip_file, samples
from support.bulk import Container, handler_of, numbered
from support.handlers import ROOT
from support.server import serving
from support.toy import read, write

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = """</p></svg><img src=x onerror="document.title='broken'"><b>bold</b>&amp;"""
FEW = ("--max-clients", 2, "--max-requests", 6)


@pytest.fixture
def load(command, tmp_path):
    def call(server, *arguments, **settings):
        with server.serving():
            outcome = command(
                "load", *arguments, "--url", server.url, "--out", "r.json", **settings
            )
        report = tmp_path / "r.json"
        return outcome, report.exists() and json.loads(report.read_text())

    return call


def amounts(report):
    return [step["rate"] * step["seconds"] for step in report["steps"]]


def test_texts_their_cost_and_what_is_said_first(load, lists, tmp_path):
    server = Container(handler_of(lists))
    arguments = (lists, numbered(tmp_path / "a.csv", 10), "--batch", 4, "--price", 0.5, *FEW)
    said = load(server, *arguments, "--dry-run")[0].out
    assert "at most 12 requests (48 texts" in said and not server.requests
    outcome, report = load(server, *arguments)
    assert outcome.out.startswith("This sends") and len(server.requests) == 1 + 12
    assert [step["clients"] for step in report["steps"]] == [1, 2]
    assert amounts(report) == pytest.approx([24, 24])
    assert report["cost"] == pytest.approx(0.5 * 1e6 / report["rate"] / 3600)
    assert "a million texts costs" in outcome.out
    assert "only 10 texts" in load(server, *arguments, "--batch", 11, status=1)[0].err


def test_audio_is_counted_in_seconds(load, tmp_path):
    write(tmp_path, {"in/a.flac": clip_file("en-conf-onlyperson").read_bytes(), "in/b.wav": "no"})
    server = Container(lambda data: {"transcription": "a"}, speech=True)
    outcome, report = load(server, "whisper_fr", "in", "--price", 2, *FEW)
    seconds = len(samples("en-conf-onlyperson")) / 16_000
    assert amounts(report) == pytest.approx([6 * seconds] * 2, rel=0.001)
    assert report["cost"] == pytest.approx(2 / report["rate"])
    assert "b.wav is left out" in outcome.err


@pytest.mark.parametrize(("counts", "unit", "amount"), [(True, "tokens", 48), (False, "texts", 6)])
def test_tokens_are_counted_where_the_endpoint_tells(load, tmp_path, counts, unit, amount):
    def generate(data):
        told = counts and data["parameters"].get("details")
        details = {"details": {"generated_tokens": len(data["inputs"])}} if told else {}
        return [{"generated_text": "a", **details}] * 2

    write(tmp_path, {"a.txt": "one\nthree"})
    server = Container(generate)
    _, report = load(server, "custom_gpt", "a.txt", *FEW)
    assert (report["unit"], amounts(report)) == (unit, pytest.approx([amount] * 2))
    assert not any(request["parameters"] for request in server.requests[3:])


def test_errors_are_counted_and_end_the_climb(load, lists):
    server = Container(handler_of(lists))
    server.before = lambda number, data: number in (8, 9) and 429
    outcome, report = load(server, lists, "--max-requests", 6, "--price", 1)
    assert [step["errors"] for step in report["steps"]] == [{}, {"Not now (HTTP 429)": 2}]
    assert (report["steps"][1]["rate"], report["steps"][1]["latency"]) == (None, None)
    assert ["2", "6", "-", "-", "-", "-", "2", "-"] in map(str.split, outcome.out.splitlines())
    assert report["clients"] == 1 and "requests began to fail" in outcome.out


@pytest.mark.parametrize("model", ["bert_oja_skillless", "custom_gpt"])
def test_no_figure_is_given_when_most_requests_fail(load, tmp_path, model):
    reply = [{"label": "a", "score": 1, "generated_text": "a", "details": {"generated_tokens": 1}}]
    server = Container(lambda data: {"error": "Too long"} if data["inputs"] == "no" else reply)
    write(tmp_path, {"a.txt": "no\n" * 5 + "yes"})
    outcome, report = load(server, model, "a.txt", "--price", 1, *FEW, status=1)
    assert "5 of 6 requests" in outcome.err and "Too long" in outcome.err
    assert outcome.out.split()[-8:] == ["1", "6", "-", "-", "-", "-", "5", "-"] and not report


@pytest.mark.parametrize("model", ["whisper_vllm", "custom_gpt"])
def test_a_classifiers_rate_is_not_priced_as_another_models(load, model):
    server = Container(lambda data: [[{"label": "LABEL_0", "score": 1}]])
    outcome, report = load(server, model, "--price", 1, *FEW, status=1)
    assert f"does not reply as {model} does" in outcome.err and not report


def test_a_server_that_names_another_model_is_not_measured(command, toy, tmp_path):
    folder = shutil.copytree(toy, tmp_path / "copies/whisper_fr")
    with serving(folder, PYTHONPATH=str(ROOT)) as server:
        arguments = ("--url", server.url, *FEW)
        err = command("load", "whisper_vllm", *arguments, status=1).err
        assert "runs whisper_fr, not whisper_vllm" in err
        assert "The endpoint gives" in command("load", toy, *arguments).out


@pytest.mark.parametrize("name", ["compare", "load"])
def test_a_report_backs_up_the_file_that_it_replaces(command, lists, tmp_path, name):
    write(tmp_path, {"a.txt": "one", "out/r.json": "mine", "out/r.html": "mine too"})
    with Container(handler_of(lists)).serving() as server:
        arguments = (name, lists, "a.txt", "--url", server.url, *(FEW if name == "load" else ()))
        arguments += ("--out", "out/r.json", "--out", "out/r.html")
        command(*arguments)
        command(*arguments, "--overwrite")
    backups = {name: text for name, text in read(tmp_path / "out").items() if "~" in name}
    assert backups == {"r.json.~1~": b"mine", "r.html.~1~": b"mine too"}


@pytest.mark.parametrize(
    ("rates", "ends", "best"),
    [([10, 19, 20], False, 4), ([10, 10, 15], False, 4), ([10, 20, 20.5, 19], True, 2)],
)
def test_the_climb_ends_after_two_steps_without_growth(rates, ends, best):
    steps = [LoadStep(2**n, 1, 9, {}, rate, Latency(1, 1)) for n, rate in enumerate(rates)]
    assert (bool(reason_to_stop(steps)), best_step(steps).clients) == (ends, best)


def test_a_steps_figures():
    step = run_step(lambda number: (Answer(number + 1), 1), 4, LoadPlan(60, 4, 100))
    assert (step.requests, step.latency) == (100, Latency(50.5, 95))
    assert LoadPlan(1, 12, 100).clients == [1, 2, 4, 8, 12]


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
def test_both_reports_in_a_browser(command, load, lists, tmp_path):
    write(tmp_path, {"<b>a.txt": MARKUP})
    old, new = Container(lambda data: f"{data['inputs']} end"), Container(lambda data: "end")
    with old.serving(), new.serving():
        sides = ("--url", old.url, "--against", new.url)
        command("compare", lists, "<b>a.txt", *sides, "--out", "compare.html", status=3)
    failing = Container(
        lambda _: {"error": MARKUP} if len(failing.requests) == 15 else {"length": 1}
    )
    load(
        failing, lists, "--max-clients", 4, "--max-requests", 6, "--price", 1, "--out", "load.html"
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, requests = browser.new_page(viewport={"width": 375, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))

        def visit(name):
            page.goto((tmp_path / name).as_uri())
            assert MARKUP in page.inner_text("body") and "lists" in page.title()
            assert page.locator("img, b, script").count() == 0
            assert page.evaluate("() => document.documentElement.scrollWidth") <= 375

        visit("compare.html")
        assert page.inner_text("h2") == "<b>a.txt, line 1"
        assert "".join(page.locator(".old mark").all_inner_texts()).startswith(MARKUP)
        visit("load.html")
        assert page.locator("tbody tr").count() == 3
        assert page.locator("svg circle").count() == 3 * 2
        assert page.locator("svg polyline").first.bounding_box()["width"] > 75
    assert len(requests) == 2

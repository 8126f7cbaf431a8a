import json
import shutil
import subprocess
import sys

import pysubs2
import pytest
from playwright.sync_api import expect, sync_playwright

from support.audio import ENGLISH, clip_file, joined, wav, words
from support.server import serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = """<img src=x onerror="document.title='broken'"><b>it's $(bold)</b>"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=microphone)


@pytest.fixture
def visit(browser):
    """Opens a server's page at phone width, and checks what must hold on every page."""
    page = browser.new_page(viewport={"width": 375, "height": 800})
    faults, requests, hosts = [], [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: requests.append(request.url.removeprefix("blob:")))

    def open_page(server):
        hosts.append(server.url)
        page.goto(f"{server.url}/playground")
        return page

    yield open_page
    assert not faults
    assert all(url.startswith((*hosts, "data:")) for url in requests)
    assert page.locator("main img, main b").count() == 0
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 375
    page.close()


def shown_calls(page, folder):
    """What the page's curl and Python calls print, run as they stand."""
    commands = (
        ["sh", "-c", page.inner_text("#curl")],
        [sys.executable, "-c", page.inner_text("#python")],
    )
    curl, python = (subprocess.check_output(command, cwd=folder, text=True) for command in commands)
    return json.loads(curl), python


def test_speech(served, visit, tmp_path):
    page = visit(served("whisper_vllm"))
    recording, spans = joined(list(ENGLISH), 2)
    file = tmp_path / """<b>it's "a"; b,c.wav"""
    file.write_bytes(wav(recording))
    page.set_input_files("#file", file)
    expect(page.locator("#status")).to_contain_text("Done")
    said = words(" ".join(ENGLISH.values()))
    assert words(" ".join(page.locator(".segment span").all_inner_texts())) == said

    page.locator(".segment").last.click()
    playing = page.evaluate("() => [player.paused, player.currentTime]")
    assert playing == [False, pytest.approx(spans[-1][0], abs=2.5)]
    with page.expect_download() as download:
        page.click("text=Download .srt")
    cues = pysubs2.load(download.value.path())
    assert words(" ".join(cue.plaintext for cue in cues)) == said
    curl, python = shown_calls(page, tmp_path)
    assert words(curl["text"]) == words(python) == said


def test_speech_is_recorded_and_errors_are_in_words(served, visit):
    page = visit(served("whisper_vllm"))
    page.click("#go")
    expect(page.locator("#error")).to_have_text("Choose or record some audio first.")
    page.set_input_files("#file", {"name": "a.wav", "mimeType": "audio/wav", "buffer": b"no" * 99})
    expect(page.locator("#error")).to_contain_text("cannot be decoded as audio")
    page.click("#record")
    expect(page.locator("#record")).to_have_text("Finish recording")
    page.wait_for_timeout(1000)
    page.click("#record")
    expect(page.locator("#status")).to_contain_text("Done")
    expect(page.locator("#file-name")).to_have_text("recording.webm")
    page.fill("#language", "<b>x")
    page.set_input_files("#file", clip_file("en-agent-pass"))
    expect(page.locator("#error")).to_contain_text("language must be one of")


def test_classifier(served, visit, tmp_path):
    page = visit(served("bert_oja_skillless"))
    advert = f"🙂 What a wonderful team!\n• The pay is terrible.\n• {MARKUP}"
    page.fill("#advert", advert)
    page.click("#go")
    expect(page.locator("#status")).to_contain_text("Done")
    assert page.text_content("#result") == advert
    marks = page.locator("mark")
    assert [marks.nth(n).get_attribute("data-score") for n in (0, 1)] == ["1.00", "0.00"]
    page.select_option("#shade", "LABEL_0")
    assert marks.first.get_attribute("data-score") == "0.00"
    curl, python = shown_calls(page, tmp_path)
    assert [sentence["text"] for sentence in curl[0]] == marks.all_text_contents()
    assert "wonderful team" in python


def test_completion_behind_a_key(visit, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "open-sesame")
    with serving("custom_gpt") as server:
        page = visit(server)
        # Counted far enough that the next number wins clearly at any precision.
        prompt = MARKUP + "".join(f" {number}," for number in range(13))
        page.fill("#prompt", prompt)
        for name, value in {"temperature": "0", "max_tokens": "4", "n": "2"}.items():
            page.fill(f"[name={name}]", value)
        page.click("#go")
        expect(page.locator("#error")).to_have_text("The API key is missing or wrong.")
        page.fill("#key", "open-sesame")
        page.click("#go")
        expect(page.locator("#status")).to_contain_text("Done")
        assert page.locator(".sequence").all_text_contents() == [f"{prompt} 13, 14,"] * 2
        curl, python = shown_calls(page, tmp_path)
        assert curl["choices"][0]["text"] == python.rstrip() == " 13, 14,"
        assert "sesame" not in page.inner_text("main")
    page.click("#go")
    expect(page.locator("#error")).to_have_text("The server cannot be reached.")

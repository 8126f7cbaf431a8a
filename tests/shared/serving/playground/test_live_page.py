"""What the page shows during live captions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import soxr
from playwright.sync_api import expect

from support.audio import RATE, joined
from support.pages import assert_accessible, button, done, downloaded, reload
from support.stand_ins import Transcriber, serving_here


@pytest.fixture(scope="module")
def server():
    with serving_here(Transcriber(), "sesame") as server:
        yield server


@pytest.fixture
def page(server, visit):
    page = visit(server)
    page.get_by_label("API key").fill("sesame")
    return page


def test_a_turn_that_fails_is_marked_and_captions_go_on(server, page, monkeypatch):
    decode, finals = server.model._decode, []

    def fail_once(chunk, options):
        if options.segment_times:  # which a partial decoding lacks
            finals.append(chunk)
            if chunk is finals[0]:
                raise ZeroDivisionError
        return decode(chunk, options)

    monkeypatch.setattr(server.model, "_decode", fail_once)
    button(page, "Live captions").click()
    expect(page.locator(".line").first).to_contain_text("This turn failed")
    expect(page.locator(".line").nth(1)).to_contain_text("Take")
    button(page, "Finish captions").click()
    done(page)
    expect(page.locator("#status")).to_contain_text("Turns that failed, and are marked: 1.")
    page.locator(".said").first.fill("Typed.")
    reload(page)
    expect(page.locator(".failure")).to_have_count(1)
    assert downloaded(page, "txt")[1].startswith("Typed. Take")
    assert_accessible(page)


def first_line(command):
    """What a call prints of a sentence that it hears on standard input."""
    heard = soxr.resample(joined(["en-all-circuits-busy-now"], 1.5)[0], RATE, 24_000)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"API_KEY": "sesame", "PATH": path}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        process.stdin.write((heard * 32767).astype("<i2").tobytes())
        process.stdin.close()
        line = process.stdout.readline().decode()
        process.terminate()
    return line


def test_the_options_and_calls_are_those_of_the_session(server, page):
    language = page.get_by_role("combobox", name="Language")
    for_files = page.get_by_label("Label the speakers")
    language.select_option(label="German")
    page.get_by_label("Names and terms").fill("Zoé, it's")
    for_files.check()
    button(page, "Live captions").click()
    expect(page.locator("#status")).to_have_text("Listening…")
    expect(language).to_be_disabled()
    for unused in (for_files, page.get_by_label("Mark unsure words")):
        expect(unused).to_be_hidden()
    shell, python = page.inner_text("#curl"), page.inner_text("#python")
    assert_accessible(page)
    button(page, "Finish captions").click()
    done(page)
    expect(language).to_be_enabled()
    expect(for_files).to_be_checked()
    expect(page.locator("#curl")).to_contain_text("recording.webm")

    listen = shell.partition("| ")[2]  # without the recorder
    for command in (["sh", "-c", listen], [sys.executable, "-c", python]):
        server.model.reset()
        assert "Take" in first_line(command)
        asked = server.model.asked[-1]
        assert (asked.language, asked.keywords, asked.speakers) == ("de", ("Zoé", "it's"), None)

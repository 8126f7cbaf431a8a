"""Nothing that a user types or records on the speech page is lost."""

import io
import json
from dataclasses import replace

import av
import httpx2 as httpx
import pytest
from playwright.sync_api import expect

from support.audio import clip_file
from support.pages import (
    KEY,
    MARKUP,
    assert_accessible,
    button,
    call,
    clipboard,
    confirmed,
    done,
    downloaded,
    lines,
    ready,
    reload,
    saved_work,
    speakers,
    upload,
)
from support.server import wait_until
from support.stand_ins import WHISPER_LIKE, Transcriber, serving_here

CLIP = clip_file("en-agent-pass")
STORED = """async () => {
    const result = (request) => new Promise(end => request.onsuccess = () => end(request.result));
    const [{ name }] = await indexedDB.databases();
    const stores = (await result(indexedDB.open(name))).transaction(["works", "audio"]);
    return Promise.all(["works", "audio"].map(name => result(stores.objectStore(name).getAll())));
}"""


@pytest.fixture(scope="module")
def server():
    with serving_here(Transcriber()) as server:
        yield server


@pytest.fixture
def page(server, visit):
    return visit(server)


def correct_a_call(page):
    """Gives what is then on screen."""
    page.click("text=More options")
    page.get_by_label("Channels").select_option("separate")
    upload(page, call(2))
    done(page)
    page.get_by_label("Name of speaker A").fill("Zoé")
    page.locator(".speaker").nth(1).select_option(label="Zoé")
    page.locator(".speaker").nth(3).select_option(label="New speaker")
    page.get_by_label("Name of speaker C").fill(MARKUP)
    page.locator(".said").nth(1).fill("Corrected.")
    return on_screen(page)


def on_screen(page):
    return list(zip(speakers(page), lines(page), strict=True))


def saved_audio(page):
    with page.expect_download() as download:
        page.click("text=Save the audio")
    return download.value.path().read_bytes()


def test_corrections_survive_a_reload_a_failure_and_a_new_run(server, page):
    corrected = correct_a_call(page)
    server.model.reset()
    reload(page)
    assert on_screen(page) == corrected and not server.model.asked
    page.locator(".time").last.click()
    assert page.evaluate("() => !player.paused")

    page.get_by_label("Number of speakers").fill("3")
    button(page, "Transcribe").click()
    expect(page.locator("#error")).to_contain_text("With “Channels”=separate")
    assert on_screen(page) == corrected

    page.get_by_label("Number of speakers").fill("")
    page.get_by_label("Names and terms").press("Enter")
    done(page)
    assert speakers(page) == ["A", "B"] * 2
    assert_accessible(page)
    button(page, "Undo").click()
    wait_until(lambda: on_screen(page) == corrected)

    upload(page, b"no" * 99, "broken.wav")
    expect(page.locator("#error")).to_contain_text("cannot be decoded")
    reload(page)
    assert saved_work(page) == ["broken.wav", "talk.wav", "talk.wav, corrected"]
    page.click("#saved-title")
    button(page, "Open talk.wav, corrected").click()
    wait_until(lambda: on_screen(page) == corrected)


def test_undo_stops_the_run_that_replaced_the_work(server, page):
    page.set_input_files("#file", CLIP)
    done(page)
    page.fill(".said", "Corrected.")
    server.model.allow(0)
    button(page, "Play a sample").click()
    wait_until(lambda: len(server.model.asked) == 2)
    button(page, "Undo").click()
    wait_until(server.model.futures[-1].cancelled)
    expect(page.locator(".said")).to_have_text("Corrected.")
    expect(page.locator("#file-name")).to_have_text(CLIP.name)


def test_a_lines_speaker_changes_and_text_and_json_need_no_server(visit):
    with serving_here(Transcriber()) as server:
        page = visit(server)
        names, said = zip(*correct_a_call(page), strict=True)
        assert names == ("Zoé", "Zoé", "Zoé", MARKUP)
        assert downloaded(page, "vtt")[1].count("<v Zoé>") == 3
        body = json.loads(downloaded(page, "json")[1]) | {"response_format": "text"}
        rendered = httpx.post(f"{server.url}/render", json=body).text

    text = f"Zoé: {' '.join(said[:3])}\n{MARKUP}: {said[3]}"
    assert downloaded(page, "txt") == ("talk.txt", text) and rendered == text
    button(page, "Copy").click()
    wait_until(lambda: clipboard(page) == text)
    saved = json.loads(downloaded(page, "json")[1])
    assert saved["text"] == " ".join(said)
    assert tuple(segment["speaker"] for segment in saved["segments"]) == names
    assert [word["word"] for word in saved["words"]] == " ".join([said[0], *said[2:]]).split()
    button(page, "Download .srt").click()
    expect(page.locator("#error")).to_contain_text("Subtitles need it")


def test_text_in_a_language_without_spaces_is_joined_without(visit):
    abilities = replace(WHISPER_LIKE, languages=frozenset({"ja", "fr"}))
    with serving_here(Transcriber(abilities, "ja")) as server:
        page = visit(server)
        upload(page, call(2))
        done(page)
    said = ["もしもし。", "はい。", "", "どうぞ。"]
    for line, text in zip(page.locator(".said").all(), said, strict=True):
        line.fill(text)
    assert downloaded(page, "txt")[1] == "".join(said)


def test_captions_and_their_recording_survive_a_reload_and_the_sample(page):
    button(page, "Live captions").click()
    expect(page.locator(".said[role=textbox]")).to_have_count(1)
    first = lines(page)[0]
    reload(page)  # while the microphone is on
    assert lines(page)[0] == first
    recording = saved_audio(page)
    with av.open(io.BytesIO(recording)) as file:
        assert max(frame.time for frame in file.decode(audio=0)) > 1

    button(page, "Play a sample").click()
    done(page)
    button(page, "Undo").click()
    expect(page.locator("#file-name")).to_have_text("recording.webm")
    assert lines(page)[0] == first and saved_audio(page) == recording

    button(page, "Live captions").click()
    expect(page.locator("#status")).to_have_text("Listening…")
    expect(button(page, "Undo")).to_be_disabled()
    button(page, "Finish captions").click()
    done(page)
    button(page, "Undo").click()
    expect(page.locator(".said").first).to_have_text(first)
    assert saved_audio(page) == recording


@pytest.mark.long
def test_two_tabs_that_correct_one_transcript_keep_a_copy_each(server, browser):
    with browser.new_context() as context:
        one, other = context.new_page(), context.new_page()
        one.goto(f"{server.url}/playground")
        ready(one).set_input_files("#file", CLIP)
        done(one)
        other.goto(one.url)
        one.fill(".said", "One.")
        other.fill(".said", "Other.")
        for page, text in ((one, "One."), (other, "Other.")):
            reload(page)
            assert lines(page) == [text]


def test_the_key_is_never_stored_and_the_rest_can_be_deleted(visit):
    with serving_here(Transcriber(), KEY) as locked:
        page = visit(locked)
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("Names and terms").fill("Zoé")
        for name in ("first.flac", "second.flac"):
            upload(page, CLIP.read_bytes(), name)
            done(page)
            page.fill(".said", "Corrected.")
        works, audio = page.evaluate(STORED)
        assert len(works) == len(audio) == 2 and KEY not in str(works)

        page.click("#saved-title")
        button(page, "Delete first.flac, corrected").click()  # and it is not confirmed
        assert len(saved_work(page)) == 2
        confirmed(page, "Delete first.flac, corrected")
        wait_until(lambda: list(map(len, page.evaluate(STORED))) == [1, 1])
        confirmed(page, "Delete all saved work")
        wait_until(lambda: page.evaluate(STORED) == [[], []])
        reload(page)
        assert not (lines(page) or page.get_by_label("Names and terms").input_value())


def test_a_browser_that_cannot_store_says_so_and_can_still_undo(server, browser):
    with browser.new_page() as page:
        page.add_init_script("indexedDB.open = () => { throw new DOMException('Blocked') }")
        page.goto(f"{server.url}/playground")
        ready(page).set_input_files("#file", CLIP)
        done(page)
        page.fill(".said", "Corrected.")
        expect(page.get_by_role("alert")).to_contain_text("could not store")
        button(page, "Transcribe").click()
        button(page, "Undo").click()
        expect(page.locator(".said")).to_have_text("Corrected.")
        warnings = []
        page.on("dialog", lambda dialog: (warnings.append(dialog.type), dialog.accept()))
        reload(page)
        assert warnings == ["beforeunload"]

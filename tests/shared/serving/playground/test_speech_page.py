"""The page's own logic, with a stand-in for the model. Real models: test_real_models.py."""

import json
import re

import httpx2 as httpx
import pysubs2
import pytest
from playwright.sync_api import expect

from shared.speech.engine import Abilities
from support.audio import ENGLISH, SAMPLE, clip_file, encode, joined, samples, silence, wav, words
from support.handlers import ROOT
from support.pages import (
    KEY,
    MARKUP,
    assert_accessible,
    button,
    call,
    clipboard,
    done,
    downloaded,
    lines,
    run_curl,
    settle,
    shows_its_end,
    speakers,
    upload,
)
from support.server import wait_until
from support.stand_ins import UNSURE, Transcriber, serving_here

CLIP = clip_file("en-agent-pass")
COUNT_MICROPHONES = """() => {
    const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    window.tracks = [];
    navigator.mediaDevices.getUserMedia = async (wanted) => {
        await window.permission;
        const stream = await open(wanted);
        tracks.push(...stream.getTracks());
        return stream;
    };
}"""


@pytest.fixture(scope="module")
def server():
    with serving_here(Transcriber()) as server:
        yield server


@pytest.fixture(scope="module")
def locked():
    with serving_here(Transcriber(language="fr"), KEY) as server:
        yield server


@pytest.fixture
def page(server, visit):
    page = visit(server)
    page.evaluate(COUNT_MICROPHONES)
    return page


def long_talk(rounds):
    return wav(joined(list(ENGLISH) * rounds, 1)[0], subtype="ULAW")


def cues(page, kind):
    return pysubs2.SSAFile.from_string(downloaded(page, kind)[1], kind)


def microphones(page):
    return page.evaluate("() => tracks.map(track => track.readyState)")


def playing(page):
    return page.evaluate("() => !player.paused")


def test_downloads_are_the_text_on_screen_and_run_no_model(server, page):
    upload(page, long_talk(1), "réunion 3.5.wav")
    done(page)
    page.locator(".said").nth(1).fill("Corrected by hand.")
    page.locator(".said").nth(2).fill("")
    shown = [line for line in lines(page) if line.strip()]
    assert len(shown) == 3 and shown[1] == "Corrected by hand."
    assert downloaded(page, "txt") == ("réunion 3.5.txt", " ".join(shown))
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert clipboard(page) == " ".join(shown)
    assert words(" ".join(cue.text for cue in cues(page, "srt"))) == words(" ".join(shown))
    assert "Corrected by hand." in downloaded(page, "vtt")[1]

    page.click("text=Subtitle layout")
    page.get_by_label("Characters in a line").fill("20")
    page.get_by_label("Lines in a cue").fill("1")
    assert max(len(cue.plaintext) for cue in cues(page, "srt")) <= 20
    page.get_by_label("Shortest cue").fill("5")
    page.get_by_label("Longest cue").fill("2")
    button(page, "Download .srt").click()
    expect(page.locator("#error")).to_have_text(
        "“Shortest cue, in seconds” must be at most “Longest cue, in seconds”, which is 2, got 5.0"
    )
    assert len(server.model.asked) == 1


def test_a_long_run_shows_progress_follows_and_survives_a_download(server, page):
    server.model.allow(2)
    upload(page, long_talk(9))
    box, percent = page.locator("#result"), page.locator("#percent")
    expect(percent).to_have_text(re.compile(r"^[345]\d%"))
    wait_until(lambda: shows_its_end(box))
    expect(button(page, "Stop")).to_be_in_viewport()
    so_far = lines(page)
    assert downloaded(page, "txt")[1] == " ".join(so_far)

    box.evaluate("box => box.scrollTop = 30")
    server.model.allow(1)
    wait_until(lambda: len(lines(page)) > len(so_far))
    settle(page)
    assert box.evaluate("box => box.scrollTop") == 30
    box.evaluate("box => box.scrollTop = box.scrollHeight")
    server.model.allow()
    done(page)
    wait_until(lambda: shows_its_end(box))
    assert len(lines(page)) == 36


def test_only_a_verbose_stream_has_progress_and_it_ends_with_the_whole_reply(server):
    def post(**fields):
        server.model.reset()
        url = f"{server.url}/v1/audio/transcriptions"
        return httpx.post(url, files={"file": long_talk(3)}, data=fields, timeout=60)

    def events(**fields):
        *blocks, _ = post(stream=True, **fields).text.strip().split("\n\n")
        return [json.loads(block.removeprefix("data: ")) for block in blocks]

    verbose = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    (*parts, last), whole = events(**verbose), post(**verbose).json()
    assert last == {"type": "transcript.text.done", **whole}
    deltas = [event for event in parts if "delta" in event]
    assert [delta["segment"] for delta in deltas] == whole["segments"]
    assert [word for delta in deltas for word in delta["words"]] == whole["words"]
    first, second = (event["progress"] for event in parts if event not in deltas)
    assert 0 < first < second <= 1
    assert all(set(event) == {"type", "delta", "start", "end"} for event in events()[:-1])


def test_a_run_with_speakers_shows_progress_and_can_be_stopped(server, page):
    page.click("text=More options")
    page.get_by_label("Channels").select_option("separate")
    server.model.allow(1)
    upload(page, call())
    expect(page.locator("#percent")).to_have_text("50%")
    button(page, "Stop").click()
    expect(page.locator("#status")).to_have_text("Stopped.")
    wait_until(server.model.futures[-1].cancelled)
    expect(page.locator("#progress")).to_be_hidden()


def test_speakers_are_renamed_and_unsure_words_marked(page):
    page.click("text=More options")
    page.get_by_label("Channels").select_option("separate")
    upload(page, call(2))
    done(page)
    page.get_by_label("Name of speaker A").fill(MARKUP)
    page.get_by_label("Name of speaker B").fill("Zoé")
    assert speakers(page) == [MARKUP, "Zoé"] * 2
    turns = [f"{name}: {line}" for name, line in zip([MARKUP, "Zoé"] * 2, lines(page), strict=True)]
    assert downloaded(page, "txt")[1].splitlines() == turns
    assert "<v Zoé>" in downloaded(page, "vtt")[1]
    marks = page.locator("#result mark")
    assert marks.all_inner_texts() == [UNSURE] * 4
    assert marks.first.get_attribute("title") == "Probability: 20%"

    page.locator(".time").last.click()
    assert playing(page) and page.evaluate("() => player.currentTime") > 8
    page.get_by_label("Mark unsure words").uncheck()
    assert_accessible(page)
    button(page, "Transcribe").click()
    done(page)
    assert lines(page) and not marks.count()


def test_options_reach_the_model_and_the_calls(server, page):
    page.set_input_files("#file", CLIP)
    expect(page.locator("#detected")).to_have_text("Detected: French.")
    page.get_by_role("combobox", name="Language").select_option(label="German")
    expect(page.locator("#stale")).to_be_visible()
    page.get_by_label("Translate into English").check()
    page.get_by_label("Names and terms").fill("Zoé, @it's")
    page.click("text=More options")
    page.get_by_label("Prompt").fill(MARKUP)
    limit = page.get_by_label("Max new tokens")  # which no page names
    assert [limit.get_attribute(name) for name in ("max", "placeholder")] == ["300", "99"]
    limit.fill("7")
    button(page, "Transcribe").click()
    expect(page.locator("#detected")).to_have_text("Language: German, translated into English.")
    done(page)
    expect(page.locator("#stale")).to_be_hidden()
    (asked,) = (options for options in server.model.asked if options.keywords)
    assert (asked.translate, asked.language, asked.keywords) == (True, "de", ("Zoé", "@it's"))
    assert (asked.prompt, asked.max_new_tokens) == (MARKUP, 7)
    server.model.reset()
    run_curl(page, CLIP.parent)
    assert asked in server.model.asked


def test_speakers_and_languages_are_asked_for(server, page):
    page.get_by_label("Label the languages").check()
    page.click("text=More options")
    page.get_by_label("Possible languages").fill("en, fr")
    page.get_by_label("Channels").select_option("separate")  # so that no speaker model is needed
    page.get_by_label("Label the speakers").check()
    with page.expect_response("**/transcriptions"):
        upload(page, call())
    done(page)
    assert server.model.asked[-1].multilingual and server.model.asked[-1].languages == ("en", "fr")
    assert "speakers=true" in page.inner_text("#curl")
    page.get_by_label("Number of speakers").fill("3")
    button(page, "Transcribe").click()
    expect(page.locator("#error")).to_contain_text("leave out the number of speakers")


def test_every_language_has_a_name(visit):
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    codes = frozenset({*LANGUAGES, "urd-script_arabic"})
    with serving_here(Transcriber(Abilities(1, languages=codes))) as server:
        names = visit(server).locator("[name=language] option").all_text_contents()
    assert len(names) == len(codes) + 1 and not codes & set(names)
    assert {"Bashkir", "Tibetan"} < set(names)


def test_a_model_is_offered_only_what_it_can_do(visit):
    with serving_here(Transcriber(Abilities(1))) as plain:
        page = visit(plain)
        assert page.locator("#options label").all_inner_texts() == ["Label the speakers"]
        page.set_input_files("#file", CLIP)
        done(page)
        assert len(cues(page, "srt")) == 1
        expect(page.locator("#detected")).to_be_hidden()


def test_a_dropped_file_shows_its_upload(page):
    network = page.context.new_cdp_session(page)
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 1e5}
    network.send("Network.enable")
    network.send("Network.emulateNetworkConditions", slow)
    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(5e6)], "large.wav"));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }""")
    expect(page.locator("#status")).to_have_text("Uploading…")
    expect(page.locator("#percent")).to_contain_text("%")
    expect(page.locator("#file-name")).to_have_text("large.wav")
    network.send("Network.emulateNetworkConditions", slow | {"uploadThroughput": -1})
    network.detach()


def test_the_same_file_runs_again(page):
    for take in (1, 2):
        page.set_input_files("#file", CLIP)
        expect(page.locator(".said")).to_contain_text(f"Take {take}")
        assert page.input_value("#file") == ""  # a browser reports no change if it still holds it


def test_a_file_that_the_browser_cannot_play_gets_a_note_and_its_transcript(page):
    amr = (ROOT / "tests/data/fr-all-circuits-busy-now.amr").read_bytes()
    video = encode(samples(), "mp4", "ac3", picture="libx264")  # only its picture would play
    for content, playable in ((amr, False), (CLIP.read_bytes(), True), (video, False)):
        upload(page, content)
        done(page)
        wait_until(lambda: page.evaluate("() => !!player.error || player.readyState > 1"))
        expect(page.locator("#unplayable")).to_be_visible(visible=not playable)
        expect(page.locator("#player")).to_be_visible(visible=playable)
        assert lines(page)


def test_errors_are_in_words(page):
    button(page, "Transcribe").click()
    expect(page.locator("#error")).to_have_text("Choose or record some audio first.")
    upload(page, b"no" * 99)
    expect(page.locator("#error")).to_contain_text("cannot be decoded as audio")
    upload(page, wav(silence(1)))
    expect(page.locator("#status")).to_contain_text("No speech was found.")
    page.evaluate("() => { (window.permission = Promise.reject()).catch(() => {}) }")
    button(page, "Record").click()
    expect(page.locator("#error")).to_contain_text("The microphone is not available")
    expect(button(page, "Live captions")).to_be_enabled()


def test_the_sample_plays_and_is_transcribed_with_one_click(page):
    button(page, "Play a sample").click()
    expect(page.locator(".said")).to_have_count(1)
    assert playing(page)
    with page.expect_download() as download:
        page.click("text=Save the audio")
    assert download.value.path().read_bytes() == SAMPLE.read_bytes()
    credit = page.get_by_role("link", name="About the sample").evaluate("link => link.href")
    assert "CC BY-SA" in page.request.get(credit).text()


def test_a_double_click_makes_one_recording_and_releases_the_microphone(server, page):
    page.locator("#record").dblclick(delay=100)
    expect(page.locator("#status")).to_have_text("Recording…")
    page.wait_for_timeout(1500)
    assert microphones(page) == ["live"]
    page.locator("#record").dblclick(delay=100)
    done(page)
    assert microphones(page) == ["ended"]
    assert lines(page) and len(server.model.asked) == 1
    expect(page.locator("#file-name")).to_have_text("recording.webm")


def test_stop_releases_a_microphone_that_is_granted_later(page):
    page.evaluate("() => { window.permission = new Promise(grant => window.grant = grant) }")
    button(page, "Record").click()
    button(page, "Stop").click()
    expect(page.locator("#status")).to_have_text("Stopped.")
    page.evaluate("() => grant()")
    wait_until(lambda: microphones(page) == ["ended"])


def test_live_captions_behind_a_key(locked, visit):
    page = visit(locked)
    page.evaluate(COUNT_MICROPHONES)
    page.get_by_label("API key").fill("wrông")
    button(page, "Live captions").click()
    expect(page.locator("#error")).to_have_text("The API key is missing or wrong.")
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("Label the speakers").check()  # which is for files
    page.get_by_role("combobox", name="Language").select_option(label="German")
    page.locator("#live").dblclick(delay=100)
    expect(page.locator(".said[role=textbox]")).to_have_count(1)
    expect(page.locator(".partial")).to_contain_text("Take")
    button(page, "Stop").click()  # which finishes the open turn
    done(page)
    assert microphones(page) == ["ended"] and not page.locator(".partial").count()
    assert {options.language for options in locked.model.asked} == {"de"}
    first, second = cues(page, "srt")
    assert words(f"{first.text} {second.text}") == words(" ".join(lines(page)))
    assert first.start < 1000 and 2000 < second.start < 4000
    expect(page.locator("#file-name")).to_have_text("recording.webm")


def test_live_captions_say_why_they_are_refused(page):
    page.get_by_label("Translate into English").check()
    button(page, "Live captions").click()
    expect(page.locator("#error")).to_contain_text("translates files, but not live captions")
    page.get_by_label("Translate into English").uncheck()
    page.get_by_role("combobox", name="Language").select_option(label="German")
    page.get_by_label("Label the languages").check()
    button(page, "Live captions").click()
    expect(page.locator("#error")).to_contain_text("Send “Language” or “Label the languages”, not")
    assert microphones(page) == ["ended"]

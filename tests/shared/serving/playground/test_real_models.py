import csv
import io

import pysubs2
import pytest
from playwright.sync_api import expect

from support.audio import ENGLISH, joined, wav, words
from support.pages import (
    MARKUP,
    assert_accessible,
    box,
    button,
    done,
    downloaded,
    ready,
    reload,
    run_curl,
    run_python,
    settle,
)

ADVERT = f'🙂 What a wonderful team!\n• The pay is "terrible", sadly.\n• {MARKUP}\n• =1+1 is bad.'


def test_speech(served, visit, tmp_path):
    page = visit(served("whisper_vllm"))
    file = tmp_path / """<b>it's "a"; b,c.wav"""
    file.write_bytes(wav(joined(list(ENGLISH)[:2], 2)[0]))
    page.get_by_label("Names and terms").fill("circuits")
    page.set_input_files("#file", file)
    done(page)
    shown = " ".join(page.locator(".said").all_inner_texts())
    assert words(shown) == words(" ".join(list(ENGLISH.values())[:2]))
    expect(page.locator("#detected")).to_have_text("Detected: English.")
    cues = pysubs2.SSAFile.from_string(downloaded(page, "srt")[1])
    assert words(" ".join(cue.plaintext for cue in cues)) == words(shown)
    assert run_python(page, tmp_path).strip() == shown


@pytest.mark.long
@pytest.mark.parametrize("folder", ["whisper_fr", "asr_llm"])
def test_a_folders_sample_gives_what_its_calls_give(served, visit, tmp_path, folder):
    page = visit(served(folder))
    button(page, "Play a sample").click()
    expect(page.locator(".said")).to_have_count(1)
    done(page)
    with page.expect_download() as download:
        page.click("text=Save the audio")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    if folder == "whisper_fr":
        page.get_by_label("Translate into English").check()
        button(page, "Transcribe").click()
        expect(page.locator(".said")).to_contain_text("conference")
        done(page)
    shown = page.inner_text(".said")
    assert run_curl(page, tmp_path)["text"] == run_python(page, tmp_path).strip() == shown
    assert_accessible(page)


@pytest.mark.long
def test_live_captions(served, visit):
    page = visit(served("whisper_vllm"))
    page.get_by_role("combobox", name="Language").select_option(label="English")
    button(page, "Live captions").click()
    expect(page.locator("#result")).to_contain_text("only person in this conference")
    button(page, "Finish captions").click()
    done(page)
    assert "only person in this conference" in downloaded(page, "txt")[1]


def test_the_calls_generate_the_text_on_screen(served, visit):
    page = visit(served("custom_gpt"))
    page.fill("#prompt", MARKUP)
    for name, value in {"New tokens": "12", "Temperature": "1.2", "Sequences": "2"}.items():
        page.get_by_role("spinbutton", name=name).fill(value)
    page.click("text=More options")
    page.get_by_label("Top k").fill("40")
    page.get_by_label("Stop at").fill(" the")
    button(page, "Generate").click()
    done(page)
    shown = [text.removeprefix(MARKUP) for text in page.locator(".sequence").all_text_contents()]
    assert [choice["text"] for choice in run_curl(page)["choices"]] == shown
    assert run_python(page) == "".join(f"{text}\n" for text in shown)


@pytest.fixture
def classifier(served, visit):
    return visit(served("bert_oja_skillless"))


def score(page, advert=ADVERT):
    page.fill("#advert", advert)
    button(page, "Score sentences").click()
    done(page)


def test_an_advert_is_marked_by_label_and_threshold(classifier):
    page, marks = classifier, classifier.locator("#result mark")
    score(page)
    assert page.text_content("#result") == ADVERT
    assert page.locator("#label option").all_inner_texts() == ["NEGATIVE", "POSITIVE"]
    assert marks.first.text_content() == "🙂 What a wonderful team!"
    page.select_option("#label", "NEGATIVE")
    assert marks.first.text_content() == 'The pay is "terrible", sadly.'
    page.get_by_role("slider", name="Threshold").fill("0")
    expect(page.locator("#count")).to_contain_text("at least 0 for NEGATIVE: 4 of 4.")
    assert [sentence["text"] for sentence in run_curl(page)[0]] == marks.all_text_contents()
    assert "'POSITIVE'" in run_python(page)

    page.get_by_role("spinbutton", name="Threshold").fill("0.5")
    text = downloaded(page, "csv")[1]
    assert text.startswith("\ufeff")
    header, *rows = csv.reader(io.StringIO(text[1:]))
    assert header == ["text", "start", "end", "NEGATIVE", "POSITIVE", "NEGATIVE >= 0.5"]
    sentences = [ADVERT[int(start) : int(end)] for _, start, end, *_ in rows]
    assert [row[0] for row in rows] == [*sentences[:3], "'=1+1 is bad."]
    assert [(round(float(row[3])), row[5]) for row in rows[:2]] == [(0, "0"), (1, "1")]


def test_scores_are_marked_as_old_until_they_agree_with_the_input(classifier):
    page, stale = classifier, classifier.locator("#stale")
    score(page)
    page.fill("#advert", "Other text.")
    expect(stale).to_be_visible()
    assert_accessible(page)
    page.fill("#advert", ADVERT)
    expect(stale).to_be_hidden()
    page.get_by_label("Real label names").uncheck()
    expect(stale).to_be_visible()
    page.get_by_label("The advert is HTML").check()
    score(page, "<h1>Pay &amp; hours</h1><script>x()</script><ul><li>Short <b>days</b></ul>")
    expect(stale).to_be_hidden()
    assert page.locator(".sentence").all_text_contents() == ["Pay & hours", "Short days"]
    assert page.locator("#label option").all_inner_texts() == ["LABEL_0", "LABEL_1"]


def test_a_long_advert_opens_at_its_start_and_survives_a_failure_and_a_reload(classifier):
    page, result = classifier, classifier.locator("#result")
    score(page, advert := "We offer fruit.\n" * 40)
    settle(page)
    assert result.evaluate("box => box.scrollHeight > box.clientHeight && box.scrollTop === 0")
    expect(page.locator(".sentence").first).to_be_in_viewport()
    page.select_option("#label", "NEGATIVE")
    page.fill("#advert", "Typed since.")
    page.route(lambda url: url.endswith("/"), lambda route: route.abort(), times=1)
    button(page, "Score sentences").click()
    expect(page.locator("#error")).to_have_text("The server cannot be reached.")
    expect(result).to_have_text(advert)
    reload(page)
    expect(result).to_have_text(advert)
    expect(page.locator("#stale")).to_be_visible()
    assert [page.input_value(field) for field in ("#advert", "#label")] == [
        "Typed since.",
        "NEGATIVE",
    ]


def test_a_rounded_score_agrees_with_its_mark(classifier):
    page, sentence = classifier, classifier.locator(".sentence")
    score(page, "What a wonderful team!")
    exact = run_curl(page)[0][0]["scores"][1]["score"]
    assert sentence.get_attribute("data-score") == "1.00" and exact < 1
    for label, threshold, marks in (("POSITIVE", 1, 0), ("NEGATIVE", (1 - exact) / 2, 1)):
        page.select_option("#label", label)
        box(page, "Threshold").fill(f"{threshold:.9f}")
        assert page.locator("#result mark").count() == marks
        assert (float(sentence.get_attribute("data-score")) >= threshold) == marks


def test_pasted_html_gets_a_hint(classifier):
    page, hint = classifier, classifier.get_by_text("This looks like HTML")
    page.fill("#advert", "You know List<String>, and that a < b > c.")
    expect(hint).to_be_hidden()
    page.fill("#advert", "<p>You know SQL.</p>")
    expect(hint).to_be_visible()
    assert_accessible(page)
    page.get_by_label("The advert is HTML").check()
    expect(hint).to_be_hidden()


def test_csv_suits_a_spreadsheet_with_a_decimal_comma(served, browser):
    with browser.new_context(locale="fr-FR") as context:
        page = context.new_page()
        page.goto(f"{served('bert_oja_skillless').url}/playground")
        score(ready(page), "Good; very good.")
        _, row = csv.reader(io.StringIO(downloaded(page, "csv")[1]), delimiter=";")
    assert row[0] == "Good; very good." and row[4].startswith("0,99")

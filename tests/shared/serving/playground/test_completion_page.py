"""The page's own logic, with a stand-in for the model. Real models: test_real_models.py."""

import math

import pytest
from playwright.sync_api import expect

from shared.completion import Candidate, Completion, Piece, Token
from support.pages import (
    DESKTOP,
    KEY,
    MARKUP,
    assert_accessible,
    box,
    button,
    clipboard,
    done,
    reload,
    run_curl,
    saved_work,
    settle,
    shows_its_end,
)
from support.server import wait_until
from support.stand_ins import Writer, serving_here


@pytest.fixture(scope="module")
def server():
    with serving_here(Writer()) as server:
        yield server


@pytest.fixture
def page(server, visit):
    return visit(server)


def generate(page):
    button(page, "Generate").click()
    done(page)
    return page.locator(".sequence").all_text_contents()


def test_each_run_has_a_seed_that_the_calls_repeat(server, page):
    page.fill("#prompt", MARKUP)
    box(page, "New tokens").fill("4")
    page.get_by_role("slider", name="Sequences").fill("2")
    page.click("text=More options")
    page.get_by_label("Stop at").fill(r"\nQ:")
    first, second = generate(page), generate(page)
    assert first != second and len(second) == 2
    assert [MARKUP + choice["text"] for choice in run_curl(page)["choices"]] == second
    assert server.model.asked[-1].stop == "\nQ:"

    box(page, "Seed").fill(str(server.model.asked[0].seed))
    expect(page.get_by_label("New seed for each run")).not_to_be_checked()
    assert generate(page) == first
    for name, call in (("the shell command", "#curl"), ("the Python code", "#python")):
        button(page, f"Copy {name}").click()
        expect(button(page, f"Copy {name}")).to_have_text("Copied")
        assert clipboard(page) == page.text_content(call)


def test_tokens_are_shaded_by_probability(page):
    box(page, "New tokens").fill("4")
    generate(page)
    tokens = page.locator(".token")

    def shades():
        return tokens.evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")

    likely, unlikely, *rest = shades()
    assert likely != unlikely and rest == [likely, unlikely]
    assert all(len(text) == 6 for text in tokens.all_text_contents())
    page.locator(".sequence").press("ArrowRight")
    expect(page.locator("#token")).to_contain_text('90%. Others: "other" 5%')
    page.locator(".sequence").press("ArrowRight")
    expect(page.locator("#token")).to_contain_text("10%. Others")
    tokens.nth(2).hover()
    expect(page.locator("#token")).to_contain_text("90%. Others")
    assert_accessible(page)
    page.get_by_label("Shade the less likely").uncheck()
    assert len(set(shades())) == 1


def test_a_tokens_probability_is_in_view_beside_it(page):
    box(page, "New tokens").fill("30")
    page.get_by_role("slider", name="Sequences").fill("4")
    generate(page)
    token, detail = page.locator(".token").nth(25), page.locator("#token")
    token.evaluate("token => token.scrollIntoView({ block: 'center' })")
    token.click()
    expect(detail).to_contain_text("10%")
    expect(detail).to_be_in_viewport(ratio=0.99)
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    picked = page.locator(".picked").bounding_box()
    assert picked["y"] + picked["height"] <= detail.bounding_box()["y"]


class Speller(Writer):
    """Writes " 🙂!" as a byte-level vocabulary does."""

    def complete(self, prompts, parameters):
        likely, other = math.log(0.9), Candidate(0, r"bytes:\xe2\x80", math.log(0.25), False)
        parts = [(r"bytes: \xf0\x9f", "", 9), (r"bytes:\x99", "", 9), (r"bytes:\x82", " 🙂", 9)]

        def start(emit):
            for name, text, offset in [*parts, ("!", "!", 11)]:
                token = Token(1, name, text, offset, likely, False, (other,))
                emit(Piece(0, 0, text, "length" if text == "!" else None, 1, [token]))
            return [future]

        (future := self._future()).set_result(None)
        return Completion([1], 1, start)


def test_a_character_of_several_tokens_reads_as_one(visit):
    with serving_here(Speller()) as server:
        generate(page := visit(server))
    assert page.locator(".token").all_text_contents() == [" 🙂", "!"]
    page.locator(".sequence").press("ArrowRight")
    expected = '" 🙂" 73%, in 3 tokens. Others: part of a character 25%'
    expect(page.locator("#token")).to_have_text(expected)


def test_a_prompt_and_its_text_survive_a_failure_and_a_reload(server, page):
    page.fill("#prompt", MARKUP)
    box(page, "New tokens").fill("2")
    text = generate(page)
    page.click("text=More options")
    page.get_by_label("Stop at").fill("x" * 100)
    page.route("**/v1/completions", lambda route: route.abort(), times=1)
    button(page, "Generate").click()
    expect(page.locator("#error")).to_be_visible()
    reload(page)
    assert page.locator(".sequence").all_text_contents() == text
    assert page.input_value("#prompt") == MARKUP and len(server.model.asked) == 1
    expect(page.get_by_label("Stop at")).to_be_visible()  # since the next request would carry it
    expect(page.get_by_role("slider", name="New tokens")).to_have_value("2")

    for number in range(10):
        page.fill("#prompt", str(number))
        page.press("[name=seed]", "Enter")
        expect(page.locator(".prompt")).to_have_text(str(number))
        done(page)
    reload(page)
    assert saved_work(page) == list("9876543210")


def test_the_view_follows_until_the_user_scrolls_and_a_run_can_be_stopped(server, page):
    def write(count, percent):
        server.model.allow(count)
        expect(page.locator("#percent")).to_have_text(percent)
        settle(page)

    box(page, "New tokens").fill("100")
    server.model.allow(0)
    button(page, "Generate").click()
    sequence = page.locator(".sequence")
    wait_until(lambda: server.model.asked)
    write(5, "5%")
    write(35, "40%")
    assert shows_its_end(sequence)
    sequence.evaluate("box => { box.scrollTop = 10; scrollTo(0, 20) }")
    write(10, "50%")
    assert sequence.evaluate("box => [box.scrollTop, scrollY]") == [10, 20]
    button(page, "Stop").click()
    expect(page.locator("#status")).to_have_text("Stopped.")
    wait_until(server.model.futures[-1].cancelled)
    assert page.locator(".token").count() == 50


def test_controls_and_calls_agree_after_back(server, page):
    page.set_viewport_size(DESKTOP)
    page.fill("#prompt", "Kept")
    page.get_by_role("slider", name="Temperature").fill("1.5")
    box(page, "Seed").fill("7")
    page.goto(f"{server.url}/openapi.json")
    page.go_back()
    expect(page.locator("#prompt")).to_have_value("Kept")
    expect(box(page, "Temperature")).to_have_value("1.5")
    expect(page.get_by_role("slider", name="Temperature")).to_have_value("1.5")
    for part in ('prompt="Kept"', "temperature=1.5", "seed=7,"):
        expect(page.locator("#python")).to_contain_text(part)


def test_a_value_out_of_range_is_shown_and_not_sent(server, page):
    page.click("text=More options")
    box(page, "Top k").fill("1001")
    page.click("text=More options")
    button(page, "Generate").click()
    expect(box(page, "Top k")).to_be_focused()
    assert not server.model.asked


def test_a_key_may_have_any_letters(visit, monkeypatch):
    monkeypatch.setenv("API_KEY", KEY)
    with serving_here(Writer(), KEY) as locked:
        page = visit(locked)
        for wrong in ("", "clé", "ключ🙂"):
            page.get_by_label("API key").fill(wrong)
            button(page, "Generate").click()
            expect(page.locator("#error")).to_have_text("The API key is missing or wrong.")
        page.get_by_label("API key").fill(f" {KEY} ")
        (text,) = generate(page)
        assert text.endswith(run_curl(page)["choices"][0]["text"])
        assert KEY not in page.inner_text("main")
    button(page, "Generate").click()
    expect(page.locator("#error")).to_have_text("The server cannot be reached.")

"""A conversation in the playground, with SmolLM2."""

import pytest
from playwright.sync_api import expect

from support.llama import SMOLLM2
from support.pages import (
    MARKUP,
    assert_accessible,
    button,
    done,
    reload,
    run_curl,
    run_python,
    saved_work,
)


@pytest.fixture
def page(served, visit):
    page = visit(served("custom_gpt", SMOLLM2))
    page.get_by_role("spinbutton", name="New tokens").fill("12")
    return page


def turns(page):
    return page.locator(".turn .text").all_text_contents()


def send(page, text):
    """The messages that the page sent."""
    page.fill("#message", text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.press("#message", "Enter")
    return [(one["role"], one["content"]) for one in sent.value.post_data_json["messages"]]


def test_each_message_goes_with_the_turns_before_it(page):
    page.fill("#system", "Be brief.")
    send(page, MARKUP)
    done(page)
    sent = send(page, "Why?")
    done(page)
    *earlier, last = turns(page)
    assert earlier[::2] == [MARKUP, "Why?"] and last
    assert sent == [
        ("system", "Be brief."),
        *zip(("user", "assistant", "user"), earlier, strict=True),
    ]
    assert run_curl(page)["choices"][0]["message"]["content"] == last
    assert run_python(page) == f"{last}\n"
    expect(page.locator("#stale")).to_be_hidden()
    assert_accessible(page)

    button(page, "New conversation").click()
    assert turns(page) == []
    assert send(page, "Hello") == [("system", "Be brief."), ("user", "Hello")]


def test_a_conversation_survives_a_reload_and_a_new_one(page):
    page.fill("#system", "Be brief.")
    send(page, "Hello")
    done(page)
    said = turns(page)
    page.route("**/v1/chat/completions", lambda route: None, times=1)  # it gets no answer
    send(page, "Unanswered")
    page.fill("#message", "Half typed")
    reload(page)
    assert turns(page) == said
    assert page.input_value("#message") == "Unanswered\nHalf typed"

    button(page, "New conversation").click()
    expect(page.locator(".turn")).to_have_count(0)
    button(page, "Undo").click()
    expect(page.locator(".turn")).to_have_count(2)
    assert saved_work(page) == ["Hello"]
    assert [text for _, text in send(page, "Why?")] == ["Be brief.", *said, "Why?"]


def test_a_refused_message_comes_back_and_a_stopped_reply_is_kept(page):
    send(page, long := "1 " * 5000)
    expect(page.locator("#error")).to_contain_text("the model's context is 8,192")
    assert turns(page) == [] and page.input_value("#message") == long

    page.get_by_role("spinbutton", name="New tokens").fill("4000")
    page.click("text=More options")
    page.get_by_label("Ignore eos").check()
    send(page, "Tell me a story.")
    expect(page.locator(".turn .text").last).not_to_be_empty()
    button(page, "Stop").click()
    expect(page.locator("#status")).to_have_text("Stopped.")
    begun = turns(page)
    assert [text for _, text in send(page, "Go on.")] == [*begun, "Go on."]

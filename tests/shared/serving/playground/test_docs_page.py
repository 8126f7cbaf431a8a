"""Swagger UI loads from the server alone, and sends each request as it is filled in."""

import pytest
from playwright.sync_api import expect

from support.audio import SAMPLE
from support.host import FOLDERS
from support.pages import DESKTOP, assert_accessible, button
from support.stand_ins import Transcriber, serving_here


@pytest.fixture
def open_docs(browser):
    faults, requests, hosts = [], [], []

    def open_page(server):
        hosts.append(server.url)
        page.goto(f"{server.url}/docs")
        page.locator(".opblock").first.wait_for()
        return page

    with browser.new_page(viewport=DESKTOP) as page:
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda request: requests.append(request.url))
        yield open_page
    assert not faults and all(url.startswith((*hosts, "data:")) for url in requests)


def try_out(page, path):
    block = page.locator(f'.opblock:has([data-path="{path}"])')
    block.locator(".opblock-summary-control").click()
    button(block, "Try it out").click()
    button(block, "Execute").wait_for()
    if (picker := block.locator("[type=file]")).count():
        picker.set_input_files(SAMPLE)
    with page.expect_response(lambda response: response.request.resource_type == "fetch") as reply:
        button(block, "Execute").click()
    status, text = reply.value.status, block.locator(".live-responses-table").inner_text()
    return status, text


def test_a_form_is_sent_as_it_is_filled_in_with_the_key(open_docs):
    with serving_here(Transcriber(), "open-sesame") as server:
        page = open_docs(server)
        button(page, "Authorize").click()
        page.locator(".modal-ux input").fill("open-sesame")
        page.locator(".modal-ux .authorize").click()
        expect(page.locator(".modal-ux")).to_contain_text("Authorized")
        page.locator(".modal-ux .btn-done").click()
        status, text = try_out(page, "/v1/audio/transcriptions")
        assert status == 200 and "Take 1" in text, text
        assert_accessible(page)
        (asked,) = server.model.asked
        assert (asked.prompt, asked.keywords, asked.speakers) == ("", (), None)


@pytest.mark.long
@pytest.mark.parametrize("folder", FOLDERS)
def test_every_route_answers_its_example(served, open_docs, folder):
    server = served(folder)
    page = open_docs(server)
    for path in server.http.get("/openapi.json").json()["paths"]:
        status, text = try_out(page, path)
        assert status == 200 or "cannot translate" in text, (path, text)
        page.locator(".is-open .opblock-summary-control[aria-expanded=true]").click()

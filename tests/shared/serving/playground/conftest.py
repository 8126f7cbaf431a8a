import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.audio import ENGLISH, joined, wav
from support.pages import PHONE, ready

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

expect.set_options(timeout=60_000)


# Not for the session: Playwright's event loop would stop other tests from starting their own.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Its microphone hears the English clips, in a loop."""
    if CHROMIUM is None:
        pytest.skip("needs chromium on the PATH")
    heard = tmp_path_factory.mktemp("microphone") / "heard.wav"
    heard.write_bytes(wav(joined(["en-all-circuits-busy-now", *ENGLISH], 1)[0]))
    microphone = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={heard}",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=microphone)


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for a module's tests, since starting one is most of a test's time."""
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"], locale="en-GB")


@pytest.fixture
def visit(tab):
    """Opens a server's page on a phone with nothing stored, and checks what must always hold."""
    faults, requests, hosts = [], [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda said: "Security Policy" in said.text and faults.append(said.text),
        "request": lambda request: requests.append(request.url.removeprefix("blob:")),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size(PHONE)
    devtools = tab.context.new_cdp_session(tab)

    def open_page(server):
        if model := getattr(server, "model", None):
            model.reset()
        hosts.append(server.url)
        storage = {"origin": server.url, "storageTypes": "indexeddb"}
        tab.goto("about:blank")  # or the last test's page could store its work again
        devtools.send("Storage.clearDataForOrigin", storage)
        tab.goto(f"{server.url}/playground")
        return ready(tab)

    yield open_page
    markup = tab.locator("main img, main b").count()
    too_wide = tab.evaluate("() => document.documentElement.scrollWidth > innerWidth")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.unroute_all()
    devtools.detach()
    tab.evaluate("() => document.getElementById('stop')?.click()")
    assert not (faults or markup or too_wide)
    assert all(url.startswith((*hosts, "data:")) for url in requests)

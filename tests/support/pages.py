"""Steps and checks that the browser tests share."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from support.audio import samples, silence, wav

MARKUP = """<img src=x onerror="document.title='broken'"><b>it's $(bold)</b>"""
PHONE, DESKTOP = {"width": 375, "height": 700}, {"width": 1200, "height": 800}
KEY = "s3/(sésame)=à"

_AA = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa", "best-practice"]


def done(page):
    expect(page.locator("#status")).to_contain_text("Done")
    expect(page.locator("#error")).to_be_hidden()


def ready(page):
    """Wait until the page has shown what the browser had stored."""
    page.locator("#output:not([aria-busy])").wait_for()
    return page


def reload(page):
    page.reload()
    ready(page)


def saved_work(page):
    """The titles, newest first."""
    titles = page.locator("#works li > :first-child")
    return titles.evaluate_all("all => all.map(one => one.firstChild.data)")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def confirmed(page, name):
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, name).click()


def downloaded(page, extension):
    """The file's name and text."""
    with page.expect_download() as download:
        button(page, f"Download .{extension}").click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes().decode()


def clipboard(page):
    return page.evaluate("() => navigator.clipboard.readText()")


def run_curl(page, folder=None):
    command = ["sh", "-c", page.inner_text("#curl")]
    return json.loads(subprocess.check_output(command, cwd=folder))


def run_python(page, folder=None):
    command = [sys.executable, "-c", page.inner_text("#python")]
    return subprocess.check_output(command, cwd=folder, text=True)


def box(page, name):
    return page.get_by_role("spinbutton", name=name)


def upload(page, content, name="talk.wav"):
    page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": content})


def lines(page):
    return page.locator(".line:visible .said").all_inner_texts()


def speakers(page):
    """The name on each line."""
    return page.locator(".speaker option:checked").all_text_contents()


def call(rounds=1):
    """Two channels that speak in turn."""
    clip = np.concatenate([samples("en-all-circuits-busy-now"), silence(1)])
    left = np.tile(np.concatenate([clip, 0 * clip]), rounds)
    return wav(np.stack([left, np.roll(left, len(clip))], 1))


def shows_its_end(box):
    """Whether a box has overflowed, is scrolled to its end, and has that end in the window."""
    return box.evaluate(
        """box => box.scrollTop > 0 && box.scrollHeight - box.scrollTop - box.clientHeight < 2
            && box.getBoundingClientRect().bottom <= innerHeight + 1"""
    )


def settle(page):
    """Wait until the page has drawn what it was going to."""
    page.evaluate("() => new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))")


def assert_accessible(page):
    """WCAG AA in both colour schemes, with every section open."""
    page.evaluate("() => document.querySelectorAll('details').forEach(one => one.open = true)")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        results = Axe().run(page, options={"runOnly": _AA, "resultTypes": ["violations"]})
        assert not results.violations_count, f"{scheme}: {results.generate_report()}"

"""The manual's links lead somewhere, and its `console` and `python` blocks print what they show.

The `sh` blocks that need the Hub, an endpoint or Ray are run beside the tests of those.
"""

import contextlib
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from bench.harness import PEERS_PYTHON
from bench.servers import free_port
from support.handlers import ROOT
from support.server import wait_until
from support.speakers import embedding_model

PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("[!.]*/README.md")], key=str
)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
        if (page.parent / "endpoint.toml").exists():  # a card is published with only its folder
            assert target.resolve().is_relative_to(page.parent), link


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/*.md") if f"({name_of(page)})" not in readme] == []


def commands(page):
    """Each command, with the lines shown after it. A program's are in the next `text` block."""
    blocks = FENCE.findall(page.read_text())
    for (language, block), (following, text) in itertools.pairwise([*blocks, ("", "")]):
        if language == "console":
            for part in re.split(r"^\$ ", block.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
                command, *shown = part.splitlines()
                yield command, [line for line in shown if line.strip() not in ("", "...")]
        elif language == "python" and page.parent.name == "docs":
            yield f"python -c {shlex.quote(block)}", text.splitlines() * (following == "text")


def masked(text):
    """Scores and times differ a little between processors."""
    return " ".join(re.sub(r"-?\d[\d.,]*(e-?\d+)?", "0", text).split())


def answers(port):
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"http://127.0.0.1:{port}/health").is_success


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in PAGES if list(commands(page))], ids=name_of)
def test_a_guide_prints_what_it_shows(page, tmp_path):
    is_outside = "$CHECKOUT" in page.read_text()
    for entry in () if is_outside else ROOT.glob("[!.]*"):
        (tmp_path / entry.name).symlink_to(entry)
    port = free_port()
    path = f"{Path(sys.executable).parent}:{PEERS_PYTHON.parent}:{os.environ['PATH']}"  # lm_eval
    given = {"PATH": path, "COLUMNS": "200", "CHECKOUT": str(ROOT)}
    given["SPEAKER_MODEL"] = embedding_model(tmp_path)
    shell = {"shell": True, "cwd": tmp_path, "env": os.environ | given}
    with contextlib.ExitStack() as stack:
        for command, shown in commands(page):
            command = command.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
            if command.endswith("&"):
                start = f"{command[:-1]} --port {port}"
                server = stack.enter_context(
                    subprocess.Popen(start, start_new_session=True, **shell)
                )
                stack.callback(os.killpg, server.pid, signal.SIGTERM)
                wait_until(lambda server=server: server.poll() is not None or answers(port), 300)
                continue
            done = subprocess.run(command, capture_output=True, text=True, **shell)
            assert done.returncode == 0, f"{command}\n{done.stderr}"
            printed = masked(done.stdout + done.stderr)
            assert [line for line in shown if masked(line) not in printed] == [], printed

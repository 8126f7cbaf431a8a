"""Where the Hub login and a given token go, in each command that takes an address."""

import pytest

from endpoint_handlers.client import remote
from support.audio import clip_file
from support.bulk import Container
from support.toy import write

LOGIN = "the-login-of-this-test"


class Listener(Container):
    """Notes the token of each request, and refuses it or sends it elsewhere."""

    def __init__(self, elsewhere=None):
        super().__init__(None)
        self.elsewhere, self.tokens = elsewhere, []

    def answer(self, path, headers, body):
        self.tokens.append(headers.get("Authorization"))
        if self.elsewhere is None:
            return 401, {"error": "Who is it?"}, {}
        scheme = "ws" if "Upgrade" in headers else "http"
        return 307, {}, {"Location": self.elsewhere.replace("http", scheme) + path}


@pytest.fixture(params=["run", "compare", "load", "listen"])
def arguments(request, lists, tmp_path):
    if request.param == "listen":
        return "listen", clip_file("en-agent-pass")
    return request.param, lists, write(tmp_path, {"a.txt": "one"}) / "a.txt"


def test_the_login_does_not_go_to_a_port_on_this_machine(command, arguments):
    with Listener().serving() as server:
        err = command(*arguments, "--url", server.url, status=1, HF_TOKEN=LOGIN).err
    assert server.tokens == [None]
    assert "Set ENDPOINT_TOKEN" in err


def test_a_token_does_not_follow_a_redirect(command, arguments):
    with Listener().serving() as other, Listener(other.url).serving() as first:
        command(*arguments, "--url", first.url, "--token", "key", status=1, HF_TOKEN=LOGIN)
    assert first.tokens == ["Bearer key"]
    assert not any(other.tokens)


def test_the_old_endpoints_token_does_not_go_to_another_server(command, lists, tmp_path):
    write(tmp_path, {"a.txt": "one"})
    with Container(lambda data: 1).serving() as old, Listener().serving() as new:
        sides = ("--url", old.url, "--against", new.url)
        outcome = command(
            "compare", lists, "a.txt", *sides, status=1, ENDPOINT_TOKEN=LOGIN, HF_TOKEN=LOGIN
        )
    assert new.tokens == [None]
    assert "Set AGAINST_TOKEN" in outcome.err


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("https://a.endpoints.huggingface.cloud", "https://b.endpoints.huggingface.cloud", True),
        ("https://a.endpoints.huggingface.cloud", "http://127.0.0.1:8000", False),
        ("https://example.org/old", "https://example.org/new", True),
        ("https://example.org", "http://example.org", False),
    ],
)
def test_which_two_addresses_would_share_a_token(first, second, shared):
    assert remote.may_share_token(*map(remote.parse_url, (first, second))) == shared

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from endpoint_handlers import cli as command_line
from endpoint_handlers import console
from endpoint_handlers.check import preflight
from endpoint_handlers.hub import deploying
from endpoint_handlers.project import hub_client
from endpoint_handlers.project.scaffold import scaffold
from support.endpoints import Endpoints
from support.hub import READ_TOKEN, WRITE_TOKEN, Hub


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """The stand-in Hub, with this process and its children logged in to it, and an empty cache."""
    home = tmp_path_factory.mktemp("hub")
    with Hub(home) as stand_in:
        settings = {
            "HF_HUB_CACHE": str(home / "cache"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        monkeypatch.setenv("HF_ENDPOINT", stand_in.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, stand_in.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", stand_in.url)
        monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", f"{stand_in.url}/absent")
        # The client's pauses between retries add up to half a minute.
        no_pauses = SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr(_http, "time", no_pauses)
        hub_client.user_name.cache_clear()
        monkeypatch.setattr(console, "_secrets", [])
        yield stand_in


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


@pytest.fixture
def cli(hub, capfd, caplog):
    """Run a command, and check its exit status: `ok=None` takes either."""

    def run(*arguments, ok=True):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            command_line.main([str(argument) for argument in arguments])
        outcome = Outcome(stopped.value.code, *capfd.readouterr())
        assert ok is None or outcome.status == (0 if ok else 1), outcome.output
        for token in (WRITE_TOKEN, READ_TOKEN):
            assert token not in outcome.output + caplog.text
        return outcome

    return run


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """The folder that `new` makes, in the current directory. It starts without torch."""
    monkeypatch.chdir(tmp_path)
    return scaffold("toy", tmp_path)


@pytest.fixture
def no_rehearsal(monkeypatch):
    """For tests of what goes to the Hub, which need not start the handler each time."""
    monkeypatch.setattr(preflight, "rehearse", lambda *arguments, **options: None)


@pytest.fixture
def endpoints(cli, toy, no_rehearsal, monkeypatch):
    """The endpoints API, with the toy published."""
    with Endpoints() as stand_in:
        monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", f"{stand_in.url}/v2")
        monkeypatch.setattr(deploying, "POLL_SECONDS", 0.001)
        cli("publish", "toy")
        yield stand_in

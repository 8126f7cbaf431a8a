import functools
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from endpoint_handlers import cli
from endpoint_handlers.client import remote
from endpoint_handlers.project.scaffold import scaffold
from support.bulk import ears_folder, lists_folder, rows_of


@dataclass
class Outcome:
    out: str
    err: str

    @property
    def rows(self):
        return rows_of(self.out)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """A command, in this process and in an empty folder. It checks the exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))

    def call(*arguments, status=0, **environment):
        capfd.readouterr()
        with mock.patch.dict(os.environ, environment), pytest.raises(SystemExit) as stopped:
            cli.main(list(map(str, arguments)))
        outcome = Outcome(*capfd.readouterr())
        assert stopped.value.code == status, outcome.err
        return outcome

    return call


@pytest.fixture
def run(command):
    return functools.partial(command, "run")


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_BACK_OFF", lambda state: 0.01)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return scaffold("toy", tmp_path_factory.mktemp("models"))


@pytest.fixture
def lists(tmp_path):
    return lists_folder(tmp_path)


@pytest.fixture
def ears(tmp_path):
    return ears_folder(tmp_path)

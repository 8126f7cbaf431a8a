import pytest

from support import host


@pytest.fixture(scope="session")
def host_repo(tmp_path_factory):
    """`host_repo(model)` is that folder staged with its smoke weights, once for all tests."""
    repos = {}

    def repo_of(model):
        if model not in repos:
            repos[model] = host.staged(model, tmp_path_factory.mktemp(model), "smoke")
        return repos[model]

    return repo_of

import pytest

from support.engines import save_gpt


@pytest.fixture(scope="session")
def gpt_folder(tmp_path_factory):
    return save_gpt(tmp_path_factory.mktemp("gpt"))

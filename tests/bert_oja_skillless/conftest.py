import sys

import pytest
from loguru import logger

from support.handlers import ROOT

# Tests import the folder's own modules, which otherwise only its handler.py puts on the path.
sys.path.append(str(ROOT / "bert_oja_skillless"))


@pytest.fixture(autouse=True)
def no_line_on_memory():
    """So that the last line that start-up logs is the one that names the back end."""
    logger.disable("shared.runtime.footprint")
    yield
    logger.enable("shared.runtime.footprint")

import functools
from contextlib import ExitStack

import pytest

from support.server import serving


@pytest.fixture(scope="session")
def served():
    """A folder's server with its smoke weights or those named, started once."""
    with ExitStack() as stack:
        yield functools.cache(lambda *model: stack.enter_context(serving(*model)))

import functools
from contextlib import ExitStack

import pytest

from support.server import serving


@pytest.fixture(scope="session")
def served():
    """A folder's server with its smoke weights, started once."""
    with ExitStack() as stack:
        yield functools.cache(lambda folder: stack.enter_context(serving(folder)))

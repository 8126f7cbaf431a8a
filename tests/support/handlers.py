"""Load the checkout's handlers by path, as a container does."""

import functools
import importlib.util
import os
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def handler_module(folder):
    spec = importlib.util.spec_from_file_location(f"{folder}_handler", ROOT / folder / "handler.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def make_handler(folder, weights, **environment):
    """An EndpointHandler, started with these environment variables."""
    with mock.patch.dict(os.environ, environment):
        return handler_module(folder).EndpointHandler(str(weights))

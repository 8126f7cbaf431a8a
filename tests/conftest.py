import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def logged():
    """The messages logged during a test."""
    from loguru import logger

    messages = []
    sink = logger.add(messages.append, format="{level} {message}", diagnose=False)
    yield messages
    logger.remove(sink)

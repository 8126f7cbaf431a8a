import os
import signal

import pytest
from hypothesis import settings

from shared.telemetry import turn_off_telemetry

turn_off_telemetry()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Under nohup, a child would inherit an ignored SIGHUP, and a test that sends one would never end.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Workers share the cores. A thread pool that is given more than its share spins against the others.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    share = str(max(1, len(os.sched_getaffinity(0)) // workers))
    os.environ.update(THREADS=share, OMP_NUM_THREADS=share)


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


@pytest.fixture(autouse=True)
def no_fallback_on_a_gpu(request):
    """A `gpu` test would pass on plain torch too, so falling back to it fails the test."""
    yield
    if request.node.get_closest_marker("gpu"):
        from shared.stats import fallbacks

        assert not fallbacks

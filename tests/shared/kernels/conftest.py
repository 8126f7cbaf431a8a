import pytest
import torch

from shared.kernels.native import library
from shared.kernels.native.build import INSTRUCTION_SETS


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def instruction_set(request):
    """Each build that this processor can run, on three threads so that work divides unevenly."""
    names, best = [*INSTRUCTION_SETS], library.instruction_set()
    if best is None or names.index(request.param) > names.index(best):
        pytest.skip(f"needs {request.param}")
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(library, "instruction_set", lambda: request.param)
        patch.setattr(library, "_thread_count", lambda: 3)
        yield request.param

"""Each kernel compiles for each card, with the arguments that its function really gives it."""

from unittest import mock

import pytest
import torch

from shared.kernels import fused
from support.kernels import cross_arguments, heads_of, norm_arguments, paged_arguments

pytestmark = pytest.mark.kernels

# Each card's compute capability, and the KiB of shared memory that a block may use.
CARDS = {"T4": (75, 64), "A10G": (86, 99), "L4": (89, 99), "H100": (90, 227)}


def calls(dtype):
    llama = heads_of(16, 4, 128, rotary=True, qk_norm=True)
    yield "add_norm", norm_arguments(1280, dtype)
    yield "add_norm", norm_arguments(8192, dtype, "rms", adds=False, replaces=True)
    yield "paged_attention", paged_arguments(heads_of(20, 20, 64), dtype, [1])
    yield "paged_attention", paged_arguments(llama, dtype, [1])
    yield "cross_attention", cross_arguments(heads_of(20, 20, 64), dtype, 6, [1500])


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_and_fits(card, tmp_path, monkeypatch):
    from triton import JITFunction
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    (capability, kibibytes), built, launch = CARDS[card], [], JITFunction.run
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    driver.get_current_device = lambda: capability  # Triton keeps its kernels by device
    monkeypatch.setattr(jit, "driver", mock.Mock(active=driver))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(kernel, *arguments, warmup, **named):
        """All of a first launch but the launch itself."""
        built.append(launch(kernel, *arguments, warmup=True, **named))

    # Those that a card can be given by default, before and after an overflow.
    for dtype in (torch.float16, torch.float32 if card == "T4" else torch.bfloat16):
        for name, arguments in calls(dtype):
            with mock.patch.object(JITFunction, "run", run):
                fused._triton_kernel(name)(*arguments)
    assert len(built) == 12 and all(one.asm["cubin"] for one in built)
    assert max(one.metadata.shared for one in built) <= kibibytes * 1024

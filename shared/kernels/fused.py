"""Choose each operator's fused form on a GPU, but only once it has agreed with plain torch there.

A warm-up calls every operator that a model uses, so the checks run at start-up.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from shared.kernels import reference, samples, torch_fused
from shared.kernels.operators import Heads, Norm
from shared.runtime.device import Runtime
from shared.stats import report_fallback

# The error of any one row, as a share of its length. Rounding alone gives a tenth of this.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-2}


def agree(found: Tensor, expected: Tensor) -> bool:
    """Row by row, so that one wrong row cannot hide among many."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = _TOLERANCES[expected.dtype]
    found, expected = (one.float().nan_to_num(1e9, 1e9, -1e9) for one in (found, expected))
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _triton_kernel(name: str) -> Callable[..., Any]:
    """Triton comes with a GPU's torch, and may be missing elsewhere."""
    from shared.kernels.triton import cross_attention, norm, paged_attention

    kernels = cross_attention.cross_attention, norm.add_norm, paged_attention.paged_attention
    return next(kernel for kernel in kernels if kernel.__name__ == name)


def _results(function: Callable[..., Any], arguments: samples.Arguments) -> Iterator[Tensor]:
    """What it gives, and then the cache that it may have written."""
    given = function(*arguments)
    yield from given if isinstance(given, tuple) else [given]
    yield from (one for one in arguments if isinstance(one, Tensor) and one.dim() == 4)


def _variant(argument: object) -> Hashable:
    """What a kernel is compiled for."""
    if isinstance(argument, Tensor):
        return argument.dtype
    if isinstance(argument, Heads):
        sizes = argument.count, argument.kv_count, argument.width
        return sizes, argument.rotary, argument.qk_norm is None, argument.window
    if isinstance(argument, Norm):
        return argument.weights[0].shape, argument.kind, argument.replaces_stream
    return None if isinstance(argument, tuple) else argument


class CheckedOperator:
    def __init__(self, name: str, replaced: bool) -> None:
        self.name, self.replaced = name, replaced
        self._chosen: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        variant = tuple(map(_variant, arguments))
        if variant not in self._chosen:
            self._chosen[variant] = self._choose(arguments)
        return self._chosen[variant](*arguments)

    def _choose(self, like: samples.Arguments) -> Callable[..., Any]:
        plain, sample = getattr(reference, self.name), getattr(samples, self.name)
        if self.replaced:
            return plain
        try:
            fused = getattr(torch_fused, self.name, None) or _triton_kernel(self.name)
            if not all(map(agree, _results(fused, sample(*like)), _results(plain, sample(*like)))):
                raise ArithmeticError("its result differs from torch's")
        except Exception as error:
            self.replaced = True
            report_fallback(self.name, f"Plain torch replaces the fused {self.name}: {error}")
            return plain
        return fused


class FusedOperators:
    """Has the functions of `reference`. With `plain`, every one is replaced from the start."""

    def __init__(self, plain: bool) -> None:
        self.add_norm = CheckedOperator("add_norm", plain)
        self.linear_gelu = CheckedOperator("linear_gelu", plain)
        self.packed_attention = CheckedOperator("packed_attention", plain)
        self.paged_attention = CheckedOperator("paged_attention", plain)
        self.cross_attention = CheckedOperator("cross_attention", plain)


@functools.cache
def fused_operators(device: torch.device, setting: str) -> FusedOperators:
    return FusedOperators(plain=setting == "torch")


def kernels_for(runtime: Runtime) -> Any:
    """The fused operators on a GPU, and the plain ones elsewhere."""
    if not runtime.host_bound:
        return reference
    return fused_operators(runtime.device, runtime.settings.gpu_kernels)

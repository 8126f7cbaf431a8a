import pytest
import torch
import torch.nn.functional as F

from shared.kernels import linear
from shared.kernels.linear import (
    Int8Linear,
    PackedLinear,
    PlainLinear,
    in_few_shapes,
    make_linear,
    product,
)
from shared.runtime.device import choose_runtime
from shared.settings import Settings

TOLERANCES = {"float32": 1e-5, "bfloat16": 0.01, "float16": 0.002, "int8": 0.03}


@pytest.fixture(autouse=True)
def fresh_probes():
    linear.packing_works.cache_clear()
    torch.manual_seed(0)
    with torch.inference_mode():
        yield
    linear.packing_works.cache_clear()


def runtime_of(dtype, device="cpu"):
    return choose_runtime(Settings(device=device, dtype=dtype, threads=1))


def error(got, expected):
    assert got.shape == expected.shape
    return float((got.cpu().double() - expected).norm() / expected.norm())


def exact(x, weight, bias=None, gelu=None):
    y = x.double() @ weight.double().T + (0 if bias is None else bias)
    return F.gelu(y, approximate={"exact": "none", "tanh": "tanh"}[gelu]) if gelu else y


@pytest.mark.parametrize("gelu", [None, "exact", "tanh"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_each_precision_matches_float64_on_any_shape(dtype, gelu):
    runtime = runtime_of(dtype)
    for width, bias in ((128, torch.randn(40)), (50, None)):
        weight = torch.randn(40, width) / width**0.5
        layer = make_linear(weight, bias, runtime, gelu)
        transposed = torch.randn(2, width, 9).mT
        for x in (torch.randn(1, width), torch.randn(300, width), transposed):
            given = runtime.place(x.clone())
            y = layer(given)
            assert y.dtype == runtime.dtype and torch.equal(given, runtime.place(x))
            assert error(y, exact(x, weight, bias, gelu)) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("dtype", "kind"), [("float32", PackedLinear), ("int8", Int8Linear), ("float16", PlainLinear)]
)
def test_the_tuned_kernel_is_chosen(dtype, kind):
    assert type(make_linear(torch.randn(8, 64), None, runtime_of(dtype))) is kind


@pytest.mark.gpu
def test_a_gpu_takes_the_plain_layer():
    runtime, x, weight = runtime_of("float16", "cuda"), torch.randn(4, 64), torch.randn(8, 64)
    assert error(make_linear(weight, None, runtime)(runtime.place(x)), exact(x, weight)) < 0.002


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_product_takes_strided_tensors(dtype):
    x, weight = torch.randn(2, 64, 5).mT, torch.randn(64, 24).T
    runtime = runtime_of(dtype)
    y = product(runtime.place(x), runtime.place(weight))
    assert error(y, exact(x, weight)) < TOLERANCES[dtype]


def _missing(*_):
    raise AttributeError("no such operator")


@pytest.mark.parametrize("fault", [_missing, lambda _, x: torch.full_like(x, torch.nan)])
def test_missing_or_wrong_prepacking_falls_back(fault, monkeypatch, logged):
    monkeypatch.setattr(PackedLinear, "__call__", fault)
    x, weight = torch.randn(4, 64), torch.randn(8, 64)
    layer = make_linear(weight, None, runtime_of("float32"))
    assert type(layer) is PlainLinear
    assert error(layer(x), exact(x, weight)) < 1e-5
    assert error(product(x, weight), exact(x, weight)) < 1e-5
    assert len(logged) == 1 and "Running without" in logged[0]


def test_a_processor_that_has_no_kernels_runs_int8_in_float32(monkeypatch):
    monkeypatch.setattr("shared.kernels.native.library.instruction_set", lambda: None)
    assert type(make_linear(torch.randn(8, 64), None, runtime_of("int8"))) is PackedLinear


def test_padding_leaves_few_shapes_and_wastes_little():
    seen = []
    layer = in_few_shapes(lambda x: seen.append(len(x)) or 2 * x)
    for count in range(1, 2049):
        x = torch.randn(1, count, 2)
        assert torch.equal(layer(x), 2 * x)
        assert seen[-1] < count + max(16, count / 4)
    assert len(set(seen)) == 8 + 4 * 4  # up to 128, then four doublings

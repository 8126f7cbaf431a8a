import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from shared.kernels import linear
from shared.kernels.linear import Int8Linear, PackedLinear, PlainLinear, make_linear, product
from shared.runtime.device import choose_runtime
from shared.settings import Settings
from support.handlers import ROOT

TOLERANCES = {"float32": 1e-5, "bfloat16": 0.01, "float16": 0.002, "int8": 0.03}


@pytest.fixture(autouse=True)
def fresh_probes():
    linear.kernel_works.cache_clear()
    torch.manual_seed(0)
    with torch.inference_mode():
        yield
    linear.kernel_works.cache_clear()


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


def test_int8_rows_do_not_affect_each_other():
    bias, x = torch.randn(32), torch.randn(6, 128)
    layer = Int8Linear(torch.randn(32, 128), bias)
    x[1] *= 1e4
    x[2] = 0
    torch.testing.assert_close(layer(x)[:1], layer(x[:1]))
    torch.testing.assert_close(layer(x)[2], bias)


def test_int8_survives_an_outlier_channel():
    x, weight = torch.randn(64, 256), torch.randn(32, 256)
    x[:, 7], weight[:, 7] = 100, 0
    assert error(Int8Linear(weight, None)(x), exact(x, weight)) < 0.1  # 0.23 with no rotation


def _missing(*_):
    raise AttributeError("no such operator")


@pytest.mark.parametrize("fault", [_missing, lambda _, x: torch.full_like(x, torch.nan)])
@pytest.mark.parametrize(
    ("broken", "dtype", "fallback"),
    [
        ([Int8Linear], "int8", PackedLinear),
        ([PackedLinear], "float32", PlainLinear),
        ([Int8Linear, PackedLinear], "int8", PlainLinear),
    ],
)
def test_a_missing_or_wrong_kernel_falls_back(broken, dtype, fallback, fault, monkeypatch, logged):
    for kind in broken:
        monkeypatch.setattr(kind, "__call__", fault)
    x, weight = torch.randn(4, 64), torch.randn(8, 64)
    layer = make_linear(weight, None, runtime_of(dtype))
    assert type(layer) is fallback
    assert error(layer(x), exact(x, weight)) < 1e-5
    assert error(product(x, weight), exact(x, weight)) < 1e-5
    assert len(logged) == len(broken) and all("Running without" in line for line in logged)


_WITHOUT_VNNI = """
import torch
from shared.kernels import linear
from shared.runtime.device import choose_runtime
from shared.settings import Settings

torch.manual_seed(0)
# Full-scale values of one sign are what overflows 16 bits. A width of 96 is not rotated.
cases = [(torch.ones(33, 96), torch.ones(48, 96)), (torch.randn(33, 768), torch.randn(48, 768))]
for dtype in ("int8", "float32", "bfloat16"):
    runtime = choose_runtime(Settings(device="cpu", dtype=dtype, threads=1))
    for x, weight in cases:
        layer, expected = linear.make_linear(weight, None, runtime), x @ weight.T
        error = (layer(runtime.place(x)) - expected).norm() / expected.norm()
        print(type(layer).__name__, float(error))
"""


def test_a_processor_with_only_avx2():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    command = [sys.executable, "-c", _WITHOUT_VNNI]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split()
    assert output[:8:2] == ["Int8Linear"] * 2 + ["PackedLinear"] * 2
    assert max(map(float, output[1::2])) < 0.03

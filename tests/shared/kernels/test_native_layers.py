"""The C kernels against their definitions in torch, on shapes that fill no vector or tile."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shared.kernels.native.library import Before
from shared.kernels.native.matrix import Matrix
from shared.kernels.torch_operators import Residual, TorchOperators
from shared.models.encoder import build_encoder_layer
from shared.models.spec import LayerSpec, LayerWeights
from shared.runtime.device import choose_runtime
from shared.settings import Settings

pytestmark = pytest.mark.usefixtures("instruction_set")

BEFORE = {
    Before.AS_IS: lambda x: x,
    Before.LAYER_NORM: lambda x: F.layer_norm(x, x.shape[-1:], eps=0),
    Before.RMS_NORM: lambda x: F.rms_norm(x, x.shape[-1:], eps=0),
    Before.GELU: F.gelu,
    Before.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
}


def error(got, expected):
    assert got.shape == expected.shape
    return float((got - expected).norm() / expected.norm())


def affine(outputs, inputs):
    return torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) / 3


def norm(width):
    return torch.randn(width).exp() * torch.randn(width).sign(), torch.randn(width) / 3


@settings(max_examples=40)
@given(
    st.integers(1, 220),
    st.integers(8, 300),
    st.integers(8, 150),
    st.sampled_from([64, 128, 256]),
    st.sampled_from([*BEFORE]),
)
def test_a_matrix_matches_float32(rows, inputs, outputs, block, before):
    torch.manual_seed(rows)
    x, layer, (gain, shift) = 2 * torch.randn(rows, inputs), affine(outputs, inputs), norm(inputs)
    matrix = Matrix(layer, block, (gain, shift))
    found = matrix(x, before)
    assert error(found, F.linear(BEFORE[before](x) * gain + shift, *layer)) < 0.02
    assert torch.equal(matrix(x[-1:], before), found[-1:])


def test_overlapping_rows_are_read_in_place():
    torch.manual_seed(0)
    windows, matrix = torch.randn(2000).unfold(0, 30, 10), Matrix(affine(20, 30), 64)
    assert torch.equal(matrix(windows), matrix(windows.contiguous()))


def test_full_scale_values_of_one_sign_do_not_overflow():
    x = torch.zeros(1, 256)
    x[0, ::64] = 1  # which the rotation turns into equal values
    assert Matrix((x.repeat(8, 1), None), 256)(x).tolist() == [pytest.approx([4] * 8)]


@pytest.mark.parametrize("before", [Before.GELU, Before.GELU_TANH])
def test_gelu_is_right_far_from_zero_too(before):
    x = torch.cat([torch.linspace(-12, 12, 481), torch.tensor([-1e4, 1e4])])[:, None]
    found = Matrix((torch.ones(1, 1), None), 64)(x, before)
    torch.testing.assert_close(found, BEFORE[before](x), atol=5e-5, rtol=1e-5)


def test_an_outlier_a_zero_or_a_nan_stays_in_its_row():
    torch.manual_seed(0)
    x, (weight, bias) = torch.randn(6, 256), affine(32, 256)
    x[0, 7], weight[:, 7], x[1], x[2, 200] = 100, 0, 0, torch.nan
    found = Matrix((weight, bias), 128)(x)
    assert error(found[0], F.linear(x[0], weight, bias)) < 0.05
    assert torch.equal(found[1], bias) and found[2].isnan().all() and found[3:].isfinite().all()


def test_a_channel_that_is_never_used_does_no_harm():
    torch.manual_seed(0)
    x, (weight, bias), gain = torch.randn(4, 64), affine(16, 64), torch.ones(64)
    weight[:, 3], gain[5], weight[:, 9], gain[9] = 0, 0, 0, 0
    assert (
        error(Matrix((weight, bias), 64, (gain, None))(x), F.linear(x * gain, weight, bias)) < 0.02
    )


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=3),
    st.sampled_from([(2, 5), (4, 32), (1, 64), (2, 80)]),
    st.booleans(),
)
@example([1500], (2, 64), False)
def test_an_encoder_layer_matches_float32(lengths, shape, post_norm):
    torch.manual_seed(0)
    heads, width = shape[0], shape[0] * shape[1]
    qkv, out, up, down = [
        affine(*sizes) for sizes in ((3 * width, width), (width, width), (70, width), (width, 70))
    ]
    qkv[0][:width] *= shape[1] ** -0.5
    norms = [(1 + torch.randn(width) / 4, torch.randn(width) / 3) for _ in range(2)]

    def expected(x):
        normed = F.layer_norm(x, [width], *norms[0])
        parts = F.linear(normed, *qkv).unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
        mixed = F.scaled_dot_product_attention(*parts, scale=1.0).transpose(0, 1).flatten(1)
        x = (normed if post_norm else x) + F.linear(mixed, *out)
        normed = F.layer_norm(x, [width], *norms[1])
        return (normed if post_norm else x) + F.linear(F.gelu(F.linear(normed, *up)), *down)

    x = torch.randn(sum(lengths), width)
    layer = build_encoder_layer(
        LayerWeights(norms[0], qkv, out, norms[1], up, down),
        LayerSpec(width, heads, heads, shape[1], post_norm=post_norm, scaled_queries=True),
        TorchOperators(choose_runtime(Settings(dtype="int8", threads=1))),
    )
    found, alone = x.clone(), x[None, : lengths[0]].clone()
    layer(Residual(found), SimpleNamespace(lengths=torch.tensor(lengths)))
    layer(Residual(alone), SimpleNamespace(lengths=None))
    assert error(found - x, torch.cat([*map(expected, x.split(lengths))]) - x) < 0.03
    assert torch.equal(alone[0], found[: lengths[0]])
    with pytest.raises(ValueError, match="do not describe"):
        layer(Residual(found), SimpleNamespace(lengths=torch.tensor([len(found) + 1])))

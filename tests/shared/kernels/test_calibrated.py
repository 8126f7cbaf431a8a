"""8-bit products that are balanced on a sample, against float32 and the uncalibrated ones."""

import pytest
import torch

from shared.kernels.calibrated import CalibratedOperators
from shared.kernels.native.eager import Int8Operators
from shared.kernels.operators import Norm
from shared.kernels.torch_operators import Residual, TorchOperators
from shared.runtime.device import Runtime
from shared.settings import Settings

pytestmark = pytest.mark.usefixtures("instruction_set")

RUNTIME = Runtime(torch.device("cpu"), torch.float32, False, 1, Settings())
WIDTH = 200  # no multiple of the kernels' runs


def projection(operators, layer):
    norm = Norm((torch.linspace(0.5, 2, WIDTH), torch.full((WIDTH,), 1e-3)), "layer", 1e-5)
    project = operators.projection(norm, layer)
    return lambda x: project(Residual(x))[1]


def addition(operators, layer):
    add = operators.addition(layer)
    return lambda x: add(Residual(torch.ones(len(x), 48)), x).total()


@pytest.mark.parametrize("build", [projection, addition])
def test_a_huge_channel_no_longer_drowns_the_others(build):
    torch.manual_seed(0)
    weight, sample, rows = torch.randn(3, 48, WIDTH)
    sample[:, 7] = rows[:, 7] = 300
    exact, plain, calibrated = (
        build(kind(RUNTIME), (weight, torch.ones(48)))
        for kind in (TorchOperators, Int8Operators, CalibratedOperators)
    )
    calibrated(sample)
    assert (calibrated(rows) - exact(rows)).norm() < (plain(rows) - exact(rows)).norm() / 3
    assert torch.equal(calibrated(rows[:5]), calibrated(rows)[:5]), "the balance stays fixed"


def test_a_sample_of_zeros_still_gives_a_usable_product():
    weight, rows = torch.randn(2, 48, WIDTH)
    add = addition(CalibratedOperators(RUNTIME), (weight, None))
    add(torch.zeros(3, WIDTH))
    assert (add(rows) - 1 - rows @ weight.T).norm() < 0.02 * (rows @ weight.T).norm()

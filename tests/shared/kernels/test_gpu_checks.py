"""What a GPU checks at start-up, but for Triton's kernels, which `make test-kernels` holds."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from prometheus_client import generate_latest

from shared import stats
from shared.kernels import fused, reference, samples, torch_fused
from shared.kernels.cuda_graph import GraphMemory, Graphs
from shared.kernels.operators import Packing
from shared.kernels.transfer import upload
from shared.runtime.device import choose_runtime
from shared.serving.metrics import Metrics
from shared.settings import Settings
from support.gpu import Operators, as_on_a_gpu
from support.kernels import heads_of, norm_arguments


@pytest.fixture
def runtime():
    with as_on_a_gpu():
        yield choose_runtime(Settings("cpu", "float32"))


@pytest.mark.parametrize("ampere", [False, True], ids=["a T4", "an L4"])
@pytest.mark.parametrize(("kv_count", "causal"), [(2, True), (4, False)])
def test_torchs_packed_attention_is_called_as_its_signature_asks(runtime, ampere, kv_count, causal):
    like = (torch.empty(1, count, 16, dtype=torch.float16) for count in (4, kv_count, kv_count))
    arguments = samples.packed_attention(heads_of(4, kv_count, 16), *like, None, causal)
    with mock.patch.object(torch_fused, "is_ampere", return_value=ampere):
        found = fused.kernels_for(runtime).packed_attention(*arguments)
    assert not stats.fallbacks and fused.agree(found, reference.packed_attention(*arguments))


def local_attention(window, dtype):
    like = [torch.empty(1, 4, 16, dtype=dtype)] * 3
    return samples.packed_attention(replace(heads_of(4, 4, 16), window=window), *like, None, False)


@pytest.mark.parametrize("ampere", [False, True], ids=["a T4", "an L4"])
@pytest.mark.parametrize("window", [0, 3, 64])
def test_a_window_is_kept_with_flash_attention_and_without(runtime, ampere, window):
    arguments = local_attention(window, torch.float16)
    with mock.patch.object(torch_fused, "is_ampere", return_value=ampere):
        found = fused.kernels_for(runtime).packed_attention(*arguments)
    assert not stats.fallbacks and fused.agree(found, reference.packed_attention(*arguments))


@pytest.mark.parametrize("wrong", [None, 63, 65])
def test_a_kernel_with_a_wrong_window_is_replaced_after_passing_without_one(runtime, wrong):
    def faulty(heads, *others):
        return reference.packed_attention(replace(heads, window=heads.window and wrong), *others)

    attend = fused.kernels_for(runtime).packed_attention
    with mock.patch.object(torch_fused, "packed_attention", faulty):
        attend(*local_attention(None, torch.float16))
        assert not stats.fallbacks
        attend(*local_attention(64, torch.float16))
    assert stats.fallbacks == {"packed_attention"}


@pytest.mark.parametrize("module", [reference, torch_fused])
def test_local_attention_on_8192_tokens_makes_nothing_quadratic(module):
    rows, heads = torch.randn(8192, 1, 16), replace(heads_of(1, 1, 16), window=64)
    packing = Packing([8192], torch.tensor([0, 8192], dtype=torch.int32), 8192)
    with Operators() as operators:
        module.packed_attention(heads, rows, rows, rows, (packing, packing), False)
    made = [result for *_, result in operators.calls if isinstance(result, torch.Tensor)]
    assert max(tensor.numel() for tensor in made) <= 8192 * 256


def test_a_kernel_that_cannot_load_is_replaced_logged_and_counted(runtime, logged):
    with mock.patch.object(fused, "_triton_kernel", side_effect=ImportError("No module triton")):
        found = fused.kernels_for(runtime).add_norm(*norm_arguments(32, torch.float32))
    torch.testing.assert_close(found[1].mean(), torch.tensor(1.0), atol=0.5, rtol=0)
    assert logged == ["WARNING Plain torch replaces the fused add_norm: No module triton\n"]
    assert b'endpoint_fallback{part="add_norm"} 1.0' in generate_latest(
        Metrics(None, "any").registry
    )


def test_gpu_kernels_can_be_turned_off(runtime, monkeypatch):
    monkeypatch.setenv("GPU_KERNELS", "torch")
    kernels = fused.kernels_for(choose_runtime(replace(Settings.from_env(), device="cpu")))
    with mock.patch.object(fused, "_triton_kernel") as load:
        kernels.add_norm(*norm_arguments(32, torch.float32))
    assert kernels.paged_attention.replaced and not (load.called or stats.fallbacks)


@pytest.mark.parametrize("fault", [None, "fails", "differs"])
def test_each_call_of_a_graph_advances_its_state_once(runtime, fault):
    count, memory = torch.zeros(1), GraphMemory(runtime)
    if fault:
        wrong = mock.Mock(return_value=lambda: count.add_(2).clone())
        memory.capture = wrong if fault == "differs" else mock.Mock(side_effect=RuntimeError)
    graphs = Graphs(memory)
    found = [int(graphs.run("key", lambda: count.add_(1).clone(), [count])) for _ in range(3)]
    assert found == [1, 2, 3] and stats.fallbacks == ({"cuda_graph"} if fault else set())


def test_an_upload_keeps_each_arrays_values_and_aligns_it(runtime):
    arrays = (
        np.array([True]),
        np.zeros((2, 0)),
        np.arange(6).reshape(2, 3).T,
        np.ones(3, np.float32),
    )
    for found, array in zip(upload(runtime, *arrays), arrays, strict=True):
        np.testing.assert_array_equal(found.numpy(), array, strict=True)
        assert found.data_ptr() % 16 == 0


@pytest.mark.parametrize("kv_count", [4, 2])
@pytest.mark.parametrize("asking", [1, 130, 200])
def test_queries_behind_a_prefix_get_what_the_whole_prompt_gives_them(kv_count, asking):
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (
        torch.randn(300, n, 16, generator=generator) for n in (4, *[kv_count] * 2)
    )

    def attend(count):
        packings = [Packing([n], torch.tensor([0, n]), n) for n in (count, 300)]
        heads = heads_of(4, kv_count, 16)
        return reference.packed_attention(heads, query[-count:], keys, values, packings, True)

    torch.testing.assert_close(attend(asking), attend(300)[-asking:])

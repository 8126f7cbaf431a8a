"""The graph builder, held to one small model in plain torch."""

import pytest
import torch
import torch.nn.functional as F

from shared.errors import StartupError
from shared.kernels.step_graph import StepGraph, build_if_wanted, quantize_blocks
from shared.models.spec import DecoderSpec
from shared.runtime.device import choose_runtime
from shared.settings import Settings

WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH, VOCABULARY = 72, 4, 2, 16, 37
SPEC = DecoderSpec(1, WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH, max_positions=7)
SIZES = [HEADS * HEAD_WIDTH, KEY_HEADS * HEAD_WIDTH, KEY_HEADS * HEAD_WIDTH]
TEXTS = [[3, 9, 1, 30, 7, 7, 12], [5, 2, 8, 21], [11, 4, 36, 0, 19]]


class Toy:
    def __init__(self, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def random(*shape):
            return torch.randn(*shape, generator=generator).to(device)

        self.table, self.norm = (
            random(VOCABULARY, WIDTH),
            (1 + random(WIDTH) / 4, random(WIDTH) / 4),
        )
        self.qkv, self.bias = random(sum(SIZES), WIDTH) / 9, random(sum(SIZES)) / 4
        self.out, self.head = random(WIDTH, SIZES[0]) / 8, random(VOCABULARY, WIDTH) / 9

    def project(self, x):
        qkv = F.linear(F.layer_norm(x, [WIDTH], *self.norm), self.qkv, self.bias)
        return [part.unflatten(1, (-1, HEAD_WIDTH)) for part in qkv.split(SIZES, 1)]

    def finish(self, x, mixed):
        return F.linear(F.layer_norm(x + mixed @ self.out.T, [WIDTH], *self.norm), self.head)

    def uncached(self, text):
        x = self.table[text]
        parts = [part.transpose(0, 1) for part in self.project(x)]
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
        return self.finish(x, mixed.transpose(0, 1).flatten(1))[-1]

    def describe(self, graph, fused=True):
        x = graph.input("embedded", ["rows", "new", WIDTH])
        normed = graph.layer_norm(x, WIDTH)
        sizes = [sum(SIZES)] if fused else SIZES
        pairs = zip(self.qkv.split(sizes), self.bias.split(sizes), strict=True)
        qkv = [graph.linear(normed, *pair, norm=self.norm) for pair in pairs]
        mixed = graph.self_attention(qkv, HEADS, KEY_HEADS, HEAD_WIDTH)
        x = graph.op("Add", x, graph.linear(mixed, self.out))
        return graph.head(graph.layer_norm(x, WIDTH), self.head, self.norm)


def assert_close(logits, expected, tolerance=0.06):
    assert (logits - expected).abs().max() < tolerance


@pytest.mark.parametrize("block", [32, 64, 128])
def test_quantizing_errs_by_half_a_step_and_leaves_the_weight_alone(block):
    weight = Toy().qkv[:, :64].contiguous()
    weight[0] = 0
    before = weight.clone()
    codes, scales = quantize_blocks(weight, block)
    restored = ((codes.float() - 128) * scales[..., None]).flatten(1)[:, :64]
    assert ((restored - weight).abs() <= scales.amax(1, keepdim=True) * 0.501).all()
    assert weight.equal(before)


@pytest.mark.parametrize(("width", "use"), [(72, 0.001), (128, 0.001), (128, 1)])
def test_spreading_keeps_a_huge_channel_from_spoiling_its_block(width, use):
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(1, 1, width, generator=generator),
        torch.randn(99, width, generator=generator),
    )
    x[..., 0] = 200
    weight[:, 0] *= use

    def error(spread):
        def describe(graph):
            x = graph.input("embedded", [1, 1, width])
            graph.self_attention([graph.linear(x, weight[:96])], KEY_HEADS, KEY_HEADS, HEAD_WIDTH)
            return graph.linear(x, weight, block=128, spread=spread)

        step = StepGraph(describe, 1).bind(torch.empty(SPEC.cache_shape(1, 1)))
        return (step([1], embedded=x) - x @ weight.T).norm()

    assert error(spread=True) < error(spread=False) / 2


@pytest.mark.parametrize("fused", [True, False])
def test_prompts_of_different_lengths_then_step_together(fused):
    toy = Toy()
    graph = StepGraph(lambda builder: toy.describe(builder, fused), threads=1)
    cache = torch.full(SPEC.cache_shape(3, 7), torch.nan)
    for row, text in enumerate(TEXTS):
        step = graph.bind(cache[:, row : row + 1])
        step([1], embedded=toy.table[text[:1]][None])
        logits = step([len(text) - 1], embedded=toy.table[text[1:-1]][None])
        assert_close(logits[0], toy.uncached(text[:-1]))
    last = toy.table[[text[-1] for text in TEXTS]][:, None]
    logits = graph.bind(cache)([len(text) for text in TEXTS], embedded=last)
    assert_close(logits, torch.stack([toy.uncached(text) for text in TEXTS]))


def test_equal_prompts_share_a_pass_and_the_cache_cannot_be_overrun():
    toy, texts = Toy(), [text[:4] for text in TEXTS]
    step = StepGraph(toy.describe, threads=1).bind(torch.empty(SPEC.cache_shape(3, 4)))
    logits = step([4] * 3, embedded=toy.table[torch.tensor(texts)])
    assert_close(logits, torch.stack([toy.uncached(text) for text in texts]))
    with pytest.raises(IndexError, match="holds only 4"):
        step([5] * 3, embedded=toy.table[:3, None])


def test_a_graph_that_fails_warns_under_auto_and_stops_int8(logged):
    def build():
        raise RuntimeError("no such operator")

    def runtime(dtype):
        return choose_runtime(Settings("cpu", dtype, threads=1))

    assert build_if_wanted(runtime("float32"), build) is None
    assert not logged
    assert build_if_wanted(runtime("auto"), build) is None
    assert "no such operator" in logged[0]
    with pytest.raises(StartupError, match=r"DTYPE=int8.*no such operator"):
        build_if_wanted(runtime("int8"), build)

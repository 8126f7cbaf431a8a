"""The decoder on the C kernels against the same one on torch in float32."""

import pytest
import torch

from shared.generation.dense_cache import make_cache
from shared.models.decoder import build_decoder
from shared.models.spec import CrossWeights, DecoderSpec, LayerWeights
from shared.runtime.device import choose_runtime
from shared.runtime.work import run_to_end
from shared.settings import Settings

pytestmark = pytest.mark.usefixtures("instruction_set")

TOKENS, POSITIONS = 101, 160
DECODER = {"layers": 2, "max_positions": POSITIONS}
WHISPER = DECODER | {"encoder_positions": 200, "scaled_queries": True}
SPECS = {
    "gpt": DecoderSpec(60, 3, 3, 20, activation="tanh", **DECODER),
    "whisper": DecoderSpec(128, 2, 2, 64, **WHISPER),
    "narrow whisper": DecoderSpec(12, 2, 2, 6, **WHISPER | {"layers": 1}),
    "llama": DecoderSpec(72, 4, 2, 128, norm="rms", activation="swiglu", **DECODER),
}


class RandomWeights:
    def __init__(self, spec):
        self.spec = spec

    def _affine(self, outputs, inputs=None, scale=1.0):
        inputs = inputs or self.spec.width
        return torch.randn(outputs, inputs) * scale / inputs**0.5, torch.randn(outputs) / 5

    def _norm(self):
        gain, bias = torch.randn(2, self.spec.width) / 4
        return 1 + gain, bias if self.spec.norm == "layer" else None

    def layers(self):
        torch.manual_seed(0)
        spec, llama, affine = self.spec, self.spec.norm == "rms", self._affine
        width, scale = spec.width, 0.5 if spec.scaled_queries else 1.0
        for number in range(spec.layers):
            cross = CrossWeights(
                self._norm(), affine(width, scale=0.2), affine(2 * width), affine(width)
            )
            yield LayerWeights(
                self._norm(),
                affine((spec.heads + 2 * spec.kv_heads) * spec.head_dim, scale=scale),
                affine(width, spec.heads * spec.head_dim),
                self._norm(),
                affine(180 if llama else 90),
                affine(width, 90),
                rotary=llama and not number,
                qk_norm=1 + torch.randn(6, spec.head_dim) / 4 if llama else None,
                cross=cross if spec.encoder_positions else None,
            )

    def embeddings(self):
        torch.manual_seed(1)
        return torch.randn(TOKENS, self.spec.width), torch.randn(POSITIONS, self.spec.width)

    def rotary_angles(self):
        return torch.arange(POSITIONS)[:, None] * 0.9 ** torch.arange(self.spec.head_dim // 2)

    def head(self):
        torch.manual_seed(2)
        return self._norm(), self._affine(TOKENS)[0] + torch.randn(self.spec.width) / 10


@pytest.fixture(params=SPECS)
def decoders(request):
    weights = RandomWeights(SPECS[request.param])
    runtimes = (choose_runtime(Settings(dtype=name, threads=1)) for name in ("int8", "float32"))
    return [build_decoder(weights, runtime, torch.float32) for runtime in runtimes]


def cross_of(decoder, window):
    torch.manual_seed(window)
    encoded = torch.randn(window, decoder.spec.width)
    return decoder.pack_cross([encoded]) if decoder.spec.encoder_positions else None


def prompt_of(decoder, length):
    return decoder.embed_prompts([[n * n % TOKENS for n in range(length)]])


def assert_close(found, expected):
    assert float((found - expected).norm() / (expected - expected.mean()).norm()) < 0.04


def search(decoder, slots, beams):
    """Logits of a few steps, with beams reordered after each. A slot is (length, window)."""
    widest = min(slots[0][1], decoder.spec.encoder_positions)
    cache = make_cache(decoder, len(slots), POSITIONS, beams, widest)
    for slot, (length, window) in enumerate(slots):
        work = decoder.prefill(prompt_of(decoder, length), cross=cross_of(decoder, window))
        cache.insert(slot, run_to_end(work)[0])
    torch.manual_seed(3)
    positions, steps = torch.tensor([length for length, _ in slots]), []
    for step in range(5):
        tokens, parents = (
            torch.randint(n, (beams,)).expand(len(slots), -1) for n in (TOKENS, beams)
        )
        length = int(positions.max()) + step + 1
        steps.append(cache.forward(tokens, positions + step, length))
        cache.reorder(parents, length)
    return torch.stack(steps, 1)


@pytest.mark.parametrize("beams", [1, 7])
def test_steps_match_and_do_not_depend_on_the_batch(decoders, beams):
    slots = [(1, 200), (150, 33), (16, 129)]
    ours, exact = decoders
    together = search(ours, slots, beams)
    for own, slot in zip(together, slots, strict=True):
        assert torch.equal(own, search(ours, [slot], beams)[0])
        assert_close(own, search(exact, [slot], beams)[0])


def test_a_prompt_gives_the_same_logits_whole_and_after_its_prefix(decoders):
    def logits(decoder, start=0, past=None):
        blocks, rest = [], [prompt_of(decoder, 140)[0][start:]]
        work = decoder.prefill(rest, past, cross_of(decoder, 70), blocks.append)
        return run_to_end(work)[0].cache, torch.cat(blocks)

    cache, whole = logits(decoders[0])
    assert_close(whole, logits(decoders[1])[1])
    assert torch.equal(logits(decoders[0], 100, cache[:, :, :100])[1], whole[100:])


@pytest.mark.parametrize("decoders", ["whisper"], indirect=True)
def test_watched_heads_show_where_they_look(decoders):
    def shares(decoder):
        seen, heads = [], [(0, 1), (1, 0), (1, 1)]
        inputs = prompt_of(decoder, 9), cross_of(decoder, 70), heads
        run_to_end(decoder.watch_cross(*inputs, lambda row, scores: seen.append(scores)))
        return torch.cat(seen).softmax(-1)

    assert_close(*map(shares, decoders))


@pytest.mark.parametrize("decoders", ["gpt"], indirect=True)
def test_a_step_past_the_cache_is_refused(decoders):
    cache = make_cache(decoders[0], 1, 4)
    with pytest.raises(IndexError, match="only 4 positions"):
        cache.forward(torch.tensor([[1]]), torch.tensor([4]), 5)

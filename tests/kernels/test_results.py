"""Triton's kernels against plain torch: on a GPU if there is one, and else in the interpreter."""

import contextlib
import copy
import sys
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shared import stats
from shared.audio.chunks import Chunk
from shared.kernels import fused, reference
from shared.runtime.thread import Job
from shared.speech.engine import Decode, SpeechOptions
from support import asr, whisper
from support.engines import Tokens, gpt_engine, save_gpt
from support.gpu import Operators, as_on_a_gpu, is_launch
from support.kernels import DEVICE, cross_arguments, heads_of, norm_arguments, paged_arguments

pytestmark = pytest.mark.kernels

# NumPy, on which the interpreter runs, has no bfloat16.
DTYPES = st.sampled_from([torch.float16, torch.float32, *[torch.bfloat16] * (DEVICE.type != "cpu")])
WIDTHS = st.sampled_from([8, 16, 24, 64, 80, 128, 256])
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(scope="module", autouse=True)
def interpreted():
    assert "triton" not in sys.modules or DEVICE.type != "cpu"
    with mock.patch.dict("os.environ", TRITON_INTERPRET=str(int(DEVICE.type == "cpu"))):
        yield


def assert_as_torch(name, arguments):
    """Its results and the cache, in which every entry that no position names is NaN."""
    ours, theirs = arguments, copy.deepcopy(arguments)
    found, expected = fused._triton_kernel(name)(*ours), getattr(reference, name)(*theirs)
    pairs = zip(found, expected, strict=True) if name == "add_norm" else [(found, expected)]
    caches = [] if name == "add_norm" else [(ours[-3], theirs[-3])]
    for one, other in [*pairs, *caches]:
        tolerance = TOLERANCES[other.dtype]
        torch.testing.assert_close(one, other, rtol=tolerance, atol=2 * tolerance, equal_nan=True)
    assert all(one.isfinite().all() for one in found)


def poison(pages, table, lengths):
    for row, length in zip(table, lengths, strict=True):
        pages[:, :, row[length:].long()] = torch.nan


@given(st.integers(2, 8192), DTYPES, st.sampled_from(["layer", "rms"]), *[st.booleans()] * 2)
def test_add_norm(width, dtype, kind, adds, replaces):
    assert_as_torch("add_norm", norm_arguments(width, dtype, kind, adds=adds, replaces=replaces))


@settings(max_examples=30)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), WIDTHS, st.booleans(), st.booleans()),
    DTYPES,
    st.lists(st.integers(0, 447), min_size=1, max_size=3),
)
@example((1, 2, 128, True, True), torch.float16, [8191, 0])
def test_paged_attention(shape, dtype, positions):
    kv_count, groups, width, rotary, qk_norm = shape
    heads = heads_of(kv_count * groups, kv_count, width, rotary=rotary, qk_norm=qk_norm)
    arguments = paged_arguments(heads, dtype, positions)
    poison(*arguments[3:5], positions)
    assert_as_torch("paged_attention", arguments)


@settings(max_examples=15)
@given(
    st.tuples(st.integers(1, 2), WIDTHS.filter(lambda width: width <= 128), st.integers(1, 20)),
    DTYPES,
    st.lists(st.integers(1, 1500), min_size=1, max_size=2),
)
@example((1, 64, 64), torch.float16, [1500, 1, 256])
def test_cross_attention(shape, dtype, windows):
    count, width, beams = shape
    arguments = cross_arguments(heads_of(count, count, width), dtype, beams, windows)
    poison(*arguments[2:4], windows)
    assert_as_torch("cross_attention", arguments)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Starts a small model, and gives the tokens and scores of a greedy and of a beam request."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("gpt", "whisper"):
        (folder / name).mkdir()
    save_gpt(folder / "gpt")
    whisper.random_checkpoint(folder / "whisper")
    asr.write_language_model(folder / "llama", "qwen3", head_dim=32)
    asr.write_checkpoint(folder / "asr", asr.write_whisper(folder / "encoder"), folder / "llama")

    def start(name, device):
        from speech_llm.options import ASROptions

        if name == "gpt":
            return gpt_engine(folder / "gpt", device=device, max_sequences=2), None
        if name == "whisper":
            return whisper.load(folder / "whisper", device=device).engine, SpeechOptions
        return asr.load(folder / "asr", device=device).engine, ASROptions

    @torch.inference_mode()
    def run(name, device="cpu"):
        engine, options = start(name, device)
        requests = [
            engine.model.request(Decode(Chunk(0, asr.clip()), options(max_new_tokens=3, beams=n)))
            if options
            else Tokens([5, 6, 7], 4, beams=n, logprobs=True)
            for n in (1, 2)
        ]
        engine.run(requests)
        found = [request.sequences[0] for request in requests]
        return engine, [one.tokens for one in found], [sum(one.logprobs) for one in found]

    with (
        mock.patch("shared.speech.whisper.model.GPU_SEQUENCES", 1),
        mock.patch("speech_llm.generation._GPU_SEQUENCES", 1),
        mock.patch("shared.generation.paged_runner.PagedRunner._largest_prefill"),
    ):
        yield run


@contextlib.contextmanager
def on_the_kernels():
    """The interpreter takes a second for each thousand rows, so encoders' norms are left out."""
    if DEVICE.type != "cpu":
        fused.fused_operators.cache_clear()
        yield
        return stats.fallbacks.clear()
    checked = fused.CheckedOperator.__call__

    def call(operator, *arguments):
        is_long = operator.name == "add_norm" and arguments[0][..., 0].numel() > 40
        return reference.add_norm(*arguments) if is_long else checked(operator, *arguments)

    with as_on_a_gpu(triton=True), mock.patch.object(fused.CheckedOperator, "__call__", call):
        yield


@pytest.mark.parametrize("name", ["gpt", "whisper", "llama"])
def test_a_model_gives_the_same_tokens_on_the_kernels(run, name):
    _, tokens, scores = run(name)
    with on_the_kernels():
        found = run(name, DEVICE.type)[1:]
        assert not stats.fallbacks
    assert found == (tokens, pytest.approx(scores, abs=0.01))


def _slightly_wrong(kernel):
    def wrong(*arguments):
        result = kernel(*arguments)
        (result[1] if isinstance(result, tuple) else result)[-1] *= 1.05
        return result

    return wrong


def _forgetful(kernel):
    """Gives the right result, and leaves the cache as it was."""
    return lambda *given: kernel(*given[:3], given[3].clone(), *given[4:])


def _uncompilable(kernel):
    return mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("add_norm", _slightly_wrong),
        ("paged_attention", _forgetful),
        ("paged_attention", _uncompilable),
        ("cross_attention", _slightly_wrong),
    ],
)
def test_start_up_replaces_a_wrong_kernel(run, logged, name, plant):
    load, model = fused._triton_kernel, "whisper" if name == "cross_attention" else "gpt"
    _, tokens, _ = run(model)
    planted = lambda wanted: plant(load(wanted)) if wanted == name else load(wanted)  # noqa: E731
    with on_the_kernels(), mock.patch.object(fused, "_triton_kernel", planted):
        assert run(model, DEVICE.type)[1] == tokens
        assert stats.fallbacks == {name}
    assert sum(f"Plain torch replaces the fused {name}" in message for message in logged) == 1


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a replayed graph shows no operators")
@torch.inference_mode()
def test_a_layer_of_gpts_step_takes_at_most_8_launches(run):
    from triton.runtime.interpreter import InterpretedFunction

    from shared.models.layer import Layer

    counts, layer, launch = [], Layer.__call__, InterpretedFunction.run

    def counted(*arguments):
        kernels = []

        def launched(kernel, *given, **named):
            before = operators.calls[:]  # the interpreter's own copies are no launches
            kernels.append(launch(kernel, *given, **named))
            operators.calls[:] = before

        with Operators() as operators, mock.patch.object(InterpretedFunction, "run", launched):
            result = layer(*arguments)
        counts.append(len(kernels) + sum(is_launch(*call) for call in operators.calls))
        return result

    with on_the_kernels():
        engine = run("gpt")[0]
        engine.add(job := Job(Tokens([1, 2], 5, ignore_eos=True)))
        engine.step()
        with mock.patch.object(Layer, "__call__", counted):
            engine.step()
        job.future.cancel()
    print(counts)
    assert len(counts) == 2 and 6 <= max(counts) <= 8

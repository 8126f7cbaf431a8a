"""The contenders of the custom_gpt benchmark. Each generates, or saves its logits over a text."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.harness import CACHE, THREADS, load_handler

Answer = Callable[[dict[str, Any]], Any]
_TOP_K = 50


def _answering(generate: Callable[..., int], score: Callable[[list[int], int], Any]) -> Answer:
    """`score(tokens, start)` gives the logits after `start` tokens, and after each later one."""

    @torch.inference_mode()
    def answer(task: dict[str, Any]) -> int | None:
        if "score" not in task:
            return generate(**task)
        np.save(task["file"], np.asarray(score(task["score"], task["start"])))
        return None

    return answer


def _median_seconds(work: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _bandwidth(decoder: Any) -> list[dict[str, Any]]:
    """Counts one byte a weight and nothing else, against the rate at which torch sums 1 GiB."""
    from shared.generation.dense_cache import make_cache

    width = decoder.spec.width
    weights = 12 * decoder.spec.layers * width**2 + decoder.vocabulary * width
    torch.set_num_threads(THREADS)
    ceiling = 2**30 / _median_seconds(torch.ones(2**28).sum)

    def row(sequences: int) -> dict[str, Any]:
        cache = make_cache(decoder, sequences, capacity=1)
        zeros = torch.zeros(sequences, 1, dtype=torch.int64)
        seconds = _median_seconds(lambda: cache.forward(zeros, zeros[:, 0], 1))
        return {
            "Sequences": sequences,
            "A step, ms": f"{seconds * 1e3:.1f}",
            "Weights read, GB/s": f"{weights / seconds / 1e9:.1f}",
            "Plain read, GB/s": f"{ceiling / 1e9:.1f}",
            "Share": f"{weights / seconds / ceiling:.0%}",
        }

    return [row(1), row(4)]


def ours(weights: str) -> Answer:
    handler = load_handler("custom_gpt", weights)
    model = handler._thread.engine.model
    decoder, tokenizer = model.decoder, model.tokenizer

    def generate(prompt: list[int], sequences: int, new: int) -> int:
        parameters = {"num_return_sequences": sequences, "max_new_tokens": new, "ignore_eos": True}
        pieces = handler.complete([tokenizer.decode(prompt)], parameters | {"top_k": _TOP_K})
        return sum(piece.generated_tokens for piece in pieces if piece.finish_reason)

    def score(tokens: list[int], start: int) -> torch.Tensor:
        from bench.logits import served_logits

        return served_logits(decoder, [tokens], start)[0]

    answer = _answering(generate, score)
    return lambda task: _bandwidth(decoder) if "bandwidth" in task else answer(task)


def stock(weights: str, precision: str) -> Answer:
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=getattr(torch, precision))
    model.generation_config.eos_token_id = None

    def generate(prompt: list[int], sequences: int, new: int) -> int:
        ids = torch.tensor([prompt])
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=_TOP_K,
            num_return_sequences=sequences,
            max_new_tokens=new,
        )
        return int(output[:, len(prompt) :].numel())

    return _answering(
        generate, lambda tokens, start: model(torch.tensor([tokens])).logits[0, start - 1 :].float()
    )


def ctranslate2(weights: str, precision: str) -> Answer:
    from ctranslate2 import Generator
    from ctranslate2.converters import TransformersConverter
    from transformers import AutoTokenizer

    folder = CACHE / f"ctranslate2-{weights.replace('/', '-')}"
    if not folder.exists():
        TransformersConverter(weights).convert(str(folder))
    generator = Generator(str(folder), compute_type=precision, intra_threads=THREADS)
    spell = AutoTokenizer.from_pretrained(weights).convert_ids_to_tokens

    def generate(prompt: list[int], sequences: int, new: int) -> int:
        # Its fastest form: the prompt in one pass, shared by the hypotheses.
        (result,) = generator.generate_batch(
            [spell(prompt)],
            num_hypotheses=sequences,
            sampling_topk=_TOP_K,
            max_length=new,
            end_token=[],
            include_prompt_in_result=False,
        )
        return sum(map(len, result.sequences_ids))

    return _answering(
        generate, lambda tokens, start: np.array(generator.forward_batch([tokens]))[0, start - 1 :]
    )

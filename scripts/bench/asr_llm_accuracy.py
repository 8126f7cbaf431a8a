"""How far the served language model's next-token distributions lie from float32's."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.harness import load_handler

PROMPT_TOKENS, STEPS = 96, 64


@torch.inference_mode()
def served_logits(model: Any, rows: Sequence[Sequence[int]], prompt_tokens: int) -> Tensor:
    """[rows, positions, vocabulary] from the prompt's last token on, through the cached steps."""
    from speech_llm.tokens import Prompt

    no_frames = torch.zeros(0, model.language_model.width, device=model.runtime.device)
    last = prompt_tokens - 1
    prompts = [Prompt(tuple(row[:last]), no_frames, (row[last],)) for row in rows]
    with model.language_model.open(len(rows), len(rows[0])) as batch:
        collections.deque(batch.read(prompts), 0)
        columns = list(zip(*rows, strict=True))[last:]
        return torch.stack([batch.step(range(len(rows)), tokens) for tokens in columns], 1).cpu()


def divergence(logits: Tensor, reference: Tensor) -> float:
    """The mean Kullback-Leibler divergence."""
    found, expected = logits.log_softmax(-1), reference.log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def measure(weights: str) -> Callable[[str], float]:
    import transformers

    model = load_handler("asr_llm", weights).pipeline.engine.model
    name = model.config.text_model_id
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def on_text(text: str) -> float:
        ids, length = torch.tensor(tokenizer.encode(text)), PROMPT_TOKENS + STEPS - 1
        rows = ids[: len(ids) // length * length].view(-1, length)
        found = served_logits(model, rows.tolist(), PROMPT_TOKENS)
        return divergence(found, reference(rows, logits_to_keep=STEPS).logits)

    return on_text

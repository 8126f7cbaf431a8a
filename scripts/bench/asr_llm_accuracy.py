"""How far the served language model's next-token distributions lie from float32's."""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.harness import load_handler
from bench.logits import served_logits

PROMPT_TOKENS, STEPS = 96, 64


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
        found = served_logits(model.language_model.decoder, rows.tolist(), PROMPT_TOKENS)
        return divergence(found, reference(rows, logits_to_keep=STEPS).logits)

    return on_text

"""A decoder's logits on given text, through the same prefill and steps that serve requests."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shared.generation.dense_cache import make_cache
from shared.models.decoder import Decoder, Prefilled
from shared.runtime.work import run_to_end


@torch.inference_mode()
def step_logits(
    decoder: Decoder, prompts: Sequence[Prefilled], rows: Sequence[Sequence[int]]
) -> Tensor:
    """[rows, tokens, vocabulary]. Each row begins with the last token of its prompt."""
    device, longest = decoder.runtime.device, max(prompt.length for prompt in prompts)
    cache = make_cache(decoder, len(rows), longest + len(rows[0]))
    for slot, prompt in enumerate(prompts):
        cache.insert(slot, prompt)
    positions = torch.tensor([prompt.length - 1 for prompt in prompts], device=device)
    columns = enumerate(torch.tensor(rows, device=device).split(1, 1))
    logits = torch.cat([cache.forward(ids, positions + n, longest + n) for n, ids in columns], 1)
    for slot, prompt in enumerate(prompts):
        if prompt.logits is not None:
            logits[slot, 0] = prompt.logits
    return logits.cpu()


@torch.inference_mode()
def served_logits(decoder: Decoder, rows: Sequence[Sequence[int]], start: int) -> Tensor:
    """From a prefill of each row's first `start` tokens, and from steps over the rest."""
    embedded = decoder.embed_prompts([row[:start] for row in rows])
    prompts = [run_to_end(decoder.prefill([prompt]))[0] for prompt in embedded]
    return step_logits(decoder, prompts, [row[start - 1 :] for row in rows])

"""Whisper's rules as one tensor function, for vLLM's logits processors to call.

A request's prompt ends at start-of-transcript. The tokens that usually follow it, for the language
and the task, are forced as they are generated. One pass of the encoder then gives the language,
the chance of no speech, and the text.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from shared.models.whisper.rules import TokenRules, apply_rules, token_tensor

_KEY = "whisper_steering"


@dataclass(frozen=True)
class Steering:
    opening: tuple[tuple[int, ...], ...]  # for each first step, the tokens whose best is taken
    rules: TokenRules

    def to_extra_args(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @classmethod
    def from_extra_args(cls, extra_args: dict[str, Any] | None) -> "Steering | None":
        """Tuples come back from the engine's process as lists, which cannot be hashed."""
        if not extra_args or _KEY not in extra_args:
            return None
        plan = extra_args[_KEY]
        rules: dict[str, Any] = {
            name: tuple(value) if isinstance(value, Sequence) else value
            for name, value in plan["rules"].items()
        }
        return cls(tuple(map(tuple, plan["opening"])), TokenRules(**rules))


def steer(logits: Tensor, generated: Tensor, counts: Tensor, steering: Steering) -> Tensor:
    """Mask logits [rows, vocabulary]. Row i has generated `generated[i, : counts[i]]`."""
    counts = counts[:, None]
    width = max(2, generated.shape[1])
    places = counts - width + torch.arange(width, device=logits.device)
    padded = torch.nn.functional.pad(generated.long(), (0, 1))
    history = padded.gather(1, places.clamp(0, generated.shape[1]))
    history.masked_fill_(places < len(steering.opening), -1)
    masked = logits.clone()
    apply_rules(masked, history, steering.rules)
    if not steering.opening:
        return masked
    chosen = torch.zeros_like(counts)
    for step, tokens in enumerate(steering.opening):
        allowed = token_tensor(tokens, logits.device)
        chosen = torch.where(counts == step, allowed[logits[:, allowed].argmax(1, True)], chosen)
    opening = counts < len(steering.opening)
    masked += torch.zeros_like(masked[:, :1]).masked_fill_(opening, -torch.inf)
    return masked.scatter_(1, chosen, masked.gather(1, chosen).masked_fill(opening, 0))

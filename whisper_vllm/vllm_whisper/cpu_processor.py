"""The logits processor for vLLM's earlier model runner, which its CPU build of 0.32 uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from vllm_whisper.steering import Steering, steer


class WhisperProcessor(AdapterLogitsProcessor):
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[[list[int], Tensor], Tensor] | None:
        steering = Steering.from_extra_args(params.extra_args)
        if steering is None:
            return None

        def process(generated: list[int], logits: Tensor) -> Tensor:
            tokens = torch.tensor([generated], dtype=torch.int64, device=logits.device)
            count = torch.tensor([len(generated)], device=logits.device)
            return steer(logits[None], tokens, count, steering)[0]

        return process

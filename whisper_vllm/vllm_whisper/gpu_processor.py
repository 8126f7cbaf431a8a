"""The logits processor for vLLM's current model runner, which keeps token history on the device."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from vllm_whisper.steering import Steering, steer


class WhisperProcessor(LogitsProcessor):
    """There is no speculative decoding here, so each row of logits is one request."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states = req_states
        self._steerings: dict[int, Steering | None] = {}

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._steerings[req_idx] = Steering.from_extra_args(sampling_params.extra_args)
        return self._steerings[req_idx] is not None

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        groups: dict[Steering, list[int]] = defaultdict(list)
        for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if (steering := self._steerings.get(slot)) is not None:
                groups[steering].append(row)
        for steering, numbers in groups.items():
            rows = torch.tensor(numbers).to(logits.device, non_blocking=True)
            slots = ctx.expanded_idx_mapping[rows].long()
            tokens = self._states.all_token_ids.gpu[slots]
            starts = self._states.prompt_len.gpu[slots].long()
            last = tokens.shape[1] - 1
            places = starts[:, None] + torch.arange(last + 1, device=logits.device)
            counts = ctx.pos[rows].long() + 1 - starts
            logits[rows] = steer(
                logits[rows], tokens.gather(1, places.clamp(max=last)), counts, steering
            )
        return logits

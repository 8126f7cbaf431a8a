"""A small GPT on an engine of its own."""

from dataclasses import replace
from unittest import mock

import torch

from shared.generation.engine import Engine
from shared.generation.sequence import Request, SamplingParams
from shared.runtime.device import choose_runtime
from shared.settings import Settings
from support import gpt


def save_gpt(folder):
    gpt.save_bare(folder, gpt.nano_state(gpt.reference()), n_head=4)
    gpt.save_tokenizer(folder)
    return folder


@torch.inference_mode()
def gpt_engine(folder, dtype="float32", device="cpu", max_sequences=16, **limits):
    """With the shared sampler in float32 too, and with beams, which the handler does not offer."""
    from gpt_serving.checkpoint import GPTCheckpoint
    from gpt_serving.engine import GPTModel

    runtime = choose_runtime(Settings(device, dtype, threads=1))
    model = GPTModel(GPTCheckpoint(folder), runtime)
    model.choose = None
    model.limits = replace(model.limits, max_sequences=max_sequences, **limits)
    return Engine(model, Tokens([1], 1))


class Tokens(Request):
    """A GPT request in token ids. Its result is the tokens of each sequence."""

    needs_scores = False

    def __init__(self, tokens, new_tokens, sequences=1, **params):
        super().__init__(SamplingParams(new_tokens, **params), len(tokens), tokens, sequences)
        self.prompt, self.resumes = mock.Mock(tokens=tokens), self.params.beams == 1
        self.group = mock.Mock(waiting=set())

    def result(self):
        return [sequence.tokens for sequence in self.sequences]

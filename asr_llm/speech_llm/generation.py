"""The language model on the generation engine. Its prompts hold audio frames among the tokens."""

import itertools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shared.audio.chunks import Chunk
from shared.audio.decode import Samples
from shared.errors import TooLargeError
from shared.generation import sequence as generation
from shared.generation.model import EngineLimits, Model, Prompts
from shared.generation.sampler import Sampler
from shared.models.decoder import Prefilled, build_decoder
from shared.models.llama_weights import LlamaWeights
from shared.runtime.device import Runtime
from shared.runtime.work import Work, run_to_end
from shared.speech.engine import Decoding, Passage, Task
from shared.speech.quality import loop_start
from speech_llm.options import ASROptions
from speech_llm.tokens import AudioPrompt, ChatTokenizer

_CPU_SEQUENCES, _GPU_SEQUENCES = 20, 80
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 512, 8192


class ClipRequest(generation.Request):
    """One chunk to transcribe. `frames` is an upper bound, which `fit` corrects after encoding."""

    watch_every = 4

    def __init__(
        self,
        chunk: Chunk,
        frames: int,
        options: ASROptions,
        new_tokens: int,
        tokenizer: ChatTokenizer,
    ) -> None:
        self.chunk, self._options, self._tokenizer = chunk, options, tokenizer
        self.before, self.after = tokenizer.around_audio(options.prompt)
        length = len(self.before) + frames + len(self.after)
        seen = (*self.before, -1, *self.after)  # for the penalties: no n-gram spans the audio
        super().__init__(options.sampling_params(new_tokens), length, seen)

    def fit(self, frames: Tensor, positions: int) -> AudioPrompt:
        """The encoded chunk's prompt. The new tokens are cut to the positions that it leaves."""
        prompt = AudioPrompt(self.before, frames, self.after)
        if len(prompt) >= positions:
            raise TooLargeError(
                f"The prompt and audio take {len(prompt)} positions, "
                f"but the language model has {positions}",
                parameter="prompt",
            )
        self.prompt_length = len(prompt)
        new_tokens = min(self.params.max_new_tokens, positions - len(prompt))
        self.params = replace(self.params, max_new_tokens=new_tokens)
        return prompt

    def watch(self, sequence: generation.Sequence) -> bool:
        """Where the best beam only repeats itself, keep what it said up to the first repeat."""
        if sequence.finished or len(sequence.tokens) <= self.params.min_new_tokens:
            return False
        start = loop_start(sequence.tokens)
        if start is not None and not self._options.retries:  # a retry must see the loop
            del sequence.tokens[start:]
        return start is not None

    def result(self) -> Decoding:
        (best,) = self.sequences
        mean, tokens = sum(best.logprobs) / max(1, len(best.logprobs)), tuple(best.text_tokens)
        return Decoding((Passage(self._tokenizer.text(tokens), tokens, mean),), best.stopped, mean)


class LanguageModel(Model):
    """`ASRModel` sets `encode` and `count_frames`, once it has a projector of this `width`."""

    width: int
    description: str
    encode: Callable[[Sequence[Samples]], Work[list[Tensor]]]
    count_frames: Callable[[int], int]

    def __init__(self, tokenizer: ChatTokenizer, runtime: Runtime) -> None:
        self.runtime, self._tokenizer, self.vocabulary_size = runtime, tokenizer, tokenizer.audio
        stops = [token for token in tokenizer.stops if token < tokenizer.audio]
        pad = min(tokenizer.pad, tokenizer.audio - 1)
        self.encodings = weakref.WeakKeyDictionary[Chunk, Tensor]()  # so a retry need not encode
        self.sampler = Sampler(stops, runtime.device, pad_token=pad)
        self.prefill_tokens = _GPU_PREFILL_TOKENS if runtime.host_bound else _CPU_PREFILL_TOKENS

    def request(self, task: Task) -> ClipRequest:
        chunk, options = task.chunk, task.options
        assert isinstance(options, ASROptions)
        encoded = self.encodings.get(chunk)
        frames = self.count_frames(len(chunk.samples)) if encoded is None else len(encoded)
        new_tokens = options.token_budget(chunk.seconds)
        return ClipRequest(chunk, frames, options, new_tokens, self._tokenizer)

    def prefill(self, prompts: Prompts) -> Work[list[Prefilled | None]]:
        requests: list[ClipRequest] = [request for request, _ in prompts]
        if chunks := [one.chunk for one in requests if one.chunk not in self.encodings]:
            encoded = yield from self.encode([chunk.samples for chunk in chunks])
            self.encodings.update(zip(chunks, encoded, strict=True))
        fitted = [one.fit(self.encodings[one.chunk], self.limits.max_positions) for one in requests]
        return [*(yield from self.prefill_prompts(fitted))]

    @abstractmethod
    def prefill_prompts(self, prompts: Sequence[AudioPrompt]) -> Work[list[Prefilled]]: ...


class LlamaLanguageModel(LanguageModel):
    """The tokens that prompts usually begin with are prefilled only once."""

    def __init__(self, weights: LlamaWeights, tokenizer: ChatTokenizer, runtime: Runtime) -> None:
        super().__init__(tokenizer, runtime)
        self.decoder = build_decoder(weights, runtime, runtime.dtype)
        weights.tensors.refuse_leftovers()
        self.width, self.description = weights.spec.width, self.decoder.description
        sequences = _GPU_SEQUENCES if runtime.host_bound else _CPU_SEQUENCES
        self.limits = EngineLimits.of(self.decoder, sequences, 2048)
        self._prefix = tokenizer.around_audio()[0]
        self._prefix_cache = self._prefill_prefix()

    def _prefill_prefix(self) -> Tensor | None:
        if not self._prefix:
            return None
        return run_to_end(self.decoder.prefill(self.decoder.embed_prompts([self._prefix])))[0].cache

    def widen(self, runtime: Runtime) -> None:
        super().widen(runtime)
        self._prefix_cache = self._prefill_prefix()

    def prefill_prompts(self, prompts: Sequence[AudioPrompt]) -> Work[list[Prefilled]]:
        columns = zip(self._prefix, *(prompt.before for prompt in prompts), strict=False)
        known = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))
        past = None if self._prefix_cache is None else self._prefix_cache[:, :, :known]
        texts = self.decoder.embed_prompts(
            [t for p in prompts for t in (p.before[known:], p.after)]
        )
        parts = zip(texts[::2], (prompt.frames for prompt in prompts), texts[1::2], strict=True)
        return (yield from self.decoder.prefill([*map(torch.cat, parts)], past))

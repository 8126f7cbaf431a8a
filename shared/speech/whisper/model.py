"""Whisper on the generation engine: a chunk is encoded, and then decoded or aligned."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shared.audio.chunks import Chunk
from shared.generation.model import EngineLimits, Model, Prompts
from shared.generation.sampler import Sampler
from shared.kernels.operators import starts_of
from shared.kernels.transfer import HostCopy, upload
from shared.models.decoder import Prefilled, build_decoder
from shared.models.whisper.config import WhisperConfig, open_tensors
from shared.models.whisper.encoder import Encoder
from shared.models.whisper.rules import apply_timestamp_rules, suppress_tokens
from shared.models.whisper.weights import WhisperWeights
from shared.runtime.device import Runtime
from shared.runtime.work import Work
from shared.speech.engine import Align, Decode, Detect, DetectSpans, SpeechOptions, Task
from shared.speech.whisper.alignment import Aligner
from shared.speech.whisper.prompting import token_rules
from shared.speech.whisper.request import ChunkRequest, Opening
from shared.speech.whisper.tokens import SECONDS_A_TIMESTAMP, Vocabulary

# A span's language shows in this many positions spread evenly over it, with a margin on each side.
_SPAN_POSITIONS, _SPAN_MARGIN = 80, 10
# Idle heads attend to the window's positions of least norm, and without them they add noise.
_SINK_POSITIONS = 8

_CPU_SEQUENCES, GPU_SEQUENCES = 10, 80
_CPU_PREFILL_TOKENS, GPU_PREFILL_TOKENS = 512, 12_800  # a third of a window, and eight of them


class WhisperModel(Model):
    """Unless it `generates`, it only aligns words. No prefill reads from the device."""

    def __init__(self, folder: Path, runtime: Runtime, *, generates: bool = True) -> None:
        self.runtime = runtime
        self.config = config = WhisperConfig.read(folder)
        self.vocabulary = vocabulary = Vocabulary(folder, config)
        self.vocabulary_size = config.vocabulary
        weights = WhisperWeights(open_tensors(folder), config)
        # Beside 8-bit weights, token embeddings stay in the precision that they were trained in.
        embedding_dtype = torch.float16 if runtime.quantizes else runtime.dtype
        self.decoder = build_decoder(weights, runtime, embedding_dtype, head=generates)
        self.encoder = Encoder(weights, runtime)
        if generates:  # or the head was not taken
            weights.tensors.refuse_leftovers()
        self._weights = weights if runtime.wider else None
        # Kept for as long as the pipeline holds the chunk, so that its later tasks need not encode.
        self.encodings = weakref.WeakKeyDictionary[Chunk, Tensor]()
        self.aligner = Aligner(self.decoder, config, vocabulary)
        rules = token_rules(SpeechOptions(), vocabulary, config)
        self.sampler = Sampler(
            [vocabulary.end],
            runtime.device,
            rules=[
                functools.partial(r, rules=rules) for r in (suppress_tokens, apply_timestamp_rules)
            ],
        )
        opening_ids = [vocabulary.no_speech, *vocabulary.languages.values()]
        self._opening_ids = torch.tensor(opening_ids, device=runtime.device)
        bound = runtime.host_bound
        self.limits = EngineLimits.of(
            self.decoder, GPU_SEQUENCES if bound else _CPU_SEQUENCES, 1536
        )
        self.prefill_tokens = GPU_PREFILL_TOKENS if bound else _CPU_PREFILL_TOKENS

    def widen(self, runtime: Runtime) -> None:
        assert self._weights
        del self.encoder
        super().widen(runtime)
        self.encoder = Encoder(self._weights, runtime)
        self.encodings.clear()

    def request(self, task: Task) -> ChunkRequest:
        return ChunkRequest(task, self.vocabulary, self.config)

    def prefill(self, prompts: Prompts) -> Work[list[Prefilled | None]]:
        requests: list[ChunkRequest] = [request for request, _ in prompts]
        windows = {one.task.chunk: one.encoder_positions for one in requests}
        known = self.encodings.get
        if new := {chunk: n for chunk, n in windows.items() if len(known(chunk, ())) != n}:
            encoded = yield from self.encoder([chunk.samples for chunk in new], new.values())
            self.encodings.update(zip(new, encoded, strict=True))
        if aligned := {one: one.task for one in requests if isinstance(one.task, Align)}:
            answers = yield from self.aligner([*aligned.values()], self._cross([*aligned]))
            for request, answer in zip(aligned, answers, strict=True):
                request.answer = answer
        if detected := [one for one in requests if isinstance(one.task, Detect)]:
            yield from self._prefill_openings(detected, self._cross(detected))
            for request in detected:
                request.answer = functools.partial(_languages_of, request.read_opening)
        for request in requests:
            if isinstance(request.task, DetectSpans):
                request.answer = yield from self._detect_spans(request.task)
        ready: dict[ChunkRequest, Prefilled] = {}
        if decoded := [one for one in requests if isinstance(one.task, Decode)]:
            ready.update(zip(decoded, (yield from self._prefill_text(decoded)), strict=True))
        return [ready.get(request) for request in requests]

    def _cross(self, requests: list[ChunkRequest]) -> Any:
        return self.decoder.pack_cross([self.encodings[request.task.chunk] for request in requests])

    def _detect_spans(self, task: DetectSpans) -> Work[Callable[[], list[dict[str, float]]]]:
        """The decoder is shown only a span's own positions of the encoder's output."""
        decoder, encoded = self.decoder, self.encodings[task.chunk]
        starts, ends = (torch.tensor(task.spans) / SECONDS_A_TIMESTAMP).split(1, 1)
        steps = torch.linspace(0, 1, _SPAN_POSITIONS)
        spread = (starts - _SPAN_MARGIN).lerp(ends + _SPAN_MARGIN, steps).long()
        (places,) = upload(self.runtime, spread.clamp(0, len(encoded) - 1).numpy())
        sinks = encoded.float().norm(dim=1).topk(_SINK_POSITIONS, largest=False).indices
        spans = encoded[torch.cat([places, sinks.expand(len(places), -1)], 1)]
        (start,) = decoder.embed_prompts([[self.vocabulary.start]])
        logits = yield from decoder.first_logits(start, decoder.pack_cross([*spans]))
        _, readers = self._opening_chances(logits)
        return lambda: [*map(_languages_of, readers)]

    def _opening_chances(self, logits: Tensor) -> tuple[Tensor, list[Callable[[], Opening]]]:
        """From what follows start-of-transcript: the languages' chances, and each row's reader."""
        chances, codes = logits.softmax(-1)[:, self._opening_ids], self.vocabulary.languages
        copy = HostCopy(chances)

        def read(row: int) -> Opening:
            no_speech, *rest = copy.read()[row].tolist()
            if no_speech != no_speech:
                raise FloatingPointError("The model's scores are NaN. Try another DTYPE")
            return no_speech, dict(zip(codes, rest, strict=True))

        return chances[:, 1:], [functools.partial(read, row) for row in range(len(logits))]

    def _prefill_openings(
        self, requests: list[ChunkRequest], cross: Any, *, whole: bool = False
    ) -> Work[tuple[list[Prefilled], Tensor]]:
        """Run each prompt to start-of-transcript, or `whole`. Gives the languages' chances too."""
        prompts = [one.prompt_tokens if whole else one.opening for one in requests]
        scored = [len(one.opening) - 1 for one in requests]
        embedded = self.decoder.embed_prompts(prompts)
        opened = yield from self.decoder.prefill(embedded, cross=cross, scored=scored)
        logits = torch.stack([one.logits for one in opened if one.logits is not None])
        chances, readers = self._opening_chances(logits)
        for request, reader in zip(requests, readers, strict=True):
            request.read_opening = reader
        return opened, chances

    def _prefill_text(self, requests: list[ChunkRequest]) -> Work[list[Prefilled]]:
        decoder, cross = self.decoder, self._cross(requests)
        detects = any(len(one.candidates) > 1 for one in requests)
        whole = self.runtime.host_bound and not detects  # a GPU needs no logits from the end
        opened, chances = yield from self._prefill_openings(requests, cross, whole=whole)
        if whole or all(one.prompt_length == len(one.opening) for one in requests):
            return opened
        # Openings differ in length, so a batch runs them again, where one prompt just goes on.
        past, start = (opened[0].cache, opened[0].length) if len(requests) == 1 else (None, 0)
        rests = [one.prompt_tokens[start:] for one in requests]
        lengths, (tokens, positions) = [*map(len, rests)], decoder.place_tokens(rests, start)
        if detects:
            codes = self.vocabulary.languages
            refused = np.array([[code not in one.candidates for code in codes] for one in requests])
            places = starts_of(lengths)[:-1] + [len(one.opening) - start for one in requests]
            mask, rows = upload(self.runtime, refused, places)
            tokens[rows] = self._opening_ids[1 + chances.masked_fill(mask, -1).argmax(1)]
        embedded = decoder.embed(tokens, positions).split(lengths)
        return (yield from decoder.prefill(embedded, past, cross))


def _languages_of(read_opening: Callable[[], Opening]) -> dict[str, float]:
    return read_opening()[1]

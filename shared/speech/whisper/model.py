"""Whisper on the generation engine: a chunk is encoded, and then decoded or aligned."""

import functools
import weakref
from pathlib import Path
from typing import Any

import torch

from shared.audio.chunks import Chunk
from shared.generation.model import Model, Prompts, cache_budget, plan_cache
from shared.generation.pools import CachePlan
from shared.generation.sampler import Sampler
from shared.generation.sequence import Request, SamplingParams, Sequence
from shared.models.decoder import Prefilled, build_decoder
from shared.models.whisper.config import WhisperConfig, open_tensors
from shared.models.whisper.encoder import Encoder
from shared.models.whisper.features import SAMPLES_A_POSITION
from shared.models.whisper.rules import apply_timestamp_rules, suppress_tokens
from shared.models.whisper.weights import WhisperWeights
from shared.runtime.device import Runtime
from shared.runtime.work import Work
from shared.speech.engine import Align, Decode, Detect, DetectSpans, SpeechOptions, Task
from shared.speech.whisper.alignment import Aligner
from shared.speech.whisper.prompting import (
    LOOP_CHECK_EVERY,
    build_decoding,
    is_stuck,
    token_rules,
)
from shared.speech.whisper.tokens import SECONDS_A_TIMESTAMP, Vocabulary

# With `fast`, in encoder positions of 20 ms. Whisper needs some silence after speech to stop.
FAST_SHORTEST_WINDOW = 600
_FAST_SILENCE = 100
_FAST_WINDOW_STEP = 100

# A span's language shows in this many positions spread evenly over it, with a margin on each side.
_SPAN_POSITIONS, _SPAN_MARGIN = 80, 10
# Idle heads attend to the window's positions of least norm, and without them they add noise.
_SINK_POSITIONS = 8

_CPU_SEQUENCES, _GPU_SEQUENCES = 10, 40
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 512, 12_800  # a third of a window, and eight of them


def window_positions(samples: int, fast: bool, full: int) -> int:
    if not fast:
        return full
    needed = -(-samples // SAMPLES_A_POSITION) + _FAST_SILENCE
    return min(full, max(FAST_SHORTEST_WINDOW, needed + -needed % _FAST_WINDOW_STEP))


class ChunkRequest(Request):
    """A task. Its prefill finds the language and the chance of no speech, or answers it."""

    watch_every = LOOP_CHECK_EVERY

    def __init__(self, task: Task, vocabulary: Vocabulary, config: WhisperConfig) -> None:
        self.task, self._vocabulary, options = task, vocabulary, task.options
        self.opening = vocabulary.opening(options.prompt, options.keywords)
        self.language, self.no_speech_probability = options.language or "en", 0.0
        self.language_probability = 1.0
        self.answer: Any = None  # of a task that generates nothing
        full = config.audio_positions
        self.encoder_positions = window_positions(len(task.chunk.samples), options.fast, full)
        prompt = self.opening + vocabulary.instructions(self.language, options)
        new_tokens = min(options.max_new_tokens, config.text_positions - len(prompt))
        params = SamplingParams(
            max_new_tokens=new_tokens if isinstance(task, Decode) else 0,
            temperature=options.temperature,
            seed=options.seed,
            repetition_penalty=options.repetition_penalty,
            no_repeat_ngram_size=options.no_repeat_ngram_size,
            rules=options.suppress_tokens | options.segment_times << 1,
            logprobs=True,
            beams=1 if options.temperature > 0 else options.beams,
            length_penalty=options.length_penalty,
            early_stopping=options.early_stopping,
        )
        super().__init__(params, len(prompt), prompt)

    def watch(self, sequence: Sequence) -> bool:
        return not sequence.finished and is_stuck(
            sequence.tokens, self.task.options, self._vocabulary
        )

    def result(self) -> Any:
        if not isinstance(self.task, Decode):
            return self.answer
        (best,), options = self.sequences, self.task.options
        facts = self.language, self.no_speech_probability, self.language_probability
        return build_decoding(self._vocabulary, options, best.text_tokens, best.logprobs, *facts)


class WhisperModel(Model):
    """`beam_widths` are those that requests will use. With none, it generates no text."""

    def __init__(self, folder: Path, runtime: Runtime, beam_widths: tuple[int, ...]) -> None:
        self.runtime = runtime
        self.config = config = WhisperConfig.read(folder)
        self.vocabulary = vocabulary = Vocabulary(folder, config)
        self.vocabulary_size = config.vocabulary
        weights = WhisperWeights(open_tensors(folder), config)
        # Beside 8-bit weights, token embeddings stay in the precision that they were trained in.
        embedding_dtype = torch.float16 if runtime.quantizes else runtime.dtype
        self.decoder = build_decoder(weights, runtime, embedding_dtype, head=bool(beam_widths))
        self.encoder = Encoder(weights, runtime)
        if beam_widths:  # or the head was not taken
            weights.tensors.refuse_leftovers()
        # Kept for as long as the pipeline holds the chunk, so that its later tasks need not encode.
        self.encodings = weakref.WeakKeyDictionary[Chunk, torch.Tensor]()
        self.aligner = Aligner(self.decoder, config, vocabulary)
        rules = token_rules(SpeechOptions(), vocabulary, config)
        self.sampler = Sampler(
            [vocabulary.end],
            runtime.device,
            rules=[
                functools.partial(r, rules=rules) for r in (suppress_tokens, apply_timestamp_rules)
            ],
        )
        bound = runtime.host_bound
        sequences = _GPU_SEQUENCES if bound else _CPU_SEQUENCES
        self.plan: CachePlan = plan_cache(
            self.decoder, cache_budget(runtime, 1536), sequences, beam_widths
        )
        self.prefill_tokens = _GPU_PREFILL_TOKENS if bound else _CPU_PREFILL_TOKENS

    def request(self, task: Task) -> ChunkRequest:
        return ChunkRequest(task, self.vocabulary, self.config)

    def prefill(self, prompts: Prompts) -> Work[list[Prefilled | None]]:
        requests: list[ChunkRequest] = [request for request, _ in prompts]
        ready: dict[ChunkRequest, Prefilled] = {}
        for window in sorted({request.encoder_positions for request in requests}):
            group = [request for request in requests if request.encoder_positions == window]
            if chunks := [
                *dict.fromkeys(
                    one.task.chunk for one in group if one.task.chunk not in self.encodings
                )
            ]:
                encoded = yield from self.encoder([chunk.samples for chunk in chunks], window)
                self.encodings.update(zip(chunks, encoded, strict=True))
            if aligned := {one: one.task for one in group if isinstance(one.task, Align)}:
                cross = self._cross(list(aligned))
                words = yield from self.aligner(list(aligned.values()), cross)
                for request, own in zip(aligned, words, strict=True):
                    request.answer = own
            if detected := [one for one in group if isinstance(one.task, Detect)]:
                yield from self._prefill_openings(detected)
            for request in group:
                if isinstance(request.task, DetectSpans):
                    request.answer = yield from self._detect_spans(request.task)
            if decoded := [one for one in group if isinstance(one.task, Decode)]:
                ready.update(zip(decoded, (yield from self._prefill_text(decoded)), strict=True))
        return [ready.get(request) for request in requests]

    def _cross(self, requests: list[ChunkRequest]) -> Any:
        return self.decoder.pack_cross([self.encodings[request.task.chunk] for request in requests])

    def _detect_spans(self, task: DetectSpans) -> Work[list[dict[str, float]]]:
        """The decoder is shown only a span's own positions of the encoder's output."""
        decoder, encoded = self.decoder, self.encodings[task.chunk]
        starts, ends = (torch.tensor(task.spans) / SECONDS_A_TIMESTAMP).split(1, 1)
        steps = torch.linspace(0, 1, _SPAN_POSITIONS)
        places = (starts - _SPAN_MARGIN).lerp(ends + _SPAN_MARGIN, steps).long()
        places = places.clamp(0, len(encoded) - 1).to(encoded.device, non_blocking=True)
        sinks = encoded.float().norm(dim=1).topk(_SINK_POSITIONS, largest=False).indices
        spans = encoded[torch.cat([places, sinks.expand(len(places), -1)], 1)]
        start, cross = decoder.embed_prompt([self.vocabulary.start]), decoder.pack_cross([*spans])
        logits = yield from decoder.first_logits(start, cross)
        return [languages for _, languages in self._read_openings(logits)]

    def _read_openings(self, logits: torch.Tensor) -> list[tuple[float, dict[str, float]]]:
        """What follows start-of-transcript gives the chance of no speech, and of each language."""
        codes, ids = zip(*self.vocabulary.languages.items(), strict=True)
        rows = logits.softmax(-1)[:, [self.vocabulary.no_speech, *ids]].tolist()
        return [(no_speech, dict(zip(codes, rest, strict=True))) for no_speech, *rest in rows]

    def _prefill_openings(self, requests: list[ChunkRequest]) -> Work[tuple[list[Prefilled], Any]]:
        decoder, cross = self.decoder, self._cross(requests)
        openings = [decoder.embed_prompt(request.opening) for request in requests]
        opened = yield from decoder.prefill(openings, cross=cross)
        logits = torch.stack([one.logits for one in opened if one.logits is not None])
        for request, read in zip(requests, self._read_openings(logits), strict=True):
            request.no_speech_probability, request.answer = read
            options, chances = request.task.options, request.answer
            request.language = options.language or max(
                options.languages or chances, key=chances.get
            )
            request.language_probability = chances[request.language] / (sum(chances.values()) or 1)
        return opened, cross

    def _prefill_text(self, requests: list[ChunkRequest]) -> Work[list[Prefilled]]:
        decoder = self.decoder
        opened, cross = yield from self._prefill_openings(requests)
        for request in requests:
            instructions = self.vocabulary.instructions(request.language, request.task.options)
            request.prompt_tokens = request.opening + instructions
        if all(request.prompt_length == len(request.opening) for request in requests):
            return opened
        # Openings differ in length, so a batch runs them again, where one prompt just goes on.
        past, start = (opened[0].cache, opened[0].length) if len(requests) == 1 else (None, 0)
        rests = [decoder.embed_prompt(one.prompt_tokens[start:], start) for one in requests]
        return (yield from decoder.prefill(rests, past, cross))

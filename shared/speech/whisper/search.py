"""Decode a batch of encoded chunks: greedy, by sampling or by beam search."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.models.whisper.config import WhisperConfig
from shared.models.whisper.rules import TokenRules, apply_rules, history_tensor
from shared.runtime.beams import BeamSearch, Candidates, Hypothesis, top_candidates
from shared.runtime.penalties import ban_repeated_ngrams, penalize_repeats
from shared.runtime.sampling import Sampler, Sampling
from shared.runtime.worker import Job
from shared.speech.engine import Decode, Decoding, SpeechOptions
from shared.speech.whisper.batch import DecoderBatch
from shared.speech.whisper.prompting import build_decoding, is_stuck, token_rules
from shared.speech.whisper.tokens import Vocabulary


def beam_count(options: SpeechOptions) -> int:
    return 1 if options.temperature > 0 else options.beams


def scoring_key(options: SpeechOptions) -> tuple[object, ...]:
    """The options that are applied to a whole batch's scores at once."""
    return (
        beam_count(options),
        options.repetition_penalty,
        options.no_repeat_ngram_size,
        options.suppress_tokens,
        options.segment_times,
    )


@dataclass
class _Slot:
    job: Job[Decode, Decoding]
    prompt: list[int]
    language: str
    no_speech_probability: float
    search: BeamSearch
    sampler: Sampler | None


class Search:
    def __init__(self, config: WhisperConfig, vocabulary: Vocabulary) -> None:
        self._config, self._vocabulary = config, vocabulary

    def run(
        self, jobs: Sequence[Job[Decode, Decoding]], batch: DecoderBatch
    ) -> Generator[None, None, None]:
        options = jobs[0].item.options
        beams = beam_count(options)
        rules = token_rules(options, self._vocabulary, self._config)
        begun = [self._begin(job, batch, number) for number, job in enumerate(jobs)]
        slots = [slot for slot, _ in begun]
        logits = torch.stack([row for _, row in begun]).repeat_interleave(beams, 0)
        first = True
        while True:
            candidates = _candidates(_score(logits, slots, options, rules), slots)
            parents: list[int] = []
            going = []
            for number, slot in enumerate(slots):
                row = number * beams
                followed = slot.search.advance(candidates[row : row + beams])
                if self._goes_on(slot):
                    going.append(slot)
                    # Only a slot's first row has read the prompt.
                    parents += [row if first else row + beam for beam in followed]
            slots, first = going, False
            if not slots:
                return
            yield
            tokens = [beam.tokens[-1] for slot in slots for beam in slot.search.beams]
            logits = batch.step(parents, tokens)

    def _begin(
        self, job: Job[Decode, Decoding], batch: DecoderBatch, number: int
    ) -> tuple[_Slot, Tensor]:
        """Read the prompt. What follows start-of-transcript tells the language, or no speech."""
        vocabulary, options = self._vocabulary, job.item.options
        opening = vocabulary.opening(options.prompt)
        logits = batch.read(number, opening)
        no_speech = float(logits.softmax(-1)[vocabulary.no_speech])
        codes, ids = zip(*vocabulary.languages.items(), strict=True)
        language = options.language or codes[int(logits[list(ids)].argmax())]
        instructions = vocabulary.instructions(language, options)
        if instructions:
            logits = batch.read(number, instructions)
        prompt = opening + instructions
        beams = beam_count(options)
        search = BeamSearch(
            beams,
            {vocabulary.end},
            min(options.max_new_tokens, self._config.text_positions - len(prompt)),
            options.length_penalty,
            options.early_stopping or beams == 1,
        )
        sampler = None
        if options.temperature > 0:
            sampler = Sampler(Sampling(options.temperature, 0, seed=options.seed), logits.device)
        return _Slot(job, prompt, language, no_speech, search, sampler), logits

    def _goes_on(self, slot: _Slot) -> bool:
        search = slot.search
        if search.done:
            self._finish(slot, search.best)
        elif is_stuck(search.beams[0].tokens, slot.job.item.options, self._vocabulary):
            self._finish(slot, search.beams[0])
        return not slot.job.done

    def _finish(self, slot: _Slot, best: Hypothesis) -> None:
        steps = [after - before for before, after in itertools.pairwise((0.0, *best.totals))]
        options, facts = slot.job.item.options, (slot.language, slot.no_speech_probability)
        slot.job.finish(build_decoding(self._vocabulary, options, best.tokens, steps, *facts))


def _score(logits: Tensor, slots: list[_Slot], options: SpeechOptions, rules: TokenRules) -> Tensor:
    """As in transformers, penalties act on one beam's logits, or on several's log-probabilities."""
    single = beam_count(options) == 1
    scores = logits if single else logits.log_softmax(-1)
    if options.repetition_penalty != 1 or options.no_repeat_ngram_size:
        seen = [(*slot.prompt, *beam.tokens) for slot in slots for beam in slot.search.beams]
        penalize_repeats(scores, seen, options.repetition_penalty)
        ban_repeated_ngrams(scores, seen, options.no_repeat_ngram_size)
    if options.suppress_tokens or options.segment_times:
        generated = [beam.tokens for slot in slots for beam in slot.search.beams]
        apply_rules(scores, history_tensor(generated, scores.device), rules)
    return scores.log_softmax(-1) if single else scores


def _candidates(scores: Tensor, slots: list[_Slot]) -> list[Candidates]:
    candidates = top_candidates(scores, slots[0].search.candidate_count)
    for row, slot in enumerate(slots):
        if slot.sampler is not None:
            token = int(slot.sampler.draw(scores[row : row + 1]))
            candidates[row] = [(float(scores[row, token]), token)]
    return candidates

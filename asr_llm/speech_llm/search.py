"""One chunk's search for its tokens: greedy, sampled, by beams or by groups of beams."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.runtime.beams import BeamSearch, Candidates, Hypothesis, top_candidates
from shared.runtime.penalties import ban_repeated_ngrams, penalize_repeats
from shared.runtime.sampling import Sampler, Sampling
from shared.speech.quality import loop_start
from speech_llm.groups import GroupSearch
from speech_llm.language import LanguageModel
from speech_llm.options import ASROptions
from speech_llm.tokens import Prompt, Vocabulary

_LOOP_CHECK_EVERY = 4


class Search:
    """`result` is set once it ends. Setting `wanted` to False drops its rows at the next step."""

    def __init__(
        self, prompt: Prompt, options: ASROptions, max_new_tokens: int, vocabulary: Vocabulary
    ) -> None:
        self.prompt, self.max_new_tokens = prompt, max_new_tokens
        self.result: Hypothesis | None = None
        self.wanted = True
        self._options, self._stops = options, sorted(vocabulary.stops)
        self._seen = (*prompt.before, vocabulary.audio, *prompt.after)
        self._sampler = None
        if options.temperature > 0:
            rule = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
            self._sampler = Sampler(rule, prompt.frames.device)
        self._search: BeamSearch | GroupSearch
        if options.rows > 1 and options.beam_groups > 1:
            self._search = GroupSearch(options, vocabulary.stops, vocabulary.pad, max_new_tokens)
        else:
            early = options.early_stopping or options.rows == 1
            self._search = BeamSearch(
                options.rows, vocabulary.stops, max_new_tokens, options.length_penalty, early
            )

    @property
    def newest_tokens(self) -> list[int]:
        """One for each of its rows."""
        return [(beam.tokens or self.prompt.after)[-1] for beam in self._search.beams]

    def advance(self, logits: Tensor) -> list[int]:
        """Take its rows' logits. Give the old row that each of its new ones continues."""
        search = self._search
        if self._options.repetition_penalty != 1 or self._options.no_repeat_ngram_size:
            logits = F.pad(logits, (0, 1), value=-torch.inf)  # for the prompt's <audio>
        if isinstance(search, GroupSearch):
            parents = search.advance(logits.log_softmax(-1), self._penalize)
        else:
            parents = search.advance(self._candidates(logits, search))
        self.result = search.best if search.done else self._before_loop(search.beams[0])
        return parents

    def _candidates(self, logits: Tensor, search: BeamSearch) -> list[Candidates]:
        """As in transformers, penalties act on logits with one beam, else on log-probabilities."""
        if search.width > 1:
            scores = logits.log_softmax(-1)
            self._penalize(scores, search.beams)
            return top_candidates(scores, search.candidate_count)
        self._penalize(logits, search.beams)
        scores = logits.log_softmax(-1)
        if self._sampler is None:
            return top_candidates(scores, 1)
        token = int(self._sampler.draw(scores))
        return [[(float(scores[0, token]), token)]]

    def _penalize(self, scores: Tensor, beams: Sequence[Hypothesis]) -> None:
        options = self._options
        histories = [self._seen + beam.tokens for beam in beams]
        penalize_repeats(scores, histories, options.repetition_penalty)
        ban_repeated_ngrams(scores, histories, options.no_repeat_ngram_size)
        if len(beams[0].tokens) < options.min_new_tokens:
            scores[:, self._stops] = -torch.inf

    def _before_loop(self, beam: Hypothesis) -> Hypothesis | None:
        """Where the best beam only repeats itself, what it said up to the first repeat."""
        count = len(beam.tokens)
        if count % _LOOP_CHECK_EVERY or count <= self._options.min_new_tokens:
            return None
        start = loop_start(beam.tokens)
        if start is None:
            return None
        # A retry must see the loop to know it for one.
        return beam if self._options.retries else replace(beam, tokens=beam.tokens[:start])


def run_searches(model: LanguageModel, searches: Sequence[Search]) -> Iterator[None]:
    """Take the searches to their ends together, yielding after each pass and each step."""
    count = sum(len(search.newest_tokens) for search in searches)
    room = max(len(search.prompt) + search.max_new_tokens for search in searches)
    with model.open(count, room) as rows:
        yield from rows.read([search.prompt for search in searches])
        live = [(one, [row] * len(one.newest_tokens)) for row, one in enumerate(searches)]
        while live := _without_ended(live):
            parents = [parent for _, own in live for parent in own]
            logits = rows.step(parents, [token for one, _ in live for token in one.newest_tokens])
            first = 0
            for place, (search, own) in enumerate(live):
                followed = search.advance(logits[first : first + len(own)])
                live[place] = search, [first + parent for parent in followed]
                first += len(own)
            yield


def _without_ended(live: list[tuple[Search, list[int]]]) -> list[tuple[Search, list[int]]]:
    """The last search fills each gap, so that the cache copies its rows and no others."""
    for place in reversed(range(len(live))):
        search = live[place][0]
        if search.result is not None or not search.wanted:
            live[place] = live[-1]
            live.pop()
    return live

"""A speech task as a request of the generation engine."""

from collections.abc import Callable
from typing import Any

from shared.generation.sequence import Request, SamplingParams, Sequence
from shared.models.whisper.config import WhisperConfig
from shared.models.whisper.features import SAMPLES_A_POSITION
from shared.speech.engine import Decode, Detect, Task
from shared.speech.whisper.prompting import LOOP_CHECK_EVERY, build_decoding, is_stuck
from shared.speech.whisper.tokens import Vocabulary

Opening = tuple[float, dict[str, float]]  # the chance of no speech, and that of each language

# With `fast`, in encoder positions of 20 ms. Whisper needs some silence after speech to stop.
FAST_SHORTEST_WINDOW = 600
_SHORTEST_TO_DETECT = 400  # tells the language as well, though it would transcribe worse
_FAST_SILENCE = 100
_FAST_WINDOW_STEP = 100


def window_positions(task: Task, full: int) -> int:
    if not task.options.fast:
        return full
    alone = isinstance(task, Detect) and task.alone
    shortest = _SHORTEST_TO_DETECT if alone else FAST_SHORTEST_WINDOW
    needed = -(-len(task.chunk.samples) // SAMPLES_A_POSITION) + _FAST_SILENCE
    return min(full, max(shortest, needed + -needed % _FAST_WINDOW_STEP))


class ChunkRequest(Request):
    """Its prefill leaves what it finds on the device, and `result` fetches that."""

    watch_every = LOOP_CHECK_EVERY
    answer: Callable[[], Any]  # of a task that generates nothing
    read_opening: Callable[[], Opening]

    def __init__(self, task: Task, vocabulary: Vocabulary, config: WhisperConfig) -> None:
        self.task, self._vocabulary, options = task, vocabulary, task.options
        self.opening = vocabulary.opening(options.prompt, options.keywords)
        # Where there are several, the prompt has the first until the prefill has chosen.
        named = (options.language,) if options.language else options.languages
        self.candidates = named or tuple(vocabulary.languages)
        self.encoder_positions = window_positions(task, config.audio_positions)
        prompt = self.opening + vocabulary.instructions(self.candidates[0], options)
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
            return self.answer()
        (best,), options = self.sequences, self.task.options
        no_speech, chances = self.read_opening()
        language = max((c for c in chances if c in self.candidates), key=chances.__getitem__)
        facts = language, no_speech, chances[language] / (sum(chances.values()) or 1)
        return build_decoding(self._vocabulary, options, best.text_tokens, best.logprobs, *facts)

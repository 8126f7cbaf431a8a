"""This endpoint's parameters."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from shared import values
from shared.errors import RequestError, StartupError
from shared.generation.sequence import LARGEST_SEED, SamplingParams
from shared.options import Parameters
from shared.settings import env_integer
from shared.speech.engine import SpeechOptions
from shared.speech.replies import read_timestamps

_LONGEST_PROMPT = 2000

# Speech takes 3 to 5 tokens a second in English, and several times that in scripts that a
# tokenizer spells out.
_TOKENS_A_SECOND = 20
_SPARE_TOKENS = 24


@dataclass(frozen=True)
class ASROptions(SpeechOptions):
    """`prompt` is the instruction. A `temperature` above 0 samples."""

    max_new_tokens: int = 200
    min_new_tokens: int = 0
    beam_groups: int = 1
    diversity_penalty: float = 0.0
    top_k: int = 50
    top_p: float = 1.0
    normalize: bool = False
    retries: bool = False

    @property
    def rows(self) -> int:
        """The beams that run: sampling uses only one."""
        return 1 if self.temperature > 0 else self.beams

    def sampling_params(self, new_tokens: int) -> SamplingParams:
        """The fields that the two classes have in common mean the same."""
        names = {field.name for field in fields(SamplingParams)} & vars(self).keys()
        given: dict[str, Any] = {name: getattr(self, name) for name in names}
        given |= {"max_new_tokens": new_tokens, "beams": self.rows, "logprobs": True}
        given["beam_groups"] = self.beam_groups if self.rows > 1 else 1
        return SamplingParams(**given)

    def token_budget(self, seconds: float) -> int:
        """More than could be said in the time, and no more than the request allows."""
        sayable = _SPARE_TOKENS + round(_TOKENS_A_SECOND * seconds)
        return min(self.max_new_tokens, max(sayable, self.min_new_tokens))


class OptionReader:
    """`generation` is the checkpoint's defaults, under the parameters' names."""

    def __init__(self, generation: Mapping[str, Any]) -> None:
        self._most_beams = env_integer("MAX_BEAMS", 16, high=64)
        self._most_tokens = env_integer("MAX_NEW_TOKENS", 1024, high=4096)
        saved = Parameters({"parameters": generation})
        try:
            self._samples = saved.flag("do_sample", False)
            self._temperature = saved.number("temperature", 1.0, 0, 10)
            default = _read_numbers(saved, ASROptions(), 64, 2**31)
        except RequestError as error:
            raise StartupError(f"In config.json, {error}") from None
        self._default = replace(
            default,
            beams=min(default.beams, self._most_beams),
            max_new_tokens=min(default.max_new_tokens, self._most_tokens),
        )

    def __call__(self, parameters: Parameters) -> ASROptions:
        options = _read_numbers(parameters, self._default, self._most_beams, self._most_tokens)
        timestamps = read_timestamps(parameters)
        if timestamps == "word":
            raise values.refusal("return_timestamps", "true or false with this model", "word")
        seed = parameters.integer("seed", None, 0, LARGEST_SEED)
        options = replace(
            options,
            temperature=self._read_temperature(parameters, options),
            seed=secrets.randbits(63) if seed is None else seed,
            prompt=parameters.text("prompt", "", _LONGEST_PROMPT).strip(),
            beam_groups=parameters.integer("num_beam_groups", 1, 1, self._most_beams),
            retries=parameters.flag("retries", False),
            segment_times=timestamps is not None,
        )
        _check_beams(options, parameters)
        return options

    def _read_temperature(self, parameters: Parameters, options: ASROptions) -> float:
        """Without `do_sample`, a parameter that only sampling uses asks for it."""
        temperature = parameters.number("temperature", None, 0, 10)
        narrowed = (parameters.raw("top_k") is not None and options.top_k > 0) or (
            parameters.raw("top_p") is not None and options.top_p < 1
        )
        if not parameters.flag("do_sample", self._samples or narrowed or bool(temperature)):
            return 0.0
        return self._temperature if temperature is None else temperature


def _read_numbers(given: Parameters, default: ASROptions, beams: int, tokens: int) -> ASROptions:
    return ASROptions(
        max_new_tokens=given.integer("max_new_tokens", default.max_new_tokens, 1, tokens),
        min_new_tokens=given.integer("min_new_tokens", default.min_new_tokens, 0, tokens),
        beams=given.integer("num_beams", default.beams, 1, beams),
        diversity_penalty=given.number("diversity_penalty", default.diversity_penalty, 0, 100),
        length_penalty=given.number("length_penalty", default.length_penalty, -10, 10),
        early_stopping=given.flag("early_stopping", default.early_stopping),
        repetition_penalty=given.number("repetition_penalty", default.repetition_penalty, 0.1, 10),
        no_repeat_ngram_size=given.integer(
            "no_repeat_ngram_size", default.no_repeat_ngram_size, 0, 1024
        ),
        top_k=given.integer("top_k", default.top_k, 0, 2**31),
        top_p=given.number("top_p", default.top_p, 0, 1),
        normalize=given.flag("normalize", default.normalize),
    )


def _check_beams(options: ASROptions, parameters: Parameters) -> None:
    """With one beam, the beam options are harmless. The checkpoint's own never cause a refusal."""
    beams, groups, penalty = options.beams, options.beam_groups, options.diversity_penalty
    if options.rows < beams and parameters.raw("num_beams") is not None:
        raise values.refusal("num_beams", "1 when sampling", beams)
    if options.rows == 1:
        return
    if beams % groups:
        raise values.refusal("num_beam_groups", f"a divisor of num_beams ({beams})", groups)
    if groups > 1 and not penalty:
        raise values.refusal("diversity_penalty", "above 0 with num_beam_groups above 1", penalty)
    if groups == 1 and penalty and parameters.raw("diversity_penalty") is not None:
        raise values.refusal("num_beam_groups", "above 1 with a diversity_penalty", groups)

"""A request's prompts and parameters, checked and frozen."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpt_serving import windows
from gpt_serving.context import Context
from gpt_serving.tokenizer import GPTTokenizer
from shared import values
from shared.errors import RequestError, TooLargeError
from shared.generation.sequence import (
    LARGEST_SEED,
    MAX_BIASED_TOKENS,
    MAX_TOP_LOGPROBS,
    SamplingParams,
)
from shared.generation.stopping import Stopping
from shared.options import Parameters, one_or_more
from shared.settings import env_integer

_DEFAULT_LENGTH = 32
_MOST_STOPS = 32
_LONGEST_STOP = 256
_STOP_SCHEMA = one_or_more({"type": "string", "maxLength": _LONGEST_STOP}, maxItems=_MOST_STOPS)
_HUGE = 2**31
_LARGEST_BIAS = 100
_BIAS_SCHEMA = {
    "type": "object",
    "maxProperties": MAX_BIASED_TOKENS,
    "additionalProperties": {"type": "number", "minimum": -_LARGEST_BIAS, "maximum": _LARGEST_BIAS},
}


@dataclass(frozen=True)
class GenerationLimits:
    sequences: int = 64  # for each prompt
    new_tokens: int = 8192  # in each sequence
    prompts: int = 1024
    prompt_characters: int = 4_000_000  # in a request
    total_tokens: int = 1_000_000  # new ones, in a request
    logprobs: int = 2_500_000  # in a reply

    @classmethod
    def from_env(cls) -> "GenerationLimits":
        return cls(
            env_integer("MAX_SEQUENCES", cls.sequences),
            env_integer("MAX_NEW_TOKENS", cls.new_tokens),
            env_integer("MAX_PROMPTS", cls.prompts),
            env_integer("MAX_PROMPT_CHARACTERS", cls.prompt_characters),
            env_integer("MAX_TOTAL_TOKENS", cls.total_tokens),
            env_integer("MAX_LOGPROBS", cls.logprobs),
        )


@dataclass(frozen=True)
class GenerationOptions:
    sampling: SamplingParams  # all but its max_new_tokens, which depends on the prompt
    sequences: int
    max_length: int | None
    max_new_tokens: int | None
    stop: tuple[str, ...]
    return_full_text: bool
    scores_prompt: bool

    @property
    def details(self) -> bool:
        return self.sampling.logprobs

    def new_tokens(self, prompt_length: int) -> int:
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        left = (self.max_length or _DEFAULT_LENGTH) - prompt_length
        if left <= 0 and self.max_length:
            raise RequestError(
                f"max_length is {self.max_length}, which leaves no room after a prompt of "
                f"{prompt_length} tokens. Raise it, or send max_new_tokens",
                parameter="max_length",
            )
        return left if left > 0 else _DEFAULT_LENGTH


@dataclass(frozen=True)
class TextPrompt:
    index: int
    tokens: "array[int]"
    echoed: str  # what each reply's text starts with
    stopping: Stopping
    characters: int = 0  # counted only for details, whose offsets follow the prompt

    @cached_property
    def distinct_tokens(self) -> list[int]:
        seen: set[int] = set()
        for start in range(0, len(self.tokens), windows.WINDOW):
            seen.update(self.tokens[start : start + windows.WINDOW])
        return list(seen)


def read_options(given: Parameters, limits: GenerationLimits) -> GenerationOptions:
    temperature = given.number("temperature", 1.0, 0, 100)
    details = given.flag("details", False)
    scores_prompt = given.flag("decoder_input_details", False)
    top_logprobs = given.integer("top_n_tokens", 0, 0, MAX_TOP_LOGPROBS)
    return GenerationOptions(
        SamplingParams(
            max_new_tokens=0,
            ignore_eos=given.flag("ignore_eos", False),
            temperature=temperature if given.flag("do_sample", True) else 0.0,
            top_k=given.integer("top_k", 50, 0, _HUGE),
            top_p=given.number("top_p", 1.0, 0, 1),
            seed=given.integer("seed", 42, -(2**63), LARGEST_SEED) % (LARGEST_SEED + 1),
            repetition_penalty=given.number("repetition_penalty", 1.0, 0.01, 100),
            presence_penalty=given.number("presence_penalty", 0.0, -2, 2),
            frequency_penalty=given.number("frequency_penalty", 0.0, -2, 2),
            logit_bias=_logit_bias(given.raw("logit_bias", _BIAS_SCHEMA)),
            logprobs=bool(details or scores_prompt or top_logprobs),
            top_logprobs=top_logprobs,
        ),
        sequences=given.integer(
            "num_return_sequences", min(4, limits.sequences), 1, limits.sequences
        ),
        max_length=given.integer("max_length", None, 1, _HUGE),
        max_new_tokens=given.integer("max_new_tokens", None, 0, limits.new_tokens),
        stop=_stop_strings(given.raw("stop", _STOP_SCHEMA)),
        return_full_text=given.flag("return_full_text", True),
        scores_prompt=scores_prompt,
    )


def _logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    if not value:
        return ()
    if not isinstance(value, Mapping) or len(value) > MAX_BIASED_TOKENS:
        allowed = f"an object that maps at most {MAX_BIASED_TOKENS} token ids to numbers"
        raise values.refusal("logit_bias", allowed, value)
    if wrong := [key for key in value if not (str(key).isdecimal() and len(str(key)) < 10)]:
        raise values.refusal("logit_bias", "keyed by token ids, as /tokenize gives them", wrong[0])
    return tuple(
        (int(token), values.to_number("logit_bias", bias, -_LARGEST_BIAS, _LARGEST_BIAS))
        for token, bias in value.items()
    )


def _stop_strings(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    strings = value if isinstance(value, list | tuple) else [value]
    if len(strings) > _MOST_STOPS:
        raise values.refusal("stop", f"a string, or a list of at most {_MOST_STOPS}", value)
    return tuple(filter(None, (values.to_text("stop", one, _LONGEST_STOP) for one in strings)))


def parse_prompts(
    inputs: Any,
    options: GenerationOptions,
    tokenizer: GPTTokenizer,
    limits: GenerationLimits,
    context: Context,
) -> list[TextPrompt]:
    """`inputs` is a list, of texts or of lists of token ids."""
    if not isinstance(inputs, list | tuple) or not all(
        isinstance(one, str | list | tuple | array | None) for one in inputs
    ):
        raise values.refusal(
            "inputs", "a string, or a list of strings or of token id lists", inputs
        )
    if not inputs or not all(inputs):
        where = f" at index {list(map(bool, inputs)).index(False)}" if len(inputs) > 1 else ""
        raise RequestError(f"Input prompt is missing{where}", parameter="inputs")
    if options.max_new_tokens == 0 and not (options.return_full_text or options.scores_prompt):
        raise values.refusal("max_new_tokens", "at least 1, unless the prompt is echoed", 0)
    check_ids([token for token, _ in options.sampling.logit_bias], tokenizer, "logit_bias")
    check_limit("prompts", len(inputs), limits.prompts, "inputs")
    check_limit("characters of prompt", sum(map(len, inputs)), limits.prompt_characters, "inputs")
    prompts = [
        _prompt(n, _tokens(one, tokenizer), options, tokenizer, context)
        for n, one in enumerate(inputs)
    ]
    lengths = [prompt.stopping.max_new_tokens for prompt in prompts]
    name = "max_length" if options.max_new_tokens is None else "max_new_tokens"
    check_limit("new tokens in a sequence", max(lengths), limits.new_tokens, name)
    check_limit("new tokens in all", sum(lengths) * options.sequences, limits.total_tokens, name)
    if options.scores_prompt:
        lengths += [len(prompt.tokens) for prompt in prompts]
    if options.details:
        count = sum(lengths) * options.sequences * (1 + options.sampling.top_logprobs)
        check_limit("log-probabilities", count, limits.logprobs, "inputs")
    return prompts


def _check_scorable(index: int, length: int, block_size: int) -> None:
    if length > block_size:
        raise TooLargeError(
            f"inputs has {length:,} tokens at index {index}, and the model "
            f"scores at most {block_size:,} at once. Score it in windows of that size. "
            f"With lm_eval, add max_length={block_size + 1} to --model_args",
            parameter="inputs",
        )


def check_limit(what: str, count: int, limit: int, parameter: str) -> None:
    if count > limit:
        message = f"{parameter} gives {count:,} {what}, and the limit is {limit:,}"
        raise TooLargeError(message, parameter=parameter)


def _tokens(prompt: str | list[Any], tokenizer: GPTTokenizer) -> "array[int]":
    if isinstance(prompt, str):
        if tokens := tokenizer.encode(values.well_formed(prompt)):
            return tokens
        raise RequestError("The tokenizer leaves nothing of the prompt", parameter="inputs")
    check_ids(prompt, tokenizer, "inputs")
    return array("i", prompt)


def check_ids(tokens: Sequence[Any], tokenizer: GPTTokenizer, parameter: str) -> None:
    if not all(type(token) is int and 0 <= token < tokenizer.size for token in tokens):
        raise RequestError(
            f"{parameter} must have token ids that are whole numbers between 0 and "
            f"{tokenizer.size - 1}",
            parameter=parameter,
        )


def _prompt(
    index: int,
    tokens: "array[int]",
    options: GenerationOptions,
    tokenizer: GPTTokenizer,
    context: Context,
) -> TextPrompt:
    if options.scores_prompt:
        _check_scorable(index, len(tokens), context.positions)
    ends = () if options.sampling.ignore_eos else tokenizer.end_tokens
    new_tokens = context.fit(len(tokens), options.new_tokens(len(tokens)))
    stopping = Stopping(new_tokens, ends, options.stop)
    needs_text = options.return_full_text or options.details
    text = windows.decode(tokenizer.decode, tokens) if needs_text else ""
    return TextPrompt(index, tokens, text if options.return_full_text else "", stopping, len(text))

"""From a conversation to a prompt's token ids, and the defaults for its reply."""

import re
import secrets
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from gpt_serving import windows
from gpt_serving.chat_template import ChatTemplate
from gpt_serving.options import GenerationLimits, check_limit, read_options
from gpt_serving.tokenizer import GPTTokenizer, SubwordTokenizer
from shared import values
from shared.chat import Message
from shared.checkpoints.tokenizer_files import (
    named_tokens,
    read_chat_template,
    read_generation_config,
)
from shared.errors import RequestError, StartupError
from shared.options import Parameters, as_object

# A CPU reserves cache for all that a sequence may write, so a whole context would shut others out.
_DEFAULT_NEW_TOKENS = 1024
_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")
_VARIABLES, _MOST_VARIABLES, _LONGEST_VARIABLE = "chat_template_kwargs", 32, 10_000


class _TemplateTokenizer:
    """Gives special tokens only where the template wrote them.

    Each has an alias that no user can guess, and this tokenizer knows it only by that. `swap`
    exchanges the two spellings. Applied to the messages and then to the rendered text, it leaves
    the users' as plain text and the template's as aliases. The text is still tokenized whole, as
    in training, which it would not be if the template's parts were tokenized apart.
    """

    def __init__(self, original: Tokenizer) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(original.to_str())
        tokenizer.encode_special_tokens = True
        added, secret = original.get_added_tokens_decoder(), secrets.token_hex(8)
        special = {number: token for number, token in added.items() if token.special}
        aliases = {number: f"<{secret}:{number}>" for number in special}
        tokenizer.add_tokens(
            [
                AddedToken(aliases[n], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for n, token in special.items()
            ]
        )
        self._ids = {tokenizer.token_to_id(alias): number for number, alias in aliases.items()}
        spellings = {token.content: aliases[number] for number, token in special.items()}
        self._swapped = spellings | {alias: text for text, alias in spellings.items()}
        longest_first = sorted(self._swapped, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def swap(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._swapped[match[0]], text)

    def encode(self, rendered: str) -> "array[int]":
        # The template writes the BOS token, if the model has one.
        tokens = windows.encode(self._tokenizer, self.swap(rendered), add_special_tokens=False)
        return array("i", map(self._ids.get, tokens, tokens))


class ChatPrompter:
    def __init__(
        self, template: ChatTemplate, tokenizer: Tokenizer, limits: GenerationLimits
    ) -> None:
        self._template, self._tokenizer = template, _TemplateTokenizer(tokenizer)
        self._longest = limits.prompt_characters

    def __call__(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> "array[int]":
        characters = sum(len(one["role"]) + len(one["content"]) for one in messages)
        check_limit("characters of prompt", characters, self._longest, "messages")
        swap = self._tokenizer.swap
        escaped = [Message(role=one["role"], content=swap(one["content"])) for one in messages]
        variables = {k: swap(v) if isinstance(v, str) else v for k, v in variables.items()}
        try:
            return self._tokenizer.encode(self._template.render(escaped, variables))
        except RequestError as error:  # a template's error may quote a message
            raise RequestError(swap(str(error)), parameter=error.parameter) from None


def load_prompter(
    folder: Path, tokenizer: GPTTokenizer, limits: GenerationLimits
) -> ChatPrompter | None:
    """None for weights that have no chat template."""
    if not isinstance(tokenizer, SubwordTokenizer) or not (source := read_chat_template(folder)):
        return None
    template = ChatTemplate(folder, source, named_tokens(folder))
    return ChatPrompter(template, tokenizer.backend, limits)


def chat_defaults(folder: Path, limits: GenerationLimits) -> dict[str, Any]:
    """OpenAI's sampling, except where the model's authors chose their own, as in vLLM."""
    stated = read_generation_config(folder)
    defaults = {
        "max_new_tokens": min(_DEFAULT_NEW_TOKENS, limits.new_tokens),
        "num_return_sequences": 1,
        "return_full_text": False,
        "top_k": 0,
    } | {name: stated[name] for name in _SAMPLING if stated.get(name) is not None}
    if defaults["top_k"] == -1:  # vLLM's way to keep every token
        defaults["top_k"] = 0
    try:
        read_options(Parameters({"parameters": defaults}), limits)
    except RequestError as error:
        raise StartupError(f"{folder / 'generation_config.json'} is wrong: {error}") from None
    return defaults


def with_defaults(data: Mapping[str, Any], defaults: Mapping[str, Any]) -> Parameters:
    """`generate_kwargs` beside a request's parameters is what all the others override."""
    lowest = as_object("generate_kwargs", data.get("generate_kwargs"))
    if Parameters(data).raw("max_length") is not None:
        defaults = {**defaults, "max_new_tokens": None}
    return Parameters({**data, "generate_kwargs": {**defaults, **lowest}})


def read_variables(given: Parameters) -> dict[str, Any]:
    """More variables for the template, such as Qwen3's `enable_thinking`."""
    found = given.raw(_VARIABLES) or {}
    if not (
        isinstance(found, Mapping)
        and len(found) <= _MOST_VARIABLES
        and all(isinstance(value, str | int | float | None) for value in found.values())
    ):
        allowed = f"an object of at most {_MOST_VARIABLES} strings, numbers and booleans"
        raise values.refusal(_VARIABLES, allowed, found)
    return {
        name: values.to_text(_VARIABLES, one, _LONGEST_VARIABLE) if isinstance(one, str) else one
        for name, one in found.items()
    }

"""The tokenizer as clients use it, with a request's checks and limits."""

import functools
from collections.abc import Sequence
from typing import Any

from gpt_serving import windows
from gpt_serving.options import GenerationLimits, check_ids, check_limit
from gpt_serving.tokenizer import GPTTokenizer
from shared import values
from shared.errors import RequestError


class RequestTokenizer:
    def __init__(self, tokenizer: GPTTokenizer, limits: GenerationLimits, block_size: int) -> None:
        self._tokenizer, self._longest = tokenizer, limits.prompt_characters
        self.max_model_len = block_size
        end = tokenizer.end_of_text
        self.eos_token = None if end is None else tokenizer.name(end)

    def tokenize(self, prompt: Any, *, add_special_tokens: bool = True) -> Sequence[int]:
        if not isinstance(prompt, str):
            raise values.refusal("prompt", "a string", prompt)
        check_limit("characters", len(prompt), self._longest, "prompt")
        try:
            return self._tokenizer.encode(values.well_formed(prompt), add_special_tokens)
        except RequestError as error:
            raise RequestError(str(error), parameter="prompt") from None

    def detokenize(self, tokens: Any) -> str:
        """With special tokens, so that it undoes `tokenize`."""
        if not isinstance(tokens, list):
            raise values.refusal("tokens", "a list of token ids", tokens)
        check_limit("token ids", len(tokens), self._longest, "tokens")
        check_ids(tokens, self._tokenizer, "tokens")
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=False)
        return windows.decode(decode, tokens)

"""The chat prompt around the audio, and the text of the tokens that come back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from shared.checkpoints.config_file import ConfigFile
from shared.checkpoints.json_files import read_json
from shared.checkpoints.tokenizer_files import read_chat_template, read_tokenizer, special_token
from shared.errors import StartupError
from speech_llm.config import AUDIO, ASRConfig

TokenIds = tuple[int, ...]

_END_OF_TURN, _END_OF_TEXT = "<|im_end|>", "<|endoftext|>"
_SPARE_PAD = "<|finetune_right_pad_id|>"
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token")
_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)


@dataclass(frozen=True)
class AudioPrompt:
    before: TokenIds
    frames: Tensor  # [frames, width], standing where the <audio> tokens' embeddings would
    after: TokenIds

    def __len__(self) -> int:
        return len(self.before) + len(self.frames) + len(self.after)


class ChatTokenizer:
    def __init__(self, config: ASRConfig, checkpoint: Path, language_model: Path) -> None:
        own = config.layout == "swiglu" and (checkpoint / "tokenizer.json").exists()
        folder = checkpoint if own else language_model
        settings = read_json(folder / "tokenizer_config.json")
        self._tokenizer = read_tokenizer(folder / "tokenizer.json")
        self._tokenizer.add_special_tokens([AUDIO])
        # Its embedding was never trained, so the model scores only the ids below it.
        (self.audio,) = self._ids(AUDIO)
        named = {key: special_token(settings, key) for key in _NAMED_TOKENS}
        self.stops = self._stop_ids(config, named["eos_token"], language_model)
        pad = named["pad_token"]
        pads = self._ids(_SPARE_PAD, pad) if pad in (None, named["eos_token"]) else self._ids(pad)
        self.pad = pads[0] if pads else min(self.stops)

        chat = transformers.PreTrainedTokenizerFast(tokenizer_object=self._tokenizer, **named)
        chat.chat_template = _chat_template(folder)
        self._default = self._render(chat, config.system_prompt, config.user_prompt)
        # A request's instruction is added as token ids, so that it never passes through the
        # template. A second <audio> holds its place.
        self._without_instruction = self._render(chat, config.system_prompt, AUDIO * 2)
        self._audio_first = config.user_prompt.startswith(AUDIO)
        self._tokenizer.encode_special_tokens = True  # so a user's text yields no special token

    def _ids(self, *tokens: str | None) -> list[int]:
        found = (self._tokenizer.token_to_id(token) for token in tokens if token)
        return [number for number in found if number is not None]

    def _stop_ids(self, config: ASRConfig, eos: str | None, language_model: Path) -> frozenset[int]:
        if self._ids(_END_OF_TURN):
            end_of_text = _END_OF_TEXT if config.layout == "mlp" else None
            return frozenset(self._ids(_END_OF_TURN, end_of_text))
        listed = ConfigFile(language_model).values.get("eos_token_id", [])
        stops = {*self._ids(eos), *(listed if isinstance(listed, list) else [listed])}
        if not stops:
            raise StartupError(f"{language_model} has neither {_END_OF_TURN} nor an eos_token")
        return frozenset(stops)

    def _render(self, chat: Any, system: str, user: str) -> tuple[TokenIds, TokenIds]:
        """The ids before the first <audio>, and those after the last."""
        messages = [{"role": "system", "content": system}] if system else []
        try:
            text = chat.apply_chat_template(
                [*messages, {"role": "user", "content": user}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        except Exception as error:
            raise StartupError(f"The chat template cannot be applied: {error}") from error
        ids = self._encode(text)
        places = [place for place, token in enumerate(ids) if token == self.audio]
        if len(places) != user.count(AUDIO) or ids[-1] == self.audio:
            raise StartupError(f"The chat template must give {AUDIO} once, and more after it")
        return ids[: places[0]], ids[places[-1] + 1 :]

    def _encode(self, text: str) -> TokenIds:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def around_audio(self, instruction: str = "") -> tuple[TokenIds, TokenIds]:
        """An instruction replaces the checkpoint's own, on the same side of the audio."""
        if not instruction:
            return self._default
        before, after = self._without_instruction
        if self._audio_first:
            return before, self._encode(f" {instruction}") + after
        return before + self._encode(f"{instruction} "), after

    def text(self, tokens: Sequence[int]) -> str:
        return _THOUGHT.sub("", self._tokenizer.decode(tokens)).strip()


def _chat_template(folder: Path) -> str:
    if (template := read_chat_template(folder)) is None:
        raise StartupError(f"{folder} has no chat template: chat_template.jinja is missing")
    return template

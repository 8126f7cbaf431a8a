"""Whisper's vocabulary. Special tokens are found by name, as their ids differ between models."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, pre_tokenizers

from shared.byte_bpe import token_bytes
from shared.checkpoints.tokenizer_files import read_tokenizer
from shared.errors import RequestError, StartupError
from shared.models.whisper.config import WhisperConfig
from shared.models.whisper.rules import TIMESTAMPS
from shared.speech.engine import SpeechOptions

SECONDS_A_TIMESTAMP = 0.02

_ENGLISH_ONLY_END = 50256  # these models keep GPT-2's vocabulary
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")


def _load_tokenizer(folder: Path) -> Tokenizer:
    file = folder / "tokenizer.json"
    if not file.exists() and not (folder / "vocab.json").exists():
        raise StartupError(f"{folder} has no tokenizer: tokenizer.json is missing")
    # Fine-tuning scripts often save only vocab.json and merges.txt.
    return read_tokenizer(file if file.exists() else folder / "vocab.json", "WhisperTokenizerFast")


class Vocabulary:
    def __init__(self, folder: Path, config: WhisperConfig) -> None:
        full = _load_tokenizer(folder)
        extra = {n: t for n, t in full.get_added_tokens_decoder().items() if n < config.vocabulary}
        added = {token.content: id for id, token in extra.items()}

        def find(*names: str) -> int:
            for name in names:
                if f"<|{name}|>" in added:
                    return int(added[f"<|{name}|>"])
            raise StartupError(f"The tokenizer in {folder} lacks the token <|{names[0]}|>")

        self.end = find("endoftext")
        self.start = find("startoftranscript")
        self.previous = find("startofprev")
        self.transcribe, self.translate = find("transcribe"), find("translate")
        self.no_speech = find("nospeech", "nocaptions")
        self.no_timestamps = find("notimestamps")
        self.first_timestamp = self.no_timestamps + 1
        if config.audio_positions != TIMESTAMPS - 1:
            raise StartupError(f"max_source_positions in {folder} must be 1500, for 30 s of audio")
        # What a fine-tune added comes after the timestamps, and may be followed by padding.
        self._added_from = self.first_timestamp + TIMESTAMPS
        self._added_words = {
            id: token.content
            for id, token in extra.items()
            if id >= self._added_from and not token.special
        }
        needed = max(self._added_from, max(extra) + 1)
        if config.vocabulary not in (needed + -needed % size for size in (1, 8, 16, 32, 64, 128)):
            raise StartupError(
                f"The tokenizer in {folder} is for a vocabulary of {needed} tokens, "
                f"but config.json has {config.vocabulary}. Save the tokenizer that was trained with"
            )
        self.multilingual = config.multilingual
        if self.multilingual is None:
            self.multilingual = self.end != _ENGLISH_ONLY_END
        self.translates = self.multilingual and config.translates
        found = ((_LANGUAGE_TOKEN.fullmatch(name), id) for name, id in added.items())
        self.languages: dict[str, int] = {match[1]: id for match, id in found if match}
        for id in self.languages.values():  # a new language, even if it was not added as special
            self._added_words.pop(id, None)
        if not self.multilingual:
            self.languages = {"en": find("en")}
        self._positions = config.text_positions

        # Without the added tokens, so that one of them typed in a prompt stays text.
        self._text = Tokenizer(full.model)
        self._text.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self._text.decoder = decoders.ByteLevel()
        self.space: int = self.encode(" ")[0]

    def is_text(self, token: int) -> bool:
        return token < self.end or token in self._added_words

    def is_timestamp(self, token: int) -> bool:
        return self.first_timestamp <= token < self._added_from

    def encode(self, text: str) -> list[int]:
        return list(self._text.encode(text).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        runs = itertools.groupby(filter(self.is_text, tokens), self._added_words.__contains__)
        return "".join(
            "".join(self._added_words[token] for token in run)
            if added
            else self._text.decode([*run])
            for added, run in runs
        )

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        if (letters := self._text.id_to_token(token)) is None:
            return self.decode([token]).encode()
        return token_bytes(letters)

    def opening(self, prompt: str, keywords: Sequence[str] = ()) -> list[int]:
        """Up to start-of-transcript, in half the positions. A long prompt keeps its end."""
        room = self._positions // 2 - 1
        kept = self.encode(f" {', '.join(keywords)}.") if keywords else []
        if len(kept) > room:
            raise RequestError(
                f"keywords must fit in {room} tokens, which is about 60 names, got {len(kept)}",
                parameter="keywords",
            )
        if prompt.strip() and len(kept) < room:
            kept += self.encode(" " + prompt.strip())[len(kept) - room :]
        return [self.previous, *kept, self.start] if kept else [self.start]

    def instructions(self, language: str, options: SpeechOptions) -> list[int]:
        """What follows start-of-transcript."""
        task = self.translate if options.translate else self.transcribe
        tokens = [self.languages[language], task] if self.multilingual else []
        return tokens if options.segment_times else [*tokens, self.no_timestamps]

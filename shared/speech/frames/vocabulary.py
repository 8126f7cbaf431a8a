"""The text of each token, from Parakeet's tokenizer.json or wav2vec2's vocab.json."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shared.checkpoints.json_files import read_json
from shared.checkpoints.tokenizer_files import read_tokenizer, special_token
from shared.errors import StartupError
from shared.speech.engine import TokenScore
from shared.speech.frames.search import Emission

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_MARKER = re.compile(r"<.+>|\[[A-Z]+\]")  # such as <unk>, <|fr|> and [PAD]
# Those of nvidia/parakeet-tdt-0.6b-v3, whose files do not list them.
_V3_TOKENS = 8193
_V3_LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"


def _piece(token: str, space: str) -> bytes:
    if byte := _BYTE.fullmatch(token):
        return bytes.fromhex(byte[1])
    return b"" if _MARKER.fullmatch(token) else token.replace(space, " ").encode()


class Vocabulary:
    """`languages` is empty where the files do not show them."""

    def __init__(self, folder: Path, model_type: str) -> None:
        self.languages: frozenset[str] = frozenset()
        if model_type == "wav2vec2":
            file = folder / "tokenizer_config.json"
            settings = read_json(file) if file.exists() else {}
            numbers = self._of_language(read_json(folder / "vocab.json"), settings)
            space = special_token(settings, "word_delimiter_token") or "|"
            if settings.get("do_lower_case"):
                numbers = {t if len(t) > 1 else t.lower(): n for t, n in numbers.items()}
        else:
            numbers, space = read_tokenizer(folder / "tokenizer.json").get_vocab(), "▁"
            if len(numbers) == _V3_TOKENS and "<|fr|>" in numbers:
                self.languages = frozenset(_V3_LANGUAGES.split())
        self.pieces = {number: _piece(token, space) for token, number in numbers.items()}

    def _of_language(self, stored: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, int]:
        """MMS has a vocabulary for each language."""
        if not all(isinstance(one, dict) for one in stored.values()):
            return stored
        wanted = settings.get("target_lang") or next(iter(stored))
        if wanted not in stored:
            raise StartupError(f"vocab.json lacks the target_lang {wanted!r}")
        self.languages = frozenset([wanted] if len(stored) > 1 else [])
        return dict(stored[wanted])

    def scored(
        self, emissions: Sequence[Emission], frame_seconds: float
    ) -> tuple[tuple[int, ...], tuple[TokenScore, ...]]:
        """The tokens that have text. A space that is a token by itself goes to the next one."""
        tokens, scores, space = [], [], True
        for token, frame, frames, log_probability in emissions:
            piece = self.pieces.get(token, b"")
            space |= piece.startswith(b" ")
            if piece.strip():
                times = frame * frame_seconds, (frame + frames) * frame_seconds
                tokens.append(token)
                scores.append(TokenScore(b" " * space + piece.lstrip(), log_probability, times))
                space = False
        return tuple(tokens), tuple(scores)

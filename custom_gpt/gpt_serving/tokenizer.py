"""The checkpoint's tokenizer: its own files, nanoGPT's characters, or else GPT-2's."""

import json
import re
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import hf_hub_download

from gpt_serving import windows
from gpt_serving.checkpoint import GPTCheckpoint
from gpt_serving.llama_checkpoint import LlamaCheckpoint
from gpt_serving.weights import Checkpoint
from shared.byte_bpe import token_bytes
from shared.checkpoints.json_files import read_json
from shared.checkpoints.pickles import read_plain_pickle
from shared.checkpoints.tokenizer_files import named_tokens, read_generation_config, read_tokenizer
from shared.errors import RequestError, StartupError

_FALLBACK = "openai-community/gpt2"
_FALLBACK_SIZE = 50257
_END_OF_TEXT = "<|endoftext|>"
_CHARACTERS_FILE = "characters.json"
_CHARACTERS_VERSION = 1


class CharacterTokenizer:
    end_of_text: int | None = None
    end_tokens: frozenset[int] = frozenset()
    special: frozenset[int] = frozenset()

    def __init__(self, origin: Path, characters: Any) -> None:
        if not (
            isinstance(characters, list)
            and all(isinstance(one, str) and len(one) == 1 for one in characters)
            and 0 < len(set(characters)) == len(characters)
        ):
            raise StartupError(f"{origin} must give one distinct character for each id from 0")
        self._characters: list[str] = characters
        self._ids = {character: number for number, character in enumerate(characters)}
        self.size = len(characters)

    def encode(self, text: str, add_special_tokens: bool = True) -> "array[int]":
        if unknown := sorted(set(text) - self._ids.keys()):
            listed = ", ".join(map(repr, unknown[:10]))
            raise RequestError(
                f"The model does not know these characters: {listed}", parameter="inputs"
            )
        return array("i", (self._ids[character] for character in text))

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return "".join(self._characters[token] for token in tokens)

    def name(self, token: int) -> str:
        return self._characters[token]

    def fits(self, vocab_size: int) -> bool:
        return vocab_size in (self.size + -self.size % multiple for multiple in (1, 8, 64, 128))

    def save(self, folder: Path) -> None:
        content = {"version": _CHARACTERS_VERSION, "characters": self._characters}
        (folder / _CHARACTERS_FILE).write_text(json.dumps(content))


class SubwordTokenizer:
    """`more_ends` are further ids that end a text, such as the end of a chat's turn."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        end_of_text: str = _END_OF_TEXT,
        more_ends: Iterable[int] = (),
    ) -> None:
        self.end_of_text: int | None = tokenizer.token_to_id(end_of_text)
        if self.end_of_text is not None:
            # One that is there already keeps its settings, such as swallowing the spaces beside it.
            known = tokenizer.get_added_tokens_decoder().get(self.end_of_text)
            tokenizer.add_special_tokens([known or end_of_text])
        # Ids from here on pad the vocabulary, and have no text.
        self.size: int = max(tokenizer.get_vocab().values(), default=-1) + 1
        ends = (self.end_of_text, *more_ends)
        self.end_tokens = frozenset(n for n in ends if n is not None and 0 <= n < self.size)
        added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(number for number, token in added.items() if token.special)
        self.backend = tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> "array[int]":
        return windows.encode(self.backend, text, add_special_tokens)

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens))

    def name(self, token: int) -> str:
        r"""One token's text. Part of a character is spelled as OpenAI does: `bytes:\xe2\x80`."""
        # Some tokenizers drop a text's leading space, so the token is decoded behind itself.
        once, twice = (self.decode([token] * count, False) for count in (1, 2))
        if "\ufffd" not in once:
            return twice.removeprefix(once)
        spelling = str(self.backend.id_to_token(token))
        byte_fallback = re.fullmatch(r"<0x(\w\w)>", spelling)
        content = bytes.fromhex(byte_fallback[1]) if byte_fallback else token_bytes(spelling)
        return "bytes:" + content.decode("ascii", "backslashreplace")

    def fits(self, vocab_size: int) -> bool:
        """Whether a vocabulary of this size could be this one, padded."""
        # 50,257 is padded as far as 51,200. Past that, it is likelier another vocabulary.
        return 0 <= vocab_size - self.size < max(128, self.size // 40)

    def save(self, folder: Path) -> None:
        self.backend.save(str(folder / "tokenizer.json"))
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        if self.end_of_text is not None:
            config["eos_token"] = self.backend.id_to_token(self.end_of_text)
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


GPTTokenizer = CharacterTokenizer | SubwordTokenizer


def load_tokenizer(checkpoint: Checkpoint) -> GPTTokenizer:
    if isinstance(checkpoint, LlamaCheckpoint):
        return _llama_tokenizer(checkpoint)
    vocab_size = checkpoint.vocab_size
    file = next((file for file in _candidates(checkpoint) if file.is_file()), None)
    if file is None and vocab_size < _FALLBACK_SIZE:
        raise StartupError(
            f"{checkpoint.folder} has no tokenizer, and GPT-2's does not fit a vocabulary of "
            f"{vocab_size}. Put tokenizer.json, or the data set's meta.pkl, beside the weights, "
            "or set TOKENIZER (--tokenizer) to the tokenizer's folder or Hub id"
        )
    tokenizer = _read(file) if file else _fallback()
    if not tokenizer.fits(vocab_size):
        raise StartupError(
            f"The tokenizer {file or _FALLBACK} has {tokenizer.size} tokens, which does not fit "
            f"the vocabulary of {vocab_size} in {checkpoint.origin}"
            + ("" if file else ". Set TOKENIZER (--tokenizer) to the one that it was trained with")
        )
    return tokenizer


def _llama_tokenizer(checkpoint: LlamaCheckpoint) -> SubwordTokenizer:
    """Only tokenizer.json says how this family splits a text, and whether a BOS token begins it."""
    folder, file = checkpoint.folder, checkpoint.folder / "tokenizer.json"
    if not file.is_file():
        raise StartupError(
            f"{folder} has no tokenizer.json. Save it there with AutoTokenizer's save_pretrained, "
            "or set TOKENIZER (--tokenizer) to the base model's folder or Hub id"
        )
    tokenizer = SubwordTokenizer(read_tokenizer(file), _end_of_text(folder), _end_ids(folder))
    if tokenizer.size > checkpoint.vocab_size:
        raise StartupError(
            f"The tokenizer {file} has {tokenizer.size} tokens, which does not fit "
            f"the vocabulary of {checkpoint.vocab_size} in {checkpoint.origin}"
        )
    return tokenizer


def _end_ids(folder: Path) -> list[int]:
    """As in transformers, generation_config.json overrides config.json."""
    stated = read_generation_config(folder).get("eos_token_id")
    if stated is None:
        stated = read_json(folder / "config.json").get("eos_token_id")
    ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if not all(type(one) is int for one in ids):
        raise StartupError(f"eos_token_id in {folder} must be a token id, or a list of them")
    return ids


def _candidates(checkpoint: GPTCheckpoint) -> list[Path]:
    names = (_CHARACTERS_FILE, "meta.pkl", "tokenizer.json", "vocab.json", "tokenizer.model")
    files = [checkpoint.folder / name for name in names]
    if checkpoint.dataset:  # nanoGPT keeps data/ beside the folder that it trains into
        files.append(checkpoint.folder.parent / "data" / Path(checkpoint.dataset).name / "meta.pkl")
    return files


def _fallback() -> GPTTokenizer:
    try:
        file = Path(hf_hub_download(_FALLBACK, "tokenizer.json"))
    except Exception as error:
        raise StartupError(f"The tokenizer {_FALLBACK} cannot be read: {error}") from error
    return SubwordTokenizer(read_tokenizer(file))


def _read(file: Path) -> GPTTokenizer:
    if file.name == _CHARACTERS_FILE:
        content = read_json(file)
        if content.get("version") != _CHARACTERS_VERSION:
            raise StartupError(
                f"{file} is not version {_CHARACTERS_VERSION}: stage the weights again"
            )
        return CharacterTokenizer(file, content.get("characters"))
    if file.name == "meta.pkl":
        meta = read_plain_pickle(file)
        table = meta.get("itos") if isinstance(meta, dict) else None
        if isinstance(table, dict):
            table = [table.get(number) for number in range(len(table))]
        return CharacterTokenizer(file, table)
    if file.name == "tokenizer.model":
        raise StartupError(f"{file} is a SentencePiece model: convert it to tokenizer.json")
    return SubwordTokenizer(read_tokenizer(file, "GPT2TokenizerFast"), _end_of_text(file.parent))


def _end_of_text(folder: Path) -> str:
    return named_tokens(folder).get("eos_token", _END_OF_TEXT)

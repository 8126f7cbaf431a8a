"""Texts to token ids, reading no more of a long text than its tokens need."""

import threading
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoTokenizer

from shared.errors import StartupError
from shared.values import well_formed

# Cutting a text changes only its last word, which WordPiece makes at most 100 tokens of.
_SPARE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 8
_TEXTS_PER_CALL = 512  # bounds memory, and how long other requests wait for the tokenizer


class Text(NamedTuple):
    first: str
    second: str = ""  # empty means no pair, as in transformers


class Tokens(NamedTuple):
    """Held as bytes, which are compact, hashable and quick to join into a batch."""

    ids: bytes  # int32
    types: bytes  # one byte a token

    @property
    def length(self) -> int:
        return len(self.types)


def joined(batch: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids and types end to end, and each text's length, all int64."""
    ids = np.frombuffer(b"".join(tokens.ids for tokens in batch), np.int32)
    types = np.frombuffer(b"".join(tokens.types for tokens in batch), np.uint8)
    lengths = np.array([tokens.length for tokens in batch], np.int64)
    return ids.astype(np.int64), types.astype(np.int64), lengths


def padded(batch: Sequence[Tokens], pad_id: int) -> dict[str, np.ndarray]:
    """The inputs of a transformers model, padded on the right."""
    ids, types, lengths = joined(batch)
    real = np.arange(lengths.max()) < lengths[:, None]
    all_ids, all_types = np.full(real.shape, pad_id, np.int64), np.zeros(real.shape, np.int64)
    all_ids[real], all_types[real] = ids, types
    mask = real.astype(np.int64)
    return {"input_ids": all_ids, "attention_mask": mask, "token_type_ids": all_types}


class Tokenizer:
    def __init__(self, folder: Path, vocabulary: int | None) -> None:
        try:
            self.stock = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise StartupError(
                f"{folder} has no usable tokenizer.json or vocabulary: {error}"
            ) from error
        size = len(self.stock)
        if size <= len(self.stock.all_special_ids):  # transformers 5 makes up an empty one
            raise StartupError(f"{folder} has no tokenizer: tokenizer.json is missing")
        if vocabulary is not None and size > vocabulary:
            raise StartupError(
                f"{folder}: the tokenizer has {size} tokens, but config.json has {vocabulary}"
            )
        self.shortest: int = self.stock.num_special_tokens_to_add(pair=True) + 2
        self._blank_id: int = self.stock.eos_token_id or 0
        self._lock = threading.Lock()  # the length limit is part of the tokenizer's state

    def encode(self, texts: Sequence[Text], max_length: int) -> list[Tokens]:
        distinct = list(dict.fromkeys(texts))
        known: dict[Text, Tokens] = {}
        for is_pair in (False, True):
            kind = [text for text in distinct if bool(text.second) == is_pair]
            for start in range(0, len(kind), _TEXTS_PER_CALL):
                some = kind[start : start + _TEXTS_PER_CALL]
                known.update(zip(some, self._encode_alike(some, max_length), strict=True))
        return [known[text] for text in texts]

    def _encode_alike(self, texts: list[Text], max_length: int) -> list[Tokens]:
        sides = list(zip(*texts, strict=True))[: 2 if texts[0].second else 1]
        capped = [[self.cap(text, max_length) for text in side] for side in sides]
        encoded = self._call(*capped, max_length=max_length)
        # With no special tokens, as in GPT-2, an empty text would give the model nothing to read.
        all_ids = [ids or [self._blank_id] for ids in encoded["input_ids"]]
        all_types = encoded.get("token_type_ids", [()] * len(texts))
        return [
            Tokens(array("i", ids).tobytes(), bytes(types or len(ids)))
            for ids, types in zip(all_ids, all_types, strict=True)
        ]

    def cap(self, text: str, max_length: int) -> str:
        """A part of the text that gives the same `max_length` tokens as the whole.

        No fixed size will do: any number of spaces or control characters can give no token.
        """
        enough = max_length + _SPARE_TOKENS
        size = enough * _CHARACTERS_PER_TOKEN
        while size < len(text):
            keeps_end = self.stock.truncation_side == "left"
            part = well_formed(text[-size:] if keeps_end else text[:size])
            if len(self._call(part, max_length=enough)["input_ids"]) == enough:
                return part
            size *= 8
        return well_formed(text)

    def _call(self, *sides: str | list[str], max_length: int) -> Any:
        with self._lock:
            return self.stock(
                *sides, truncation=True, max_length=max_length, return_attention_mask=False
            )

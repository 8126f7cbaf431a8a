"""Texts to token ids, with a bound on how much of a long text is tokenized at once."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import transformers

from shared.cancellation import checked
from shared.checkpoints.json_files import read_json
from shared.errors import StartupError
from shared.values import well_formed

Part = TypeVar("Part", str, list[int])
Item = TypeVar("Item")

# Cutting a text changes only its last word, which WordPiece makes at most 100 tokens of.
_SPARE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 8
_TEXTS_PER_CALL, _TEXTS_PER_RUN = 512, 4096
_CHARACTERS_PER_CALL = 262_144  # the tokenizer takes up to 500 bytes a character
_BLOCK_CHARACTERS = 65_536  # of one long text
_LONGEST_WORD = 1000  # how far back a block's end looks for a space
_GENERIC = "TokenizersBackend"


def runs_within(
    items: Iterable[Item], budget: int, cost: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Consecutive items that cost at most `budget` together, or a single one that costs more."""
    run: list[Item] = []
    spent = 0
    for item in items:
        spent += cost(item)
        if run and spent > budget:
            yield run
            run, spent = [], cost(item)
        run.append(item)
    if run:
        yield run


class Text(NamedTuple):
    first: str
    second: str = ""  # empty means no pair, as in transformers

    @property
    def sides(self) -> tuple[str, ...]:
        return self if self.second else (self.first,)


class Tokens(NamedTuple):
    """Held as bytes, which are compact, hashable and quick to join into a batch."""

    ids: bytes  # int32
    types: bytes  # one byte a token

    @property
    def length(self) -> int:
        return len(self.types)


def joined(batch: Sequence[Tokens]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids and types end to end, and each text's length, all int64."""
    each_ids, each_types = zip(*batch, strict=True)
    ids = np.frombuffer(b"".join(each_ids), np.int32)
    types = np.frombuffer(b"".join(each_types), np.uint8)
    lengths = np.fromiter(map(len, each_types), np.int64, len(batch))
    return ids.astype(np.int64), types.astype(np.int64), lengths


def padded(batch: Sequence[Tokens], pad_id: int) -> dict[str, np.ndarray]:
    """The inputs of a transformers model, padded on the right."""
    ids, types, lengths = joined(batch)
    real = np.arange(lengths.max()) < lengths[:, None]
    all_ids, all_types = np.full(real.shape, pad_id, np.int64), np.zeros(real.shape, np.int64)
    all_ids[real], all_types[real] = ids, types
    mask = real.astype(np.int64)
    return {"input_ids": all_ids, "attention_mask": mask, "token_type_ids": all_types}


class _Tokenized(NamedTuple):
    ids: list[int]  # perhaps only those that max_length leaves room for
    total: int  # of the whole text: an estimate, where only its start was tokenized


class _TemplatePart(NamedTuple):
    side: int | None  # the text that goes here, or None for the special token `id`
    id: int
    type: bytes


def _split_budget(budget: int, first: int, second: int) -> list[int]:
    """Divide the budget between a pair. The longer text loses tokens first."""
    shorter = min(first, second, budget // 2)
    return [budget - shorter, shorter] if first > second else [shorter, budget - shorter]


def _blocks(text: str) -> list[slice]:
    """Nearly equal parts, cut before a space where there is one, since no token spans that."""
    count = math.ceil(len(text) / _BLOCK_CHARACTERS)
    even = [len(text) * number // count for number in range(1, count)]
    spaces = [text.rfind(" ", max(0, end - _LONGEST_WORD), end) for end in even]
    ends = [space if space > 0 else end for space, end in zip(spaces, even, strict=True)]
    return list(map(slice, [0, *ends], [*ends, len(text)]))


def _load_pretrained(folder: Path) -> Any:
    """transformers 5 saves a generic tokenizer, such as ModernBERT's, under a name that 4 lacks."""
    file = folder / "tokenizer_config.json"
    saved = read_json(file) if file.exists() else {}
    if saved.get("tokenizer_class") != _GENERIC or hasattr(transformers, _GENERIC):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return transformers.PreTrainedTokenizerFast.from_pretrained(
        folder,
        model_input_names=saved.get("model_input_names", ["input_ids", "attention_mask"]),
        extra_special_tokens={},  # 4 cannot read 5's list, and tokenizer.json has them too
    )


class ClassifierTokenizer:
    def __init__(self, folder: Path, vocabulary: int | None) -> None:
        try:
            self.pretrained = _load_pretrained(folder)
        except Exception as error:
            raise StartupError(
                f"{folder} has no usable tokenizer.json or vocabulary: {error}"
            ) from error
        size = len(self.pretrained)
        if size <= len(self.pretrained.all_special_ids):  # transformers 5 makes up an empty one
            raise StartupError(f"{folder} has no tokenizer: tokenizer.json is missing")
        if vocabulary is not None and size > vocabulary:
            raise StartupError(
                f"{folder}: the tokenizer has {size} tokens, but config.json has {vocabulary}"
            )
        self._backend = getattr(self.pretrained, "backend_tokenizer", None)
        self._templates = {1: self._template("a"), 2: self._template("a", "b")}
        self.shortest = len(self._templates[2])  # a pair, with one token of each text
        self._keeps_end = self.pretrained.truncation_side == "left"
        # With no special tokens, as in GPT-2, an empty text would give the model nothing to read.
        self._blank = [self.pretrained.eos_token_id or 0]

    def _template(self, *sides: str) -> list[_TemplatePart]:
        """Where the tokenizer puts special tokens around one text or two, read from a sample."""
        sample = self.pretrained(*sides, return_special_tokens_mask=True)
        ids = sample["input_ids"]
        types = sample.get("token_type_ids", [0] * len(ids))
        owners = iter([side for side, part in enumerate(self._ids(sides)) for _ in part])
        parts: list[_TemplatePart] = []
        for id_, kind, special in zip(ids, types, sample["special_tokens_mask"], strict=True):
            side = None if special else next(owners)
            if special or not parts or parts[-1].side != side:
                parts.append(_TemplatePart(side, id_, bytes([kind])))
        return parts

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        # Never truncating leaves the tokenizer's state alone, so that threads can share it.
        texts = [text if text.isascii() else well_formed(text) for text in texts]
        if self._backend is not None:  # several times as fast, since it tracks no offsets
            return [
                one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)
            ]
        encoded = self.pretrained(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        return list(encoded["input_ids"])

    def encode(self, texts: Sequence[Text], max_length: int) -> list[Tokens]:
        """What transformers gives with `truncation=True`, which is slow on two long texts."""
        size = (max_length + _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN
        short = [text.first for text in texts if not text.second and len(text.first) <= size]
        plain = self._encode_short(short, max_length)
        if len(short) == len(texts):
            return plain
        known = dict(zip(map(Text, short), plain, strict=True))
        others = [text for text in dict.fromkeys(texts) if text not in known]
        for start in range(0, len(others), _TEXTS_PER_CALL):
            some = others[start : start + _TEXTS_PER_CALL]
            read = self._read({side for text in some for side in text.sides}, size, max_length)
            for text in some:
                known[text] = self._assemble([read[side] for side in text.sides], max_length)
        return [known[text] for text in texts]

    def encode_in_runs(
        self, texts: Sequence[Text], max_length: int
    ) -> Iterator[tuple[list[Tokens], bool]]:
        """Each run's tokens in order, and whether it is the last.

        Two runs go at once, so that the tokenizer's threads work while Python handles the other.
        """
        runs = [
            texts[start : start + _TEXTS_PER_RUN] for start in range(0, len(texts), _TEXTS_PER_RUN)
        ]
        with ThreadPoolExecutor(2, "tokenize") as pool:
            each = pool.map if len(runs) > 1 else map
            encoded = each(self.encode, runs, itertools.repeat(max_length))
            for number, tokens in enumerate(encoded, 1):
                yield tokens, number == len(runs)

    def _encode_short(self, texts: list[str], max_length: int) -> list[Tokens]:
        """Most texts: those with no pair that are read whole. They share special tokens."""
        template = self._templates[1]
        middle = next(place for place, part in enumerate(template) if part.side == 0)
        before, after = (
            Tokens(array("i", [s.id for s in parts]).tobytes(), b"".join(s.type for s in parts))
            for parts in (template[:middle], template[middle + 1 :])
        )
        budget, kind = self.room(1, max_length), template[middle].type
        return [
            Tokens(
                before.ids + array("i", ids).tobytes() + after.ids,
                before.types + kind * len(ids) + after.types,
            )
            if 0 < len(ids) <= budget
            else self._assemble([_Tokenized(ids, len(ids))], max_length)
            for some in runs_within(texts, _CHARACTERS_PER_CALL, len)
            for ids in self._ids(some)
        ]

    def _read(self, texts: set[str], size: int, max_length: int) -> dict[str, _Tokenized]:
        """Tokenize a part of each text, and more of those whose part gave too few tokens.

        No fixed size will do: any number of spaces or control characters can give no token.
        """
        read: dict[str, _Tokenized] = {}
        for some in runs_within(texts, _CHARACTERS_PER_CALL, lambda text: min(len(text), size)):
            for text, ids in zip(some, self._ids([self._trim(t, size) for t in some]), strict=True):
                read[text] = self._read_enough(text, ids, size, max_length)
        return read

    def _read_enough(self, text: str, ids: list[int], size: int, max_length: int) -> _Tokenized:
        """`ids` are the tokens of the `size` characters that were read first."""
        enough = max_length + _SPARE_TOKENS
        if len(text) <= size or len(ids) >= enough:
            return _Tokenized(self._trim(ids, max_length), len(ids) * max(len(text), size) // size)
        ids = []
        for block in self.in_blocks(text, backwards=self._keeps_end):
            ids = block + ids if self._keeps_end else ids + block
            if len(ids) >= enough:
                break
        return _Tokenized(self._trim(ids, max_length), len(ids))

    def in_blocks(self, text: str, *, backwards: bool = False) -> Iterator[list[int]]:
        """All of a text's tokens, in blocks that are not empty."""
        step, unknown = -1 if backwards else 1, [self.pretrained.unk_token_id]
        last: list[int] = []
        for block in checked(_blocks(text)[::step]):
            ids = self._ids([text[block]])[0][::step]
            seam = block.stop if backwards else block.start
            # A huge word is one unknown token, however many blocks it spans.
            same_word = last == ids[:1] == unknown and text[seam - 1 : seam + 1].isalnum()
            last = ids[-1:]
            if ids := ids[same_word:]:
                yield ids[::step]

    def _trim(self, whole: Part, count: int) -> Part:
        return whole[max(len(whole) - count, 0) :] if self._keeps_end else whole[:count]

    def room(self, sides: int, length: int) -> int:
        """What the special tokens leave of `length`, for one text or for two."""
        return length - len(self._templates[sides]) + sides

    def _assemble(self, sides: list[_Tokenized], max_length: int) -> Tokens:
        budget = self.room(len(sides), max_length)
        counts = (
            [budget] if len(sides) == 1 else _split_budget(budget, sides[0].total, sides[1].total)
        )
        return self.with_special_tokens(
            [self._trim(s.ids, n) for s, n in zip(sides, counts, strict=True)]
        )

    def with_special_tokens(self, sides: list[list[int]]) -> Tokens:
        """One text's tokens, or a pair's, among the special ones."""
        ids: list[int] = []
        types = b""
        for side, id_, kind in self._templates[len(sides)]:
            part = [id_] if side is None else sides[side]
            ids += part
            types += kind * len(part)
        return Tokens(array("i", ids or self._blank).tobytes(), types or b"\0")

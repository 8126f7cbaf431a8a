"""Read a JSON body's audio without holding its text: samples as float32, and base64 as bytes."""

import array
import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from shared.audio.decode import EmptyAudioError, Samples
from shared.audio.inputs import SAMPLE_KEYS, InputFormatError, decode_base64
from shared.serving.json_reader import NUMBERS, JsonReader

_LIST_OF_NUMBERS = re.compile(r"\[\s*[-0-9NI]")
_LIST_OF_LISTS = re.compile(r"\[\s*\[")
_ROWS = re.compile(r'(?:\s*+\[[^\[\]{}"]*+\]\s*+,)++')


def _extend(samples: "array.array[float]", numbers: Iterable[Any]) -> None:
    try:
        samples.extend(numbers)
    except (TypeError, OverflowError):
        raise InputFormatError from None


class AudioReader(JsonReader):
    """Where `shared.audio.inputs` takes an array, this gives it a NumPy one."""

    def read_field(self, name: str) -> Any:
        if name != "inputs":
            return self.read_value()
        if self.peek() == "[" and not self.looking_at(_LIST_OF_NUMBERS):
            return self.read_list(self._read_clip)
        return self._read_clip()

    def _read_clip(self) -> Any:
        if self.peek() == '"':
            return self._read_file()
        if self.peek() != "{":
            return self._read_samples()
        readers = dict.fromkeys(SAMPLE_KEYS, self._read_samples) | {"bytes": self._read_file}
        return self.read_object(lambda name: readers.get(name, self.read_value)())

    def _read_file(self) -> Any:
        return decode_base64(self.string_parts()) if self.peek() == '"' else self.read_value()

    def _read_samples(self) -> Any:
        samples = array.array("f")
        if self.looking_at(_LIST_OF_LISTS):
            return self._read_rows(samples)
        if not self.looking_at(_LIST_OF_NUMBERS):
            return self.read_value()
        self.count_container()
        self._read_row(samples)
        return np.frombuffer(samples, np.float32)

    def _read_row(self, samples: "array.array[float]") -> int:
        if self.peek() != "[":
            raise InputFormatError
        before = len(samples)
        for _ in self.each_item():
            while run := self.read_run(NUMBERS):
                _extend(samples, run)
            if self.peek() in ("[", "{", '"'):
                raise InputFormatError
            _extend(samples, [self.read_scalar()])
        return len(samples) - before

    def _read_rows(self, samples: "array.array[float]") -> Samples:
        """One row for each channel or for each frame. Rows are not kept, so they do not count."""
        self.count_container()
        widths: set[int] = set()
        for _ in self.each_item():
            if rows := self.read_run(_ROWS):
                widths.update(map(len, rows))
                _extend(samples, itertools.chain.from_iterable(rows))
            widths.add(self._read_row(samples))
            if len(widths) > 1:
                raise InputFormatError
            if not samples:
                raise EmptyAudioError
        return np.frombuffer(samples, np.float32).reshape(-1, widths.pop())

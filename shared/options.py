"""A request's `parameters`, read one name at a time."""

import heapq
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from loguru import logger

from shared import values
from shared.errors import RequestError

Default = TypeVar("Default")

_NESTED = ("generate_kwargs", "generation_parameters")


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise values.refusal(name, "an object", value)
    return value


class Parameters:
    """Each reader gives its default for an absent or null value. Call `finish` last."""

    def __init__(self, data: Any) -> None:
        if not isinstance(data, Mapping):
            raise RequestError("The request must be an object with 'inputs'")
        given = _mapping("parameters", data.get("parameters"))
        nested = [_mapping(name, holder.get(name)) for holder in (data, given) for name in _NESTED]
        self._given = {
            name: value
            for layer in (*nested, given)
            for name, value in layer.items()
            if value is not None and name not in _NESTED
        }
        self._unread = set(self._given)

    def raw(self, name: str) -> Any:
        self._unread.discard(name)
        return self._given.get(name)

    def integer(self, name: str, default: Default, low: int, high: int) -> int | Default:
        value = self.raw(name)
        return default if value is None else values.to_integer(name, value, low, high)

    def number(self, name: str, default: Default, low: float, high: float) -> float | Default:
        value = self.raw(name)
        return default if value is None else values.to_number(name, value, low, high)

    def flag(self, name: str, default: Default) -> bool | Default:
        value = self.raw(name)
        return default if value is None else values.to_flag(name, value)

    def choice(self, name: str, default: Default, choices: Sequence[str]) -> str | Default:
        value = self.raw(name)
        return default if value is None else values.to_choice(name, value, choices)

    def text(self, name: str, default: Default, longest: int) -> str | Default:
        value = self.raw(name)
        return default if value is None else values.to_text(name, value, longest)

    def finish(self, *, strict: bool) -> None:
        """Refuse the names that nothing read, or warn of them."""
        if not self._unread:
            return
        names = heapq.nsmallest(10, map(str, self._unread))
        listed = ", ".join(reprlib.repr(name) for name in names)
        if strict:
            raise RequestError(f"Unknown parameters: {listed}", parameter=names[0])
        logger.warning("Ignoring unknown parameters: {}", listed)

"""A request's `parameters`, read one name at a time.

The call that reads a parameter is its only declaration: `describe` derives the schema from it.
"""

import contextlib
import copy
import heapq
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from loguru import logger

from shared import values
from shared.errors import RequestError

Default = TypeVar("Default")
Schema = dict[str, Any]  # JSON Schema

_NESTED = ("generate_kwargs", "generation_parameters")


def as_object(name: str, value: Any) -> Mapping[str, Any]:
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
        given = as_object("parameters", data.get("parameters"))
        nested = [as_object(name, holder.get(name)) for holder in (data, given) for name in _NESTED]
        self._given = {
            name: value
            for layer in (*nested, given)
            for name, value in layer.items()
            if value is not None and name not in _NESTED
        }
        self._unread = set(self._given)
        self.schemas: dict[str, Schema] = {}  # of those read so far

    def raw(self, name: str, schema: Schema | None = None) -> Any:
        """`schema` describes a value that the caller checks itself."""
        self._unread.discard(name)
        self.schemas[name] = schema or self.schemas.get(name, {})
        return self._given.get(name)

    def _declare(self, name: str, kind: str, default: object, **limits: Any) -> Any:
        stated = {} if default is None else {"default": default}
        return self.raw(name, {"type": kind, **limits, **stated})

    def integer(self, name: str, default: Default, low: int, high: int) -> int | Default:
        value = self._declare(name, "integer", default, minimum=low, maximum=high)
        return default if value is None else values.to_integer(name, value, low, high)

    def number(self, name: str, default: Default, low: float, high: float) -> float | Default:
        value = self._declare(name, "number", default, minimum=low, maximum=high)
        return default if value is None else values.to_number(name, value, low, high)

    def flag(self, name: str, default: Default) -> bool | Default:
        value = self._declare(name, "boolean", default)
        return default if value is None else values.to_flag(name, value)

    def choice(self, name: str, default: Default, choices: Sequence[str]) -> str | Default:
        value = self._declare(name, "string", default, enum=list(choices))
        return default if value is None else values.to_choice(name, value, choices)

    def text(self, name: str, default: Default, longest: int) -> str | Default:
        value = self._declare(name, "string", default, maxLength=longest)
        return default if value is None else values.to_text(name, value, longest)

    def texts(self, name: str, most: int, longest: int) -> tuple[str, ...]:
        """A list of strings. One string alone is a list of one, as a form sends it."""
        item = {"type": "string", "maxLength": longest}
        value = self.raw(name, {"type": "array", "items": item, "maxItems": most})
        listed = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if len(listed) > most:
            raise values.refusal(name, f"a list of at most {most} strings", value)
        return tuple(values.to_text(name, one, longest) for one in listed)

    def unread(self) -> "Parameters":
        """A view without the names read so far, so that a shared reader skips a handler's own."""
        view = copy.copy(self)
        view._given = {name: self._given[name] for name in self._unread}
        return view

    def finish(self, *, strict: bool) -> None:
        """Refuse the names that nothing read, or warn of them."""
        if not self._unread:
            return
        names = heapq.nsmallest(10, map(str, self._unread))
        listed = ", ".join(reprlib.repr(name) for name in names)
        if strict:
            raise RequestError(f"Unknown parameters: {listed}", parameter=names[0])
        logger.warning("Ignoring unknown parameters: {}", listed)


def one_or_more(item: Schema, **limits: Any) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item, **limits}]}


def describe(read: Callable[[Parameters], object]) -> dict[str, Schema]:
    """The schema of each parameter that `read` reads."""
    parameters = Parameters({})
    with contextlib.suppress(RequestError):  # `read` may require a parameter, and gets none
        read(parameters)
    return parameters.schemas

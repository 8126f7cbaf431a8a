"""Read typed values that may arrive as strings, from query strings or the environment."""

import math
import re
import reprlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from shared.errors import RequestError

_FLAGS = {"true": True, "1": True, "yes": True, "on": True}
_FLAGS |= {"false": False, "0": False, "no": False, "off": False}
_SURROGATE = re.compile("[\ud800-\udfff]")
_BLOCK = 1_000_000  # characters
_LONGEST_WORD = 10_000  # converting a longer string would only copy it, or quote it in an error


def _is_overlong(value: Any) -> bool:
    return isinstance(value, str) and len(value) > _LONGEST_WORD


def refusal(name: str, allowed: str, value: Any) -> RequestError:
    too_long_to_print = isinstance(value, int) and value.bit_length() > 128
    shown = "a huge number" if too_long_to_print else reprlib.repr(value)
    return RequestError(f"{name} must be {allowed}, got {shown}", parameter=name)


def _as_float(value: Any) -> float:
    """NaN for anything that is not a number, so that every range test fails."""
    if isinstance(value, bool) or not isinstance(value, int | float | str) or _is_overlong(value):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


def to_number(name: str, value: Any, low: float, high: float) -> float:
    number = _as_float(value)
    if not low <= number <= high:
        raise refusal(name, f"a number between {low:g} and {high:g}", value)
    return number


def to_integer(name: str, value: Any, low: int, high: int) -> int:
    number = _as_float(value)
    if number.is_integer():
        # A 64-bit seed does not survive the trip through a float.
        exact = isinstance(value, int) or (isinstance(value, str) and value.strip().isdecimal())
        integer = int(Decimal(value)) if exact else int(number)  # `int` refuses 4,301 zeros
        if low <= integer <= high:
            return integer
    raise refusal(name, f"a whole number between {low} and {high}", value)


def to_flag(name: str, value: Any) -> bool:
    if isinstance(value, str) and not _is_overlong(value):
        flag = _FLAGS.get(value.strip().lower())
    else:
        flag = bool(value) if isinstance(value, int) and value in (0, 1) else None
    if flag is None:
        raise refusal(name, "true or false", value)
    return flag


def to_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if isinstance(value, str | bool) and not _is_overlong(value):
        for choice in choices:
            if str(value).strip().lower() == choice.lower():
                return choice
    raise refusal(name, f"one of {', '.join(choices)}", value)


def to_text(name: str, value: Any, longest: int) -> str:
    if isinstance(value, int) and value.bit_length() < 128:
        # The container turns "2024" and "true" in a query string into a number and a boolean.
        value = str(value).lower()
    if not isinstance(value, str) or len(value) > longest:
        raise refusal(name, f"a string of at most {longest} characters", value)
    return well_formed(value)


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON allows and tokenizers refuse. The length is kept."""
    if text.isascii():
        return text
    if len(text) <= _BLOCK:
        return text.encode("utf-8", "replace").decode()
    # A long text is seldom changed, and then is not copied.
    starts = range(0, len(text), _BLOCK)
    if not any(_SURROGATE.search(text, start, start + _BLOCK) for start in starts):
        return text
    return "".join(well_formed(text[start : start + _BLOCK]) for start in starts)

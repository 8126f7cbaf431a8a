"""Codes that a spreadsheet stores as numbers, and pads with zeros to show: ids and postcodes."""

import functools
import re

# A place for a digit, or else text: in quotes, escaped, or a mark that needs neither.
_PART = re.compile(r'([0#])|"([^"]*)"|\\(.)|([-+/(): ])')
_COLOUR_OR_LOCALE = re.compile(r"\[(?:[A-Za-z]+\d*|\$-\w+)\]")


@functools.cache
def _mask(number_format: str) -> list[tuple[str, str]] | None:
    """Each part's digit place or text. None for an amount, a date or any other format."""
    positive = _COLOUR_OR_LOCALE.sub("", number_format.partition(";")[0])
    if _PART.sub("", positive):
        return None
    parts = [(place, "".join(text)) for place, *text in _PART.findall(positive)]
    places = "".join(place for place, _ in parts)
    return parts if len(places) > 1 and places[0] == "0" else None


def as_code(number: float, number_format: str | None) -> str | None:
    """123 with the format `00000` is "00123". Other numbers stay numbers, and give None."""
    mask = _mask(number_format or "")
    if mask is None or number < 0 or number % 1:
        return None
    places = sum(bool(place) for place, _ in mask)
    digits = str(int(number)).zfill(places)
    spare = len(digits) - places  # the first place takes the digits that have none
    groups = iter([digits[: spare + 1], *digits[spare + 1 :]])
    return "".join(next(groups) if place else text for place, text in mask)

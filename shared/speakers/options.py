"""What a request asks about its speakers."""

import unicodedata
from dataclasses import dataclass, field

from shared import values
from shared.errors import RequestError
from shared.options import Parameters
from shared.settings import MEBIBYTE

MOST_SPEAKERS = 100
MOST_REFERENCES = 32
NAMES, REFERENCES = "known_speaker_names", "known_speaker_references"

_LONGEST_NAME = 100
_LONGEST_REFERENCE = 32 * MEBIBYTE  # characters of base64
_BREAKS_A_LINE = ("Cc", "Zl", "Zp")  # Unicode's categories of controls and line separators


@dataclass(frozen=True)
class SpeakerOptions:
    min_speakers: int = 1
    max_speakers: int = MOST_SPEAKERS
    names: tuple[str, ...] = ()  # a name that has several samples is repeated
    references: tuple[str, ...] = field(default=(), repr=False)  # a data URL for each name


def _read_counts(parameters: Parameters) -> tuple[int | None, int | None]:
    exact, fewest, most = (
        parameters.integer(f"{kind}_speakers", None, 1, MOST_SPEAKERS)
        for kind in ("num", "min", "max")
    )
    if fewest and most and fewest > most:
        raise values.refusal("min_speakers", f"at most max_speakers, which is {most}", fewest)
    if exact and fewest and exact < fewest:
        raise values.refusal("num_speakers", f"at least min_speakers, which is {fewest}", exact)
    if exact and most and exact > most:
        raise values.refusal("num_speakers", f"at most max_speakers, which is {most}", exact)
    return exact or fewest, exact or most


def _checked_name(name: str) -> str:
    name = name.strip()
    if not name or any(unicodedata.category(letter) in _BREAKS_A_LINE for letter in name):
        raise values.refusal(NAMES, "names of one line each", name)
    return name


def read_speakers(parameters: Parameters, implied: bool = False) -> SpeakerOptions | None:
    """None if the request wants no speakers. `implied` says that its format needs them."""
    asked = parameters.flag("speakers", None)
    fewest, most = _read_counts(parameters)
    names = tuple(map(_checked_name, parameters.texts(NAMES, MOST_REFERENCES, _LONGEST_NAME)))
    references = parameters.texts(REFERENCES, MOST_REFERENCES, _LONGEST_REFERENCE)
    if len(names) != len(references):
        raise RequestError(
            f"{NAMES} and {REFERENCES} must be equally long, got {len(names)} and "
            f"{len(references)}",
            parameter=REFERENCES,
        )
    if not (asked or implied or fewest or most or names):
        return None
    if asked is False:
        allowed = "true or left out with diarized_json, a number of speakers or known speakers"
        raise values.refusal("speakers", allowed, False)
    return SpeakerOptions(fewest or 1, most or MOST_SPEAKERS, names, references)

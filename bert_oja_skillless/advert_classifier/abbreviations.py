"""Whether a full stop belongs to an abbreviation or an ordinal, and so ends no sentence.

The segmenter knows a list of abbreviations for each language, and adverts make up their own.
So these rules go by the form of the word and by its neighbours.
"""

import re

from advert_classifier.openers import OPENERS, starts_sentence

_CONTEXT = 40  # characters on each side of the stop
_PUNCTUATION = "\"'()[]«»„“”‘’,;:"

# Short parts joined by stops, one of them a lone letter: "o.a", "m.in", "bl.a", but not "Vue.js".
_DOTTED = re.compile(r"(?=(?:.*\.)?\w(?:\.|$))[^\W\d]{1,4}(?:\.[^\W\d]{1,3})+")
# A word cut off before a vowel ends in consonants that end no whole word: "incl", "kaufm", "insb".
_CUT_SHORT = re.compile(r".*(?:[aeiouäöüz].*(?:[bcdfgk]l|[^c]t[lr]|[fk][mn]|ch[lnr])|nsb)")
_CUT_SHORT_IS_WHOLE = ("pl", "ru")  # in Slavic languages, whole words end so too
_NO_VOWEL = re.compile(r"[b-df-hj-np-tv-xz]{2,5}")
# No rule tells these from whole words.
_ALWAYS = frozenset(("approx", "appr", "aprox", "ca", "esp", "max", "min", "mind", "np"))
_BEFORE_NUMBERS = frozenset(("art", "env", "est", "ext", "no", "nr", "ref", "tel"))
_MONTH = re.compile(
    r"(?:januar|jänner|februar|märz|marts|april|mai|maj|juni|juli|august|september|oktober"
    r"|november|de[cz]ember|jan|feb|mär|apr|jun|jul|aug|sept?|okt|nov|de[cz])\b",
    re.IGNORECASE,
)
# A German sentence does not end one word after these: "im 2. Jahr", "eine med. Ausbildung".
_BEFORE_ORDINALS = frozenset(("am", "beim", "das", "dem", "den", "der", "im", "vom", "zum", "zur"))
_BEFORE_ADJECTIVES = frozenset(("eine", "einem", "einen", "einer", "eines", "zum", "zur"))
_INFLECTED = ("e", "em", "en", "er", "es", "t")
# These end a list or a firm's name, and so they often end the sentence too.
_AND_SO_ON = frozenset("etc usw usf uvm u.v.m u.a.m ecc enz itd itp osv т.д т.п".split())  # noqa: SIM905
_FIRMS = frozenset(("inc", "ltd", "co", "corp", "plc", "e.v", "s.a", "b.v", "n.v", "s.l", "s.r.l"))
# A lone capital after one of these is a grade, and no initial: "Klasse B".
_GRADED = re.compile(
    r".*(?:klassen?|kategorie|führerschein|gruppe|stufe|niveau|class|category|grade|level|licen[cs]e"
    r"|permis|cat[eé]gor[ií][ea]|carnet|permiso|patente|rijbewijs|jazdy|kørekort|typ[eo]?)|kl\.|kat\.",
    re.IGNORECASE,
)


def ends_despite_abbreviation(text: str, end: int) -> bool:
    """Whether a sentence ends at a stop that the segmenter takes for an initial's, or the like."""
    *_, earlier, word = ["", "", *text[max(0, end - _CONTEXT) : end - 1].split()]
    after = text[end : end + _CONTEXT].lstrip()
    word = word.lstrip(_PUNCTUATION).rpartition("/")[2]
    if word.lower() in _AND_SO_ON:
        return after[:1].isupper()
    if word.lower() in _FIRMS or (len(word) > 1 and word.isalpha() and word.isupper()):
        return starts_sentence(after)
    if not (len(word) == 1 and word.isupper()) or (len(earlier) == 2 and earlier[1] == "."):
        return False  # "z. B. Ihre Zeugnisse"
    return starts_sentence(after) or (bool(_GRADED.fullmatch(earlier)) and not after[:1].islower())


def is_abbreviation_stop(text: str, end: int, language: str) -> bool:
    """`end` is just past a mark at which the segmenter ends a sentence."""
    before = text[max(0, end - _CONTEXT) : end - 1].split()
    after = text[end : end + _CONTEXT].split()
    if text[end - 1] != "." or not before or not after or text[end - 2].isspace():
        return False
    word = before[-1].lstrip(_PUNCTUATION).rpartition("/")[2]
    earlier = before[-2].lower() if len(before) > 1 else ""
    following = after[0].strip(f"{_PUNCTUATION}.!?")
    if following.istitle() and following.lower() in OPENERS:
        return False
    if word.isdecimal():
        return len(word) <= 2 and (earlier in _BEFORE_ORDINALS or bool(_MONTH.match(following)))
    if earlier[:1].isdecimal() and following.istitle() and word in ("min", "max", "p.a", "p.m"):
        return False  # a unit: "30 min. Parking is free"
    if ".-" in word or _DOTTED.fullmatch(word):
        return True
    word = word.rpartition("-")[2]
    if not (word.isalpha() and (word.islower() or word.istitle())):
        return False
    # An author who uses capitals would start a sentence with one.
    in_lower_case = following.isalpha() and following.islower() and following not in OPENERS
    if in_lower_case and not text.islower():
        return True
    return _looks_shortened(word, earlier, following, language)


def _looks_shortened(word: str, earlier: str, following: str, language: str) -> bool:
    lower = word.lower()
    amount = following[:1].isdecimal() or following.startswith(("€", "$", "£", "+"))
    if lower in _BEFORE_NUMBERS or (lower, language) == ("mind", "en"):
        return amount
    if lower in _ALWAYS:
        return True
    if _CUT_SHORT.fullmatch(lower):
        return language not in _CUT_SHORT_IS_WHOLE
    if _NO_VOWEL.fullmatch(word):
        return language != "en"  # where it is more often a skill, such as "sql" or "html"
    return earlier in _BEFORE_ADJECTIVES and word.islower() and not word.endswith(_INFLECTED)

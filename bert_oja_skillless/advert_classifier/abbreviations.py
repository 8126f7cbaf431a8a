"""Whether a full stop belongs to an abbreviation or an ordinal, and so ends no sentence.

The segmenter knows a list of abbreviations for each language, and adverts make up their own.
So these rules go by the form of the word and by its neighbours.
"""

import re

_REACH = 40  # characters on each side of the stop
_PUNCTUATION = "\"'()[]«»„“”‘’,;:"

# With a capital, these open a sentence whatever came before: "Meals are incl. We also pay".
_OPENERS = frozenset(
    """we you your our the this these it they he she if as in an and but for there please apply
    wir sie du ihre ihr dein deine unser unsere der die das ein eine es wenn bei für mit bitte
    nous vous votre vos notre le la les une il elle el los las un una
    wij jij je jouw onze het een de dit vi vores din det""".split()  # noqa: SIM905
)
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


def is_abbreviation_stop(text: str, end: int, language: str) -> bool:
    """`end` is just past a mark at which the segmenter ends a sentence."""
    before = text[max(0, end - _REACH) : end - 1].split()
    after = text[end : end + _REACH].split()
    if text[end - 1] != "." or not before or not after or text[end - 2].isspace():
        return False
    word = before[-1].lstrip(_PUNCTUATION).rpartition("/")[2]
    earlier = before[-2].lower() if len(before) > 1 else ""
    following = after[0].strip(f"{_PUNCTUATION}.!?")
    if following.istitle() and following.lower() in _OPENERS:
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
    in_lower_case = following.isalpha() and following.islower() and following not in _OPENERS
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

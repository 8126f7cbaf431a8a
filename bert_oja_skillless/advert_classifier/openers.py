"""Words whose capital shows that a sentence starts, where the punctuation leaves it in doubt."""

import re

# With a capital, these open a sentence whatever came before: "Meals are incl. We also pay".
OPENERS = frozenset(
    """we you your our the this these it they he she if as in an and but for there please apply
    wir sie du ihre ihr dein deine unser unsere der die das ein eine es wenn bei für mit bitte
    nous vous votre vos notre le la les une il elle el los las un una
    wij jij je jouw onze het een de dit vi vores din det""".split()  # noqa: SIM905
)
# Adverts often start a sentence with these. They are no names, but may follow "incl." or "ggf.".
_STARTERS = frozenset(
    """a i ability able about additionally all also are at be being benefits candidates do each
    excellent experience familiarity fluent good have here how however ideally join knowledge must
    my on previous proven required requirements responsibilities salary send skills so some strong
    that their to together understanding we what when while who why will with working
    auch außerdem berufserfahrung bewerben dabei dann darüber diese erfahrung erste gute
    idealerweise im kenntnisse sehr was zudem
    bonne ce cette connaissance dans en expérience maîtrise pour
    buscamos conocimientos experiencia ofrecemos se
    cerchiamo conoscenza esperienza offriamo si
    als daarnaast ervaring kennis""".split()  # noqa: SIM905
)
_PARTICLES = frozenset(("an", "de", "du", "el", "il", "la", "las", "le", "les", "los"))
_TWO_WORDS = re.compile(r"\W*(\w+)(\.?)\s*(\w?)")


def _is_among(words: frozenset[str], text: str) -> bool:
    if not (found := _TWO_WORDS.match(text)):
        return False
    word, stop, next_letter = found.groups()
    if not word.istitle() or word.lower() not in words or (stop and len(word) == 1):
        return False
    in_a_surname = word.lower() in _PARTICLES and next_letter.isupper()  # "J. De Vries"
    return not in_a_surname


def opens_sentence(text: str) -> bool:
    """Whether the text's first word has its capital only at the start of a sentence."""
    return _is_among(OPENERS, text)


def starts_sentence(text: str) -> bool:
    """Whether the text's first word is likelier to start a sentence than to go on with a name."""
    return opens_sentence(text) or _is_among(_STARTERS, text)

import math
import re

import pytest

from shared.options import Parameters
from shared.speech.engine import Decoding, Passage, SpeechOptions, TokenScore
from shared.speech.parameters import read_speech_options
from shared.speech.respelling import respell

KEYWORDS = ["Kubernetes", "Grafana", "Jeanne d'Arc", "Unesco", "C++", "Loki", "東京"]


def decoding(text, language="en", chance=0.4):
    """A bar parts two passages. Tokens have two letters, or one byte of a wide character."""
    passages = []
    for part in text.split("|"):
        pieces = re.findall(rb" ?[A-Za-z]{1,2}| ?.", part.encode())
        scores = tuple(TokenScore(piece, math.log(chance)) for piece in pieces)
        passages.append(Passage(part, tuple(map(sum, pieces)), scores=scores))
    return Decoding(tuple(passages), True, language=language)


@pytest.mark.parametrize(
    ("plain", "prompted", "expected"),
    [
        (
            " We run cuber netties.| It is fine.",
            " We ran, Kubernetes, It Is Fine,",
            " We run Kubernetes.| It is fine.",
        ),
        (
            " Voici je n'arc, de l'UNESCO.",
            " Voici Jeanne, d'Arc de l'Unesco",
            " Voici Jeanne d'Arc, de l'Unesco.",
        ),
        (" Loki and graph Anna.", " Loki, Grafana.", " Loki and Grafana."),
        (" Graph Anna.", " Grafana,", " Grafana."),
        (" Thank you.", " Kubernetes, Grafana, Loki.", " Thank you."),
        (" Thank you.", " Grafana.", " Thank you."),
        (
            " It looks good to me.",
            " Kubernetes, Grafana, Unesco, Loki, C++.",
            " It looks good to me.",
        ),
        (" The plain one stays.", " A prompted one goes.", " The plain one stays."),
        ("", " Loki.", ""),
    ],
)
def test_only_keywords_that_were_said_are_taken(plain, prompted, expected):
    found = respell(decoding(plain), decoding(prompted), KEYWORDS)
    assert found.text == expected.replace("|", "")
    assert found.tokens == decoding(expected).tokens


@pytest.mark.parametrize(
    ("plain", "chance", "prompted", "keyword_chance", "replaced"),
    [
        (" Hold on.", 0.6, " Wood on.", 0.9, False),
        (" Hold on.", 0.2, " Wood on.", 0.9, True),
        (" It would.", 0.95, " It Wood.", 0.99, False),
        (" Mr Would.", 0.6, " Mr Wood.", 0.5, False),
        (" Mr Would.", 0.6, " Mr Wood.", 0.9, True),
        (" Mr wood.", 0.99, " Mr Wood.", 0.6, True),
    ],
)
def test_a_word_that_the_model_was_sure_of_stays(plain, chance, prompted, keyword_chance, replaced):
    both = decoding(plain, chance=chance), decoding(prompted, chance=keyword_chance)
    assert respell(*both, ["Wood"]).text == (prompted if replaced else plain)


@pytest.mark.parametrize(
    "given", ["Hale,Thornton, 1,000", "Hale ;Thornton\n1,000", "Hale、Thornton，1,000"]
)
def test_terms_are_parted_as_people_type_them(given):
    options = read_speech_options(Parameters({"parameters": {"hotwords": given}}), SpeechOptions())
    assert options.keywords == ("Hale", "Thornton", "1,000")


def test_text_without_spaces():
    found = respell(
        decoding("明日は当京へ行く", "ja"), decoding("明日わ東京へ行く", "ja"), KEYWORDS
    )
    assert found.text == "明日は東京へ行く"

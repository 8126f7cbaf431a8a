import re

import pytest

from shared.speech.engine import Decoding, Passage, TokenScore
from shared.speech.keywords import respell

KEYWORDS = ["Kubernetes", "Grafana", "Jeanne d'Arc", "Unesco", "C++", "Loki", "東京"]


def decoding(text, language="en"):
    """A bar parts two passages. Tokens have two letters, or one byte of a wide character."""
    passages = []
    for part in text.split("|"):
        pieces = re.findall(rb" ?[A-Za-z]{1,2}| ?.", part.encode())
        scores = tuple(TokenScore(piece, -0.1) for piece in pieces)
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


def test_text_without_spaces():
    found = respell(
        decoding("明日は当京へ行く", "ja"), decoding("明日わ東京へ行く", "ja"), KEYWORDS
    )
    assert found.text == "明日は東京へ行く"

"""Splitting adverts."""

import pytest
from advert_classifier.sentences import split
from hypothesis import given, settings
from hypothesis import strategies as st

MARKS = "•●▪✓\uf0b7-–*·+>\ufeff\ufe0f\u200b"
FRAGMENTS = [
    *MARKS,
    *("\n", "\r\n", "\n\n", " ", "\t", "\xa0", "\u2028", ". ", ".", "!", "? ", "。", ",", ":"),
    *("We use", "e.g.", "Node.js", "3.5 years", "z. B.", "1. ", "(", ")", '"', "'", "and"),
    *("😀", "é", "中文", "\0", "a line that is long enough to have been wrapped"),
]
ADVERTS = st.lists(st.sampled_from(FRAGMENTS) | st.text("aZ.İß ", max_size=4), max_size=40)


def texts(advert):
    return [sentence.text for sentence in split(advert)]


def assert_nothing_lost(advert):
    position = 0
    for text, start, end in [*split(advert), (None, len(advert), None)]:
        assert start >= position
        assert all(c.isspace() or c in MARKS for c in advert[position:start])
        if text is not None:
            assert text and text == text.strip() == advert[start:end]
        position = end


@settings(max_examples=400)
@given(ADVERTS.map("".join))
def test_offsets_are_exact_and_only_spaces_and_bullets_are_left_out(advert):
    assert_nothing_lost(advert)


@pytest.mark.parametrize(
    "sentences",
    [
        ["We use e.g. Node.js, ASP.NET and .NET Core.", "You have 3.5 years of C++.", "Apply!"],
        ["A B.Sc. in maths, i.e. Algebra, is a plus.", "Write to jobs@example.com today."],
        ["Sie kennen z. B. Java bzw. Python, ggf. Go.", "Wir bieten u.a. Obst.", "Ab 1. Mai frei."],
        ["Vous parlez anglais ?", "Contactez M. Dupont !", "Poste de développeur·se."],
        ["Buscamos un analista.", "¿Tienes experiencia?", "Habla con la Sra. García."],
        ["You know SQL.", "You lead a team.", "We pay well.", "It is fun."],
        ["We need you.", "5 years of sales help.", "Salary is 40k - 50k."],
    ],
)
def test_running_text(sentences):
    assert texts(" ".join(sentences)) == sentences


@pytest.mark.parametrize(
    ("advert", "expected"),
    [
        ("", []),
        (" \n•\n-----\n", []),
        ("我们需要你。你会Python吗？好", ["我们需要你。", "你会Python吗？", "好"]),
        (
            "\ufeffYOUR PROFILE\r\n- SQL\r\n* Go\r\n\uf0b7\tC\r\n-Java\r\n✔️ Rust",
            ["YOUR PROFILE", "SQL", "Go", "C", "Java", "Rust"],
        ),
        ("Skills: • SQL • Excel", ["Skills:", "SQL", "Excel"]),
        ("python\nsql\ngit", ["python", "sql", "git"]),
        ("1. Plan work\n2. Lead teams. Hire.", ["1. Plan work", "2. Lead teams.", "Hire."]),
        (">3 years\n+49 30 1234\n- 5 days", [">3 years", "+49 30 1234", "5 days"]),
        (
            "You will design and maintain the data\r\npipelines of our bank. Apply now.",
            ["You will design and maintain the data\r\npipelines of our bank.", "Apply now."],
        ),
        (
            "You know Java,\nPython and\nGo\nPay",
            ["You know Java,\nPython and\nGo", "Pay"],
        ),
        (
            "Wir und Sie\nMind. 3 Jahre\nWe need you. 5 days a week.",
            ["Wir und Sie", "Mind. 3 Jahre", "We need you.", "5 days a week."],
        ),
        ("Java,\n- Go,\n\nC,\nb) R", ["Java,", "Go,", "C,", "b) R"]),
    ],
)
def test_layout(advert, expected):
    assert texts(advert) == expected


def test_a_paragraph_longer_than_the_segmenters_window():
    sentences = [f"We use e.g. Java in {number} teams." for number in range(700)]
    assert texts(" ".join(sentences)) == sentences


@pytest.mark.parametrize("unit", ["'", "a. '", " ", "- ", ".", "a,\n"])
def test_long_runs_of_one_thing(unit):
    assert_nothing_lost("A" + unit * 30_000 + "z")

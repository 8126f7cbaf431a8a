"""Splitting adverts."""

import html

import pytest
from advert_classifier.markup import plain_text
from advert_classifier.sentences import split
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.errors import RequestError

MARKS = "•●▪✓\uf0b7-–*·+>\ufeff\ufe0f\u200b"
FRAGMENTS = [
    *MARKS,
    *("\n", "\r\n", "\n\n", " ", "\t", "\xa0", "\u2028", ". ", ".", "!", "? ", "。", ",", ":"),
    *("We use", "e.g.", "Node.js", "3.5 years", "z. B.", "1. ", "(", ")", '"', "'", "and"),
    *(
        "😀",
        "é",
        "中文",
        "۔",
        "．",
        "»",
        "«",
        "<",
        "You",
        "B",
        "\0",
        "a line that is long enough to have been wrapped",
    ),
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
    "sentence",
    [
        "You know our tools, incl. Python and SQL.",
        "The pay is approx. EUR 40,000 excl. Bonus.",
        "You have min. 3 years and min. B2 English.",
        "Gehalt inkl. Bonus, zzgl. Spesen.",
        "Abgeschl. kaufm. Ausbildung.",
        "Kenntnisse, insb. Excel.",
        "Sie sind Dipl.-Ing. Maschinenbau.",
        "Eintritt: 1. Januar 2027.",
        "Ab dem 3. Lehrjahr gibt es mehr.",
        "Sie lesen techn. Zeichnungen für elektr. Anlagen und eine med. Akte.",
        "Je werkt met o.a. Python.",
        "Znasz m.in. Python, np. Django.",
        "Du arbejder med bl.a. Python og f.eks. Django.",
        "Vi använder t.ex. Python.",
        "You have a relev. degree.",
    ],
)
def test_an_abbreviation_ends_no_sentence(sentence):
    assert texts(sentence) == [sentence]


@pytest.mark.parametrize(
    "first",
    [
        *(f"You know {skill}." for skill in ("design", "Lisp", "kubectl", "npm", "html", "Vue.js")),
        "Run a campaign.",
        "Keep an open mind.",
        "The team has 12.",
        "Sie wohnen in Köln.",
    ],
)
def test_a_whole_word_still_ends_one(first):
    assert texts(f"{first} Knowledge helps.") == [first, "Knowledge helps."]


@pytest.mark.parametrize(
    ("advert", "expected"),
    [
        ("", []),
        (
            "<h2>Skills</h2><ul><li>SQL,<li>go and<li>git</ul>Pay",
            ["Skills", "SQL,", "go and", "git", "Pay"],
        ),
        ("<P>R&amp;D in K&ouml;ln&nbsp;&#8211; <b>now</b>!</P>", ["R&D in Köln – now!"]),
        ("<p>You know\n   Py<i>thon</i>. Apply</p>", ["You know Python.", "Apply"]),
        ("<style>p {}</style><p>A<script>x = '<p>B'</script><!-- C --></p>", ["A"]),
        ('<div style="display: none"><p>A</p></div><p hidden>B</p><p>C</p>', ["C"]),
        ("SQL<br>Go</br>C</p>R", ["SQL", "Go", "C", "R"]),
        ("<table><tr><td>Pay<td>40k</table>", ["Pay", "40k"]),
        ("&lt;p&gt;R&amp;amp;D&lt;/p&gt;&lt;p&gt;Go&lt;/p&gt;", ["R&D", "Go"]),
        ("<b>Skills</b>\n- SQL\n- <3 years, a < b", ["Skills", "SQL", "<3 years, a < b"]),
        ('<meta charset="latin-1"><p>Köln 😀</p>', ["Köln 😀"]),
        ("<html><body><p>A</p></body></html><p>B</p>", ["A", "B"]),
    ],
)
def test_html(advert, expected):
    assert texts(plain_text(advert)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "if a<b then stop",
        "a<b",
        "a<b and c>d",
        "x<y, x<=z, <3 and </3",
        "0<i<n for x=1 or n>2",
        "List<String> and Map<K, V>",
        "Mail <jobs@example.com> or see <https://example.com/a?id=1>",
        "Join <ORGANIZATION> in <your city>",
        "pay<budget isn't \"fair",
        "Why <? or <! or <> here",
        "You know <xml> and <template> tags",
    ],
)
@pytest.mark.parametrize("frame", ["{}\n\nNext", "<p>{}</p><p><b>Next</b></p>"])
def test_html_keeps_a_bracket_that_opens_no_tag(text, frame):
    assert plain_text(frame.format(text)) == f"{text}\n\nNext"


@pytest.mark.parametrize(
    ("advert", "expected"),
    [
        ("<html><head><title>Welder &amp; fitter</title></head>Apply", "Welder & fitter\n\nApply"),
        ("<title>Welder</title>\nTIG\nMIG", "Welder\n\nTIG\nMIG"),
        ("<title>Welder<p>TIG</p>", "<title>Welder\n\nTIG"),
        ('<p>Apply <a href="https://example.com/cut-sho', "Apply"),
        ("<p>A</p><noscript><p>You <b>weld</b></p></noscript>B", "A\n\nYou weld\n\nB"),
        ("<p>A <![CDATA[if a<b & c]]> B</p>", "A if a<b & c B"),
        ("<job><![CDATA[<p>A</p><p>B</p>]]></job>", "A\n\nB"),
        ("<![CDATA[&lt;p&gt;A&lt;p&gt;B]]>", "A\n\nB"),
        ("&lt;![CDATA[&lt;p&gt;A&lt;/p&gt;]]&gt;", "A"),
        ("You know &lt;div&gt; and &lt;span&gt;", "You know <div> and <span>"),
        ("<p>A<svg><title>icon</title><text>40k</text><text>B</text></svg>", "A\n\n40k\n\nB"),
        ('<body style="display:none"><p hidden="until-found">A</p></body>', "A"),
        ('<p style="display:none;display:block">A<p style="--x-display:none">B', "A\n\nB"),
    ],
)
def test_html_keeps_what_a_reader_would_see(advert, expected):
    assert plain_text(advert) == expected


@pytest.mark.parametrize(
    "markup",
    [
        "<!DOCTYPE html><?xml version='1.0'?><!--[if mso]><b>x</b><![endif]--><![if !x]><![endif]>",
        '<a href=/jobs title="a<b>c" download></a><b class></b><i\nid=x></i><img src=x.png/>',
        "<o:p><st1:place><my-card></my-card><x-icon name='a'><br/><td nowrap></td>",
        '<script>if (a<b) x = "<a b=\'"</script><style>a<b {}</style><!-- a<b -->',
    ],
)
def test_html_still_drops_real_markup(markup):
    assert plain_text(f"{markup}<p>It's here</p>") == "It's here"


@given(st.lists(st.text("aé<>&;# \n😀").filter(str.strip)), st.sampled_from(["p", "li", "div"]))
def test_html_keeps_every_word_of_every_block(blocks, tag):
    advert = "".join(f"<{tag}>{html.escape(block)}</{tag}>" for block in blocks)
    assert plain_text(advert) == "\n\n".join(" ".join(block.split()) for block in blocks)


def test_html_longer_than_the_parsers_window_or_nested_too_deep():
    assert plain_text("<p>" + "é&amp;😀 " * 9000) == " ".join(["é&😀"] * 9000)
    with pytest.raises(RequestError, match="nested more than 1,000 deep"):
        plain_text("<div>" * 100_000)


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


@pytest.mark.parametrize("unit", ["'", "a. '", " ", "- ", ".", "a,\n", "(", ".)", "a.B", "。"])
def test_long_runs_of_one_thing(unit):
    assert_nothing_lost("A" + unit * 30_000 + "z")


def test_a_sentence_of_over_a_million_characters_is_cut_at_spaces():
    advert = "word " * 500_000
    parts = [sentence.text for sentence in split(advert)]
    assert len(parts) == 3 and max(map(len, parts)) <= 1_000_000
    assert " ".join(parts) == advert.strip()

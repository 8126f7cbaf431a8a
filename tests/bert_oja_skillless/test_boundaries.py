"""Where sentences end within a paragraph."""

import sys

import pytest
import regex
from advert_classifier.sentences import split
from hypothesis import given
from hypothesis import strategies as st

PLAIN = ["We are a great team.", "Knowledge of welding helps.", "Do you drive?", "Apply today!"]


def texts(advert):
    return [sentence.text for sentence in split(advert)]


def assert_splits_at_bars(marked):
    assert texts(marked.replace("|", "")) == [part.strip() for part in marked.split("|")]


def test_every_sentence_terminal_of_unicode_ends_a_sentence():
    terminals = regex.findall(r"\p{STerm}", "".join(map(chr, range(sys.maxunicode))))
    assert len(terminals) > 150
    for terminal in terminals:
        assert_splits_at_bars(f"We are a team{terminal}| Welding helps{terminal}|You drive")


@pytest.mark.parametrize(
    "marked",
    [
        "ہم ایک ٹیم ہیں۔| آپ درخواست دیں۔|شکریہ",
        "Մենք թիմ ենք։| Դիմեք հիմա։",
        "経験は３．５年です．|Ｎｏｄｅ．ｊｓを使います．|Python．|歓迎します．",
        "１．計画を立てる．|実行する",
        "እኛ ቡድን ነን።| ያመልክቱ።",
        "हम एक टीम हैं॥| आवेदन करें।|धन्यवाद",
        "他说：“很好。”|我们需要你！？|好",
        "「好きです！」と言った。|次です",
        "우리는 팀입니다.|지원하세요",
    ],
)
def test_other_scripts(marked):
    assert_splits_at_bars(marked)


@pytest.mark.parametrize(
    "marked",
    [
        "Join a great team.|You will learn.|Welding helps!|Drivers too?|Yes",
        "You know SQL.|We use Node.js.|You know C++.|Experience with Python.|Knowledge helps",
        "We are a team.|It is fun.|A degree helps.|I agree",
        "It is full time (40 hours).|Drivers are welcome.|(We pay well.)",
        'We say "join us."|You will.|"Come" is our word',
        "Founded in 2020.|We grew by 50%.|Sales doubled",
        "Sie haben Erfahrung.|Wir bieten Klasse B.|Sie fahren",
        "Wir bieten Weiterbildung.|Flache Hierarchien auch",
        "We love what we do.|Drivers work full-time.|Welders too",
        "Buscamos un analista.|¿Tienes experiencia?",
        "Write to jobs@example.com.|We reply",
        "Мы ищем инженера.|Опыт важен",
    ],
)
def test_a_stop_with_no_space_after_it(marked):
    assert_splits_at_bars(marked)


@pytest.mark.parametrize(
    "name",
    [
        *("Node.js", "Node.JS", "Node.Js", "node.Js", "ASP.NET", "ASP.Net", "asp.Net", "C#.Net"),
        *("B.Sc", "B.Sc.", "M.Tech", "Ph.D", "B.A", "M.A", "U.S.A", "Dipl.Ing", "St.Gallen"),
        *("Dr.Müller", "J.Smith", "z.B.Java", "e.g.Java", "incl.Python", "approx.Level", "1.Mai"),
        *("System.Linq", "Xamarin.Forms", "java.util.List", "pandas.DataFrame", "thread.Start()"),
        *("Booking.Com", "Amazon.De", "Monster.It", "Socket.IO", "socket.Io", "Yahoo!Japan"),
        *("https://example.com/jobs.Apply?Id=3", "www.Example.Com", "example.com/team.You"),
        *("jobs.Berlin@example.com", "anna.De-Vries@example.com", "hr@jobs.Example.com"),
        *("د.أحمد", "พ.ศ.2567", "बी.ए", "熟悉.NET和Node.js开发"),
    ],
)
def test_a_name_with_a_stop_in_it_stays_whole(name):
    assert_splits_at_bars(f"We like {name} and others.| You will too.")


@pytest.mark.parametrize(
    "marked",
    [
        'We are "great.| You will learn.| Drivers get "flexible" hours.| Apply',
        "We are (great.| You will learn.| Drivers work (mostly) by day.| Apply",
        'We are "great.| Drivers are welcome here.| You get a 27" screen.| Apply',
        'You get a 27" screen.| Drivers get a 15" one.| Apply',
        "We are (great.| Drivers are welcome here.| We have fun :) every day.| Apply",
        "You have <3 years.| Drivers get >30 days.| Apply",
        "Wij zitten in 's-Hertogenbosch.| Ervaring is 'top' voor het werk.| Solliciteer",
        "Wij werken 's avonds.| Ervaring met auto's telt.| Neem 't serieus.| Solliciteer",
        "Wij zitten in ‘s-Hertogenbosch.| Ervaring met auto’s telt.| Solliciteer",
        "Wir sind „gut.| Erfahrung hilft.| Wir sind „agil“ und nett.| Bewerben",
        "Nous sommes « bons.| Vous êtes « agile » ici.| Postulez",
        "Tasks:| 1) Plan the work.| 2) Build it.| Drivers are welcome.| We pay well.",
        'It is great."| You will learn.',
    ],
)
def test_a_mark_that_pairs_with_nothing_joins_nothing(marked):
    assert_splits_at_bars(marked)


@pytest.mark.parametrize(
    "marked",
    [
        'Our motto is "Build it. Ship it." and we mean it.| Apply',
        "Our motto is 'Build it. Ship it.'| We mean it.",
        'We ask "Why?" and listen.| Apply',
        "Unser Motto ist „Bauen. Liefern.“| Wir meinen es.",
        "Notre devise : « Bâtir. Livrer ! »| Vous venez ?",
        "You know Java (a must!) Python and Go (see Sect. B).| Apply",
        "We pay well.| (It is true. Ask us.)| Drivers are welcome.",
        "We need a driver (m/f/d).| Welders have a Master's.| Knowledge helps.",
    ],
)
def test_a_closed_quotation_or_remark_stays_whole(marked):
    assert_splits_at_bars(marked)


@given(
    st.lists(st.sampled_from(PLAIN), min_size=1, max_size=5),
    st.sampled_from("\"'([{<“„‘«（「"),
    st.sampled_from(['"this"', "'this'", "(this)", "[this]", "“this”", "„this“", "«this»", "<a>"]),
)
def test_one_unclosed_mark_never_joins_the_sentences_after_it(between, mark, closed):
    sentences = [f"We are {mark}very good.", *between, f"You like {closed} job.", *between]
    assert texts(" ".join(sentences)) == sentences


@pytest.mark.parametrize(
    "marked",
    [
        "Führerschein Klasse B.| Wir bieten viel.",
        "Sie haben Führerschein Klasse B.| Staplerschein ist von Vorteil.",
        "Sie haben Klasse B oder C.| Die Arbeit ist schön.",
        "Vous avez le permis B.| Véhicule fourni pour les trajets.",
        "Vous avez le permis B\xa0.| Véhicule fourni.",
        "Je hebt rijbewijs B.| De functie is voor een jaar.",
        "You know C.| Knowledge of Python and R.| Experience helps.",
        "Sie kennen Java, Go usw.| Wir sind die Muster GmbH & Co.| Sie auch?",
        "We use Go, Docker etc.| Plenty of it is new.",
        "Sie arbeiten im HR.| Wir helfen.",
        "Wir brauchen z. B. Ihre Zeugnisse und ggf. Erfahrung.",
        "Bel met J. De Vries voor een gesprek.",
        "Write to John F. Kennedy or to J. A. Smith.",
    ],
)
def test_a_lone_capital_or_a_closing_abbreviation(marked):
    assert_splits_at_bars(marked)


@pytest.mark.parametrize(
    "marked",
    [
        "Wir bieten viel.| 30 Tage Urlaub.| 13 Gehälter für Sie!| 2 Tage frei.",
        "Wir suchen für die Hauptstr. 5 mind. 3 Leute ab Sept. 2027, Tel. 030 123.",
        "1. Plan the work.| Do it.| 2. Build it.",
    ],
)
def test_a_number_after_a_stop(marked):
    assert_splits_at_bars(marked)

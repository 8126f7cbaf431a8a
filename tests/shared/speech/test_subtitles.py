import html
import itertools
import sys
from concurrent.futures import CancelledError

import pysubs2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.cancellation import Cancellation
from shared.errors import RequestError
from shared.speech.cues import CueLayout, build_cues
from shared.speech.edited import read_segments
from shared.speech.engine import SpeechOptions, Word
from shared.speech.formats import Format, render, to_text
from shared.speech.phrases import width
from shared.speech.segments import Segment, Transcript
from shared.speech.subtitles import to_srt, to_vtt

AWKWARD = ["-->", "<i>", "{\\an8}", "&amp;", "\n\n", "1", "«", "?", "été", "word,", "the", "。"]
TEXTS = st.lists(st.sampled_from([*AWKWARD, "字" * 50, "x" * 41]), min_size=1, max_size=40)
LAYOUTS = st.builds(
    CueLayout, st.integers(42, 60), st.integers(1, 3), st.floats(0, 2), st.floats(2, 9)
)


def spoken(text, start=0.0, pace=0.3, **more):
    """A segment in which each word takes the same time."""
    words = tuple(
        Word(f" {word}", round(start + pace * n, 3), round(start + pace * (n + 1), 3))
        for n, word in enumerate(text.split())
    )
    return Segment(f" {text}", start, words[-1].end, words, **more)


def lines(cues):
    return [line for cue in cues for line in cue.text.split("\n")]


@given(st.lists(st.tuples(TEXTS, st.floats(0, 3), st.floats(0, 30)), max_size=4), LAYOUTS)
def test_subtitles_are_readable_whole_and_unbroken(parts, layout):
    segments, clock = [], 3595.0
    for text, pause, seconds in parts:
        segments.append(Segment(" " + " ".join(text), clock + pause, clock + pause + seconds))
        clock += pause + seconds
    cues = build_cues(segments, layout)
    assert "".join("".join(lines(cues)).split()) == "".join(to_text(segments).split())
    assert all(before.end <= after.start for before, after in itertools.pairwise(cues))
    for cue in cues:
        assert 0 < cue.end - cue.start <= layout.max_cue_seconds * 1000 + 1
        assert cue.text.count("\n") < layout.max_line_count
    assert all(0 < width(line) <= layout.max_line_width for line in lines(cues))
    for kind, content in (("srt", to_srt(cues)), ("vtt", to_vtt(cues))):
        parsed = pysubs2.SSAFile.from_string(content, kind)
        assert [(one.start, one.end) for one in parsed] == [(one.start, one.end) for one in cues]
        assert content.count("-->") == len(cues) and "<" not in content
    assert all(cue.text in html.unescape(to_vtt(cues)) for cue in cues)


def test_lines_are_balanced_and_break_at_punctuation():
    text = "When the rain stopped at last, we walked down to the harbour. Nobody was there."
    assert [cue.text for cue in build_cues([spoken(text)])] == [
        "When the rain stopped at last,\nwe walked down to the harbour.",
        "Nobody was there.",
    ]


@pytest.mark.parametrize("widest", range(16, 44, 3))
def test_no_article_or_french_mark_is_parted_from_its_word(widest):
    text = "Il a dit : « Où est le nom de la rue ? » Puis M. Roy a pris une clé ; et voilà !"
    found = lines(build_cues([spoken(text, language="fr")], CueLayout(widest)))
    assert " ".join(found) == text and max(map(len, found)) <= widest
    assert not [line for line in found if line[0] in ":;?!»"]
    assert not {line.split()[-1] for line in found} & {"le", "la", "une", "«", "M."}


UNSPACED = {
    "天気 友達 東京 公園 コーヒー": "今日は天気がとても良いので、友達と一緒に東京の公園へ"
    "散歩に行きました。そのあと「コーヒー」を飲みました。",
    "天气 朋友 北京 公园 咖啡": "今天天气非常好，所以我和朋友一起去北京的公园散步。"
    "然后我们在咖啡馆喝了一杯咖啡。",
    "อากาศ เพื่อน กาแฟ": "วันนี้อากาศดีมากฉันจึงไปเดินเล่นที่สวนสาธารณะกับเพื่อนแล้วก็ดื่มกาแฟด้วยกัน",
}


@pytest.mark.parametrize(("unbroken", "text"), UNSPACED.items(), ids=["ja", "zh", "th"])
@pytest.mark.parametrize("widest", [20, 26, 42])
def test_text_without_spaces_breaks_between_phrases(text, unbroken, widest):
    found = lines(build_cues([Segment(text, 0, 9)], CueLayout(widest)))
    assert "".join(found) == text and max(map(width, found)) <= widest
    assert not [line for line in found if line[0] in "、。，」ー" or line[-1] == "「"]
    assert all(" ".join(found).count(word) == text.count(word) for word in unbroken.split())


def test_a_short_cue_grows_into_silence_or_joins_its_neighbour():
    segments = [spoken("Yes."), spoken("No.", 3), spoken("I never said that.", 3.4)]
    assert [(cue.start, cue.end, cue.text) for cue in build_cues(segments)] == [
        (0, 830, "Yes."),
        (3000, 4600, "No. I never said that."),
    ]


def test_words_with_no_times_follow_the_speech():
    text = " We start here, slowly. Then a good many more words come rather quickly after it."
    cues = build_cues([Segment(text, 1, 14, speech=((1, 4), (10, 14)))])
    assert [(cue.start, cue.end) for cue in cues] == [(1000, 4000), (10_000, 14_000)]
    assert cues[0].text == "We start here, slowly."


def test_speakers_keep_their_own_times_and_their_names_stay_text():
    name = "<b>Ann & Co"
    segments = [spoken("We both talk at once.", speaker=name), spoken("Do we?", 1, speaker="B")]
    segments.append(spoken("We do.", 5, speaker="B"))
    cues = build_cues(segments)
    assert [(cue.start, cue.end) for cue in cues] == [(0, 1500), (1000, 1830), (5000, 5830)]
    assert to_srt(cues).splitlines()[2::4] == [
        "‹b›Ann & Co: We both talk at once.",
        "B: Do we?",
        "We do.",
    ]
    assert "<v &lt;b&gt;Ann &amp; Co>We both" in to_vtt(cues) and to_vtt(cues).count("<v B>") == 2
    assert to_text(segments) == f"{name}: We both talk at once.\nB: Do we? We do."


def verbose(*segments):
    transcript = Transcript(60, "en", list(segments))
    return render(transcript, Format("verbose_json"), SpeechOptions(word_times=True))


def test_an_edited_reply_keeps_the_times_of_what_was_not_edited():
    first = spoken("One two tree four. Five six seven.", pace=0.5, speaker="A", language="en")
    last = spoken("The end.", 20, speaker="B", language="en")
    reply = verbose(first, spoken("Um.", 10, speaker="A"), last)
    del reply["segments"][1]
    assert build_cues(read_segments(reply)) == build_cues([first, last])
    reply["segments"][0] |= {"text": "One two three, and four. Five six seven.", "speaker": "Ann"}
    reply["segments"][1] |= {"start": 30, "end": 31}
    assert [(c.start, c.end, c.speaker, c.text) for c in build_cues(read_segments(reply))] == [
        (0, 2000, "Ann", "One two three, and four."),
        (2000, 3500, "Ann", "Five six seven."),
        (30_000, 31_000, "B", "The end."),
    ]


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(1, 40)), min_size=3, max_size=3),
    st.sampled_from(["Yes.", "One two three four.", "One two"]),
    st.booleans(),
)
def test_edited_times_are_kept_in_any_order_and_at_any_length(times, text, with_words):
    texts = ["One two three four.", "Alpha beta.", "Zed."]
    reply = verbose(*(spoken(one, 100 + 5 * n) for n, one in enumerate(texts)))
    reply["segments"][0]["text"] = texts[0] = text
    if not with_words:
        del reply["words"]
    for segment, (start, seconds) in zip(reply["segments"], times, strict=True):
        segment |= {"start": start, "end": start + seconds}
    cues = build_cues(read_segments(reply))
    assert [cue.start for cue in cues] == sorted(cue.start for cue in cues)
    for own, (start, seconds) in zip(texts, times, strict=True):
        shown = [cue for cue in cues if {*cue.text.split()} & {*own.split()}]
        assert shown[0].start == pytest.approx(1000 * start, abs=5)
        assert shown[-1].end == pytest.approx(1000 * (start + seconds), abs=5)


def lines_run(function):
    """A measure of work that no load on the machine changes."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


def test_blank_words_cost_no_more_than_their_number():
    def work(count):
        segments = [{"text": "a", "start": 0, "end": 0}] * count
        reply = {"segments": segments, "words": [{"word": " ", "start": 1, "end": 2}] * count}
        return lines_run(lambda: read_segments(reply))

    assert work(500) < 11 * work(50)


def test_the_widest_cues_cost_little_more_than_the_usual_ones():
    segments = [Segment(" x" * 1000, 1, 1)]
    widest = lines_run(lambda: build_cues(segments, CueLayout(200, 6)))
    assert widest < 2 * lines_run(lambda: build_cues(segments))


def test_laying_out_stops_when_the_client_leaves():
    request, reply = Cancellation(), verbose(spoken("One two."))
    request.cancel()
    for work in (lambda: read_segments(reply), lambda: build_cues([spoken("One two.")])):
        with pytest.raises(CancelledError):
            request.run(work)


@given(TEXTS, st.floats(0, 5), st.floats(0, 5))
def test_any_edit_loses_no_text(text, start, seconds):
    reply = verbose(spoken("the word, the word"))
    reply["segments"][0] |= {"text": " ".join(text), "start": start, "end": start + seconds}
    cues = build_cues(read_segments(reply))
    assert "".join("".join(lines(cues)).split()) == "".join("".join(text).split())


@pytest.mark.parametrize(
    ("reply", "name"),
    [
        ({"text": "a"}, "segments"),
        ({"segments": [{"text": "a", "start": 2, "end": 1}]}, r"segments\[0\].end"),
        ({"segments": [{"start": 0, "end": 1}]}, r"segments\[0\].text"),
        ({"segments": [], "words": [3]}, "words"),
    ],
)
def test_a_broken_reply_is_refused_by_its_field(reply, name):
    with pytest.raises(RequestError, match=f"{name} must be"):
        read_segments(reply)

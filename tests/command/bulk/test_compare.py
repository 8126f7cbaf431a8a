"""`compare`, between stand-ins that answer as ours and as the original handlers do."""

import contextlib
import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers.client.remote import Answer, Endpoint, Served
from endpoint_handlers.probe.differences import find_differences
from support import classifier
from support.bulk import Container, Hfendpoints, handler_of
from support.toy import write

pytestmark = pytest.mark.usefixtures("short_pauses")


def scores(second):
    return [{"label": "LABEL_0", "score": 1 - second}, {"label": "LABEL_1", "score": second}]


def replying(replies):
    return Container(lambda data: replies.get(data["inputs"], [scores(0.8)]))


@pytest.fixture
def compare(command, tmp_path):
    """The outcome and the report. With no second server, this machine answers."""

    def call(model, source, old, new=None, *options, **settings):
        with contextlib.ExitStack() as stack:
            options += ("--url", stack.enter_context(old.serving()).url)
            if new:
                options += ("--against", stack.enter_context(new.serving()).url)
            outcome = command("compare", model, source, *options, "--out", "r.json", **settings)
        report = tmp_path / "r.json"
        return outcome, report.exists() and json.loads(report.read_text())

    write(tmp_path, {"a.txt": "same\nnear\nfar\nlabel\nstatus"})
    return call


def findings(report):
    return [(one["input"], one["differences"][0]["kind"]) for one in report["differing"]]


def test_two_equal_servers_pass(compare, lists):
    outcome, report = compare(lists, "a.txt", replying({}), replying({}), "--concurrency", 3)
    assert "Passed. Of 5 inputs, 5 are the same" in outcome.out
    assert report["passed"] and report["differing"] == []
    assert 0 < report["old"]["latency"]["median_seconds"] <= report["old"]["latency"]["p95_seconds"]


def test_differences_come_worst_first_and_the_tolerance_decides(compare, lists):
    new = replying({"near": [scores(0.85)], "far": [scores(0.6)], "label": [scores(0.4)]})
    new.before = lambda number, data: data["inputs"] == "status" and 422
    again = functools.partial(compare, lists, "a.txt", replying({}), new)
    outcome, report = again(status=3)
    kinds = {5: "status", 4: "label", 3: "score", 2: "score"}
    assert findings(report) == [(f"a.txt, line {line}", kind) for line, kind in kinds.items()]
    assert (report["same"], report["within_tolerance"], report["beyond_tolerance"]) == (1, 1, 3)
    assert "from HTTP 200 to HTTP 422" in outcome.out and "from LABEL_1 to LABEL_0" in outcome.out
    again("--tolerance", 0.6)
    again("--tolerance", 0.4, status=3)
    again("--tolerance", 0.4, "--score-tolerance", 0.2)
    again("--limit", 2)


def test_a_status_that_lasts_is_reported_and_one_that_passes_is_not(compare, lists):
    new = replying({})
    new.before = lambda number, data: (number == 2 or data["inputs"] == "status") and 503
    _, report = compare(lists, "a.txt", replying({}), new, "--wait", 1, status=3)
    assert findings(report) == [("a.txt, line 5", "status")]


def test_two_servers_that_refuse_everything_do_not_pass(compare, lists):
    old, new = (Container(lambda data: {"error": "No GPU"}) for _ in range(2))
    assert "nothing was compared: No GPU" in compare(lists, "a.txt", old, new, status=1)[0].err


@pytest.mark.parametrize(("refused", "status"), [(9, 3), (5, 3), (1, 0)])
def test_only_answers_count_as_a_comparison(compare, lists, tmp_path, refused, status):
    write(tmp_path, {"a.txt": "no\n" * refused + "yes\n" * (10 - refused)})
    old, new = (replying({"no": {"error": "Too long"}}) for _ in range(2))
    outcome, report = compare(lists, "a.txt", old, new, status=status)
    assert (report["same"], report["not_compared"]) == (10 - refused, refused)
    assert f"neither side answered them: {refused}. The first error: Too long" in outcome.out


def test_refusals_and_unreadable_rows_do_not_make_up_for_differences(compare, lists, tmp_path):
    write(tmp_path, {"a.txt": "no\nno\nsame\nsame\nfar", "b.csv": "id,text\n1,a\n2,b,c\n3,d,e"})
    refusal = {"no": {"error": "Too long"}}
    old, new = replying(refusal), replying(refusal | {"far": [scores(0.6)]})
    compare(lists, "a.txt", old, new, "--tolerance", 0.25, status=3)
    assert compare(lists, "b.csv", old, new, status=3)[1]["not_compared"] == 2


def test_replies_with_no_transcript_are_not_the_same_silence():
    old, new = (Answer(0, reply={"result": text}) for text in ("one", "two"))
    assert [one.kind for one in find_differences(old, new, speech=True)] == ["words"]


def test_the_classifier_on_this_machine_and_a_dropped_sentence(compare, tmp_path):
    write(tmp_path, {"a.txt": "You know SQL. You weld. Apply now.\nWe pay."})
    handler = classifier.start(classifier.tiny())
    dropping = Container(lambda data: [handler(data)[0][::2]])
    options = ("--weights", classifier.tiny(), "-p", "split_sentences=true")
    again = functools.partial(
        compare, "bert_oja_skillless", "a.txt", DTYPE="float32", BACKEND="torch"
    )
    assert again(Container(handler), None, *options)[1]["same"] == 2
    outcome, report = again(Container(handler), dropping, *options[2:], status=3)
    assert findings(report) == [("a.txt, line 1", "sentence")]
    assert "Sentences dropped: 1\n    old: [You weld.]" in outcome.out


def test_the_original_gpt_which_takes_one_prompt_and_no_temperature_of_0(compare, tmp_path):
    def original(data):
        assert isinstance(data["inputs"], str) and data["parameters"].get("temperature") != 0
        return [{"generated_text": f"{data['inputs']}and so on"}] * 4

    def ours(data):
        return [*original(data)[:3], {"generated_text": f"{data['inputs']}and\nso on"}]

    write(tmp_path, {"a.txt": "One "})
    compare("custom_gpt", "a.txt", Container(original), Container(original))
    outcome, _ = compare("custom_gpt", "a.txt", Container(original), Container(ours), status=3)
    assert "old: One and [so] on\n    new: One and[\\nso] on" in outcome.out


def test_the_original_speech_handlers(compare, ears, tmp_path):
    long = " ".join(f"word{number}" for number in range(500))
    write(tmp_path / "in", {"a.wav": f"{long}. It was late. Bye.", "b.wav": "noise", "c.wav": "Hi"})
    hear = handler_of(ears)

    def french(data, added=False):
        try:
            text = hear(data)["text"]
        except ValueError as error:
            return {"error": str(error)}
        if not added:
            return {"transcription": text}
        return dict.fromkeys(("transcription", "text"), text.replace(" It was late.", "").upper())

    old, new = Container(french), Container(functools.partial(french, added=True))
    outcome, report = compare(ears, "in", old, new, status=3)
    assert findings(report) == [("a.wav", "words")]
    assert "word499 [it was late] bye" in outcome.out
    compare(ears, "in", old, new, "--word-tolerance", 0.01)
    _, report = compare(ears, "in/c.wav", old, Container(hear), status=3)
    assert (
        report["differing"][0]["differences"][0]["summary"] == "Fields are missing: transcription"
    )
    assert compare(ears, "in", Hfendpoints(hear))[1]["same"] == 2
    outcome, _ = compare(ears, "in", Hfendpoints(hear), Container(hear), status=3)
    assert "from HTTP 500 to HTTP 400" in outcome.out


def test_each_side_gets_its_own_token(compare, lists):
    old, new = replying({}), replying({})
    old.token, new.token = "first", "second"
    assert "needs a token" in compare(lists, "a.txt", old, new, "--token", "first", status=1)[0].err
    compare(lists, "a.txt", old, new, "--token", "first", AGAINST_TOKEN="second")


@given(*[st.text("ab \n", max_size=12)] * 2)
def test_the_marked_words_make_up_both_texts(old, new):
    found = find_differences(Answer(0, reply=old), Answer(0, reply=new), speech=False)
    assert bool(found) == (old != new)
    for one in found:
        assert ["".join(text for text, _ in side) for side in (one.old, one.new)] == [old, new]
        kept = [[text for text, differs in side if not differs] for side in (one.old, one.new)]
        assert kept[0] == kept[1]


REPLIES = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(["", "a"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["label", "score", "text", "scores"]), inner)
    ),
    max_leaves=6,
)


@given(REPLIES, REPLIES)
def test_replies_of_any_shape_are_the_same_only_if_they_are_equal(old, new):
    first, second = Answer(0, reply=old), Answer(0, reply=new)
    both_ways = [find_differences(*x, speech=False) for x in ((first, second), (second, first))]
    assert any(both_ways) == (old != new)


@pytest.mark.parametrize(
    ("fingerprints", "said", "status"),
    [
        ("aaaa", "Both began with the same weights and settings", 0),
        ("abab", "The new side serves lab/model, with the fingerprint b", 0),
        ("abac", "The new side changed its weights or settings midway", 3),
    ],
)
def test_it_says_what_each_side_serves(compare, lists, monkeypatch, fingerprints, said, status):
    cards = (Served("lists", "lab/model", one) for one in fingerprints)
    monkeypatch.setattr(Endpoint, "served", lambda endpoint: next(cards))
    outcome, report = compare(lists, "a.txt", replying({}), replying({}), status=status)
    assert said in outcome.out and ("Both began" in outcome.out) == (fingerprints == "aaaa")
    assert [report[side]["fingerprint"] for side in ("old", "new")] == [*fingerprints[:2]]


def test_a_report_says_what_was_run_and_a_failed_run_leaves_none_that_looks_current(
    compare, command, lists, tmp_path
):
    _, report = compare(
        lists, "a.txt", Container(handler_of(lists)), None, "-p", "scale=1", "--out", "r.html"
    )
    assert (report["model"], report["files"], report["parameters"]) == (
        "lists",
        ["a.txt"],
        ["scale=1"],
    )
    assert report["date"][:2] == "20" and report["new"]["root"] and report["passed"]
    page = (tmp_path / "r.html").read_text()
    assert all(fact in page for fact in (report["date"], "a.txt", "scale=1", report["new"]["root"]))
    _, failed = compare(lists, "missing.txt", replying({}), None, "--out", "r.html", status=1)
    assert failed["passed"] is False and "has failed" in (tmp_path / "r.html").read_text()
    assert (tmp_path / "r.html.~1~").read_text() == page

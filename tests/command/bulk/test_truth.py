"""`--truth`, held to scikit-learn."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from endpoint_handlers.bulk.metrics import best_threshold
from endpoint_handlers.bulk.truth import match_labels
from support.bulk import Container, lists_folder, workbook
from support.toy import write

SPELLINGS = (str.upper, str.lower, " {} ".format)
NUMBERS = (int, float, str, "{}.0".format)


def scoring(labels):
    """A text holds its own scores."""

    def scores(text):
        values = [1] * len(labels) if text == "hello" else map(float, text.split())
        return [{"label": label, "score": x} for label, x in zip(labels, values, strict=True)]

    return Container(lambda data: list(map(scores, data["inputs"]))).serving()


def numbers_after(name, block):
    return [float(x) for x in re.search(rf"^{name}  +(.*)$", block, re.MULTILINE)[1].split()]


@pytest.mark.parametrize("labels", [["LABEL_0", "LABEL_1"], ["other", "Skill"], ["b", "c", "a"]])
def test_the_figures_are_scikit_learns(run, tmp_path, labels):
    draw, places = random.Random(0), range(len(labels))
    true = [draw.choice(places) for _ in range(200)]
    scores = [[round(draw.random() + 0.3 * (n == one), 2) for n in places] for one in true]
    predicted = [row.index(max(row)) for row in scores]
    typed = [
        draw.choice(SPELLINGS)(labels[n]) if draw.random() < 0.5 else draw.choice(NUMBERS)(n)
        for n in true
    ]
    rows = [[" ".join(map(str, row)), label] for row, label in zip(scores, typed, strict=True)]
    workbook("a.xlsx", S=[["text", "Label"], *rows, [rows[0][0], None], [None, 1]])
    with scoring(labels) as model:
        outcome = run(lists_folder(tmp_path, 99), "a.xlsx", "--url", model.url, "--truth", "label")
    head, figures, matrix, *last = outcome.err[outcome.err.index("Accuracy") :].split("\n\n")
    assert f"Accuracy: {metrics.accuracy_score(true, predicted):.4f}" in head
    assert "left out: 2" in head
    each = zip(*metrics.precision_recall_fscore_support(true, predicted), strict=True)
    counts = metrics.confusion_matrix(true, predicted).tolist()
    for label, expected, row in zip(labels, each, counts, strict=True):
        assert numbers_after(label, figures) == pytest.approx(expected, abs=5.1e-5)
        assert numbers_after(label, matrix) == row
    macro = metrics.precision_recall_fscore_support(true, predicted, average="macro")[:3]
    assert numbers_after("Macro average", figures)[:3] == pytest.approx(macro, abs=5.1e-5)
    right = [str(a == b) for a, b in zip(true, predicted, strict=True)]
    assert [row["correct"] for row in outcome.rows] == [*right, "", ""]
    assert bool(last) == (len(labels) == 2)
    if last:
        threshold, f1 = map(float, re.search(r">= (\S+) gives F1 (\S+)", last[0]).groups())
        second = [row[1] for row in scores]
        assert f1 == pytest.approx(best_f1(true, second), abs=5.1e-5)
        called = [int(score >= threshold) for score in second]
        assert f1 == pytest.approx(metrics.f1_score(true, called), abs=5.1e-5)


def best_f1(true, scores):
    precision, recall, _ = metrics.precision_recall_curve(true, scores)
    return max(2 * p * r / (p + r) for p, r in zip(precision, recall, strict=True) if p + r)


SCORES = st.lists(st.integers(0, 8).map(lambda n: n / 8), min_size=1, max_size=9)


@given(SCORES, SCORES)
def test_no_threshold_is_better(negatives, positives):
    true = [0] * len(negatives) + [1] * len(positives)
    expected = best_f1(true, negatives + positives)
    assert best_threshold(negatives, positives)[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("typed", "labels", "matched"),
    [
        (["true", "no"], ["LABEL_0", "LABEL_1"], ["LABEL_1", "LABEL_0"]),
        (["true", "0"], ["yes", "no"], ["yes", "no"]),
        (["1", "2"], ["2", "1", "3"], ["1", "2"]),
        (["0", "1"], ["1", "2"], [None, "1"]),
        (["1", "2"], ["bad", "good"], [None, None]),
    ],
)
def test_a_number_is_not_guessed_at(typed, labels, matched):
    assert list(map(match_labels(typed, labels, in_order=True).get, typed)) == matched


def test_labels_that_the_model_lacks(run, lists, tmp_path):
    write(tmp_path, {"a.csv": "text,y\n1 0,spam\n0 1,ham\n", "b.csv": "text,y\n1 0,0\n0 1,hma\n"})
    with scoring(["LABEL_0", "LABEL_1"]) as model:
        options = ("--url", model.url, "--truth", "y", "--out", "c.csv")
        assert "-p label_names=true" in run(lists, "a.csv", *options, status=1).err
        assert not list(tmp_path.glob("c.csv*"))
        err = run(lists, "b.csv", *options).err
    assert "Accuracy: 0.5000" in err and "never gave the true labels 'hma'" in err


def test_a_model_that_gives_one_label(run, toy, tmp_path):
    write(tmp_path, {"a.csv": "text,y\ngood,Positive\nbad,POSITIVE\nbad,negative\n"})
    assert "Accuracy: 0.6667 (2 of 3 rows)" in run(toy, "a.csv", "--truth", "y").err

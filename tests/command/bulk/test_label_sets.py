"""Multi-label heads: `labels`, `--threshold`, and `--truth` held to scikit-learn."""

import json
import math
import random
import re

import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from support import classifier
from support.bulk import Container, lists_folder, parquet
from support.toy import write

LABELS = ["SQL", "Welding, TIG", "Go"]
TORCH = {"BACKEND": "torch", "DTYPE": "float32", "DEVICE": "cpu", "THREADS": "1"}


def head(labels=LABELS):
    """A text holds its own logits."""

    def reply(data):
        def scores(text):
            logits = [1] * len(labels) if text == "hello" else map(float, text.split())
            is_raw = data["parameters"].get("function_to_apply") == "none"
            values = (x if is_raw else 1 / (1 + math.exp(-x)) for x in logits)
            return [{"label": name, "score": x} for name, x in zip(labels, values, strict=True)]

        return list(map(scores, data["inputs"]))

    return Container(reply).serving()


def test_a_real_multi_label_head(run, tmp_path):
    weights = classifier.tiny(problem_type="multi_label_classification")
    texts = ["a good team", "long hours", "python and sql"]
    scores = classifier.reference_logits(weights, texts).sigmoid()
    middle = float(scores.median()) + 1e-3
    arguments = ("bert_oja_skillless", parquet("a.parquet", text=texts), "--weights", weights)
    for threshold, options in [(0.5, []), (middle, ["--threshold", middle, "--each", "sentence"])]:
        run(*arguments, *options, "--out", "b.parquet", **TORCH)
        expected = [[f"LABEL_{n}" for n, x in enumerate(row) if x >= threshold] for row in scores]
        assert pq.read_table("b.parquet")["labels"].to_pylist() == expected


@pytest.mark.parametrize("config", [{}, {"problem_type": "regression", "num_labels": 1}])
def test_other_heads_get_no_labels(run, tmp_path, config):
    arguments = ("bert_oja_skillless", parquet("a.parquet", text=["a"]), "-p", "top_k=1")
    arguments += ("--weights", classifier.tiny(**config))
    assert "labels" not in run(*arguments, **TORCH).rows[0]
    if not config:
        assert "sigmoid scores" in run(*arguments, "--threshold", 0.3, status=1, **TORCH).err


def test_a_score_at_the_threshold_counts_and_a_wrong_threshold_is_refused(run, lists, tmp_path):
    write(tmp_path, {"a.csv": "text\n0 -1 2\n"})
    with head() as model:
        arguments = (lists, "a.csv", "--url", model.url)
        assert json.loads(run(*arguments).rows[0]["labels"]) == ["SQL", "Go"]
        assert run(*arguments, "--threshold", 1).rows[0]["labels"] == "[]"
    for wrong in ("1.5", "nan"):
        assert "between 0 and 1" in run(lists, "a.csv", "--threshold", wrong, status=1).err
    assert "sigmoid scores" in run(lists, "a.csv", "--threshold", 0.5, status=1).err


def names(flags):
    return [label for label, flag in zip(LABELS, flags, strict=True) if flag]


SPELLINGS = {
    "list": names,
    "flags": lambda flags: list(map(float, flags)),
    "places": lambda flags: [place for place, flag in enumerate(flags) if flag],
    "json": lambda flags: json.dumps(names(flags)),
    "numpy": lambda flags: str(names(flags)).replace("', '", "' '"),
    "typed": lambda flags: "; ".join(str(n) for n, x in enumerate(flags) if x) or "[]",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_figures_are_scikit_learns(run, tmp_path, spelling):
    draw = random.Random(0)
    true = [[int(draw.random() < 0.4) for _ in LABELS] for _ in range(100)]
    logits = [[round(draw.gauss(flag - 0.5, 1), 2) for flag in row] for row in true]
    given = [[int(x >= 0) for x in row] for row in logits]
    texts = [" ".join(map(str, row)) for row in logits]
    parquet("a.parquet", text=[*texts, texts[0]], y=[*map(SPELLINGS[spelling], true), None])
    with head() as model:
        outcome = run(lists_folder(tmp_path, 99), "a.parquet", "--url", model.url, "--truth", "y")

    def reported(name):
        return list(map(float, re.search(rf"^{name}  +(.*)$", outcome.err, re.M)[1].split()))

    each = zip(*metrics.precision_recall_fscore_support(true, given), strict=True)
    for label, expected in zip(LABELS, each, strict=True):
        assert reported(label) == pytest.approx(expected, abs=5.1e-5)
    for average in ("Micro", "Macro"):
        expected = metrics.precision_recall_fscore_support(true, given, average=average.lower())
        assert reported(f"{average} average")[:3] == pytest.approx(expected[:3], abs=5.1e-5)
    assert f"Exact matches: {metrics.accuracy_score(true, given):.4f}" in outcome.err
    right = [str(a == b) for a, b in zip(true, given, strict=True)]
    assert [row["correct"] for row in outcome.rows] == [*right, ""]
    assert "left out: 1" in outcome.err


def test_one_label_with_a_comma_one_score_and_unknown_labels(run, lists, tmp_path):
    def checked(labels, rows, status=0):
        write(tmp_path, {"a.tsv": f"text\ty\n{rows}"})
        with head(labels) as model:
            return run(lists, "a.tsv", "--url", model.url, "--truth", "y", status=status).err

    assert "(2 of 2 rows)" in checked(LABELS, "-1 1 -1\twelding, tig\n1 -1 1\tgo|sql\n")
    assert "(2 of 3 rows)" in checked(["LABEL_0"], "1\tyes\n-1\t0\n1\t0\n")
    assert "never gave the true labels 'Java'" in checked(LABELS, "1 1 1\tGo, Java\n")
    assert "-p label_names=true" in checked(LABELS, "1 1 1\tJava\n", status=1)

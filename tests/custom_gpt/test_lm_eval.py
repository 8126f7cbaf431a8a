"""The real lm_eval gets the same scores from our server as from its own transformers model."""

from pydoc_data.topics import topics

import pytest

from bench import scoring
from bench.scoring_tasks import TASKS, write_tasks
from support.gpt import GPT2


@pytest.mark.long
def test_each_kind_of_task_scores_the_same(tmp_path):
    write_tasks(tmp_path, topics["types"], questions=4)
    stock = scoring.stock(tmp_path, GPT2, "float32", batch=1)
    with (
        scoring.ours(tmp_path, GPT2, "float32") as in_float32,
        scoring.ours(tmp_path, GPT2, "auto") as by_default,
    ):
        exact, default, expected = scoring.evaluate([in_float32, by_default, stock]).values()
    for task, *found, theirs in zip(
        TASKS, exact.replies, default.replies, expected.replies, strict=True
    ):
        for own in found[:1] if task == "generation" else found:  # the default generates in 8 bits
            assert own["scores"] and own["scores"] == pytest.approx(theirs["scores"], rel=1e-4)
            for answer, reference in zip(own["answers"], theirs["answers"], strict=True):
                assert answer == pytest.approx(reference, abs=0.005)

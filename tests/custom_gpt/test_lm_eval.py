"""The real lm_eval gets the same scores from our server as from its own transformers model."""

from pydoc_data.topics import topics

import pytest

from bench import scoring
from bench.scoring_tasks import write_tasks
from support.gpt import GPT2


@pytest.mark.long
def test_each_kind_of_task_scores_the_same_in_float32(tmp_path):
    write_tasks(tmp_path, topics["types"], questions=4)
    with scoring.ours(tmp_path, GPT2, "float32") as ours:
        found, expected = scoring.evaluate(
            [ours, scoring.stock(tmp_path, GPT2, "float32", batch=1)]
        ).values()
    for own, theirs in zip(found.replies, expected.replies, strict=True):
        assert own["scores"] and own["scores"] == pytest.approx(theirs["scores"], rel=1e-4)
        for answer, reference in zip(own["answers"], theirs["answers"], strict=True):
            assert answer == pytest.approx(reference, abs=0.005)

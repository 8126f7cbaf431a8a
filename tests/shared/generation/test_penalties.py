import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from shared.runtime.beams import top_candidates
from shared.runtime.cache import KeyValueCache
from shared.runtime.penalties import ban_repeated_ngrams, penalize_repeats


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.integers(1, 4))
def test_penalties_match_transformers(history, size):
    scores = torch.randn(1, 6, generator=torch.Generator().manual_seed(0))
    ids = torch.tensor([history])
    expected = RepetitionPenaltyLogitsProcessor(1.3)(ids, scores.clone())
    expected = NoRepeatNGramLogitsProcessor(size)(ids, expected)
    penalize_repeats(scores, [history], 1.3)
    ban_repeated_ngrams(scores, [history], size)
    torch.testing.assert_close(scores, expected)


@pytest.mark.parametrize("size", [5, 51_865, 51_200])
def test_top_candidates_match_topk(size):
    scores = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    scores[0, -1] = 9
    scores[1, :4] += 9
    found = [[token for _, token in row] for row in top_candidates(scores, 12)]
    assert found == scores.topk(min(12, size)).indices.tolist()


@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), max_size=8))
def test_following_parents_equals_copying_whole_rows(steps):
    cache = KeyValueCache(torch.zeros(2, 4, 1, 9, 1))
    expected = cache.tensor.clone()
    for position, parents in enumerate(steps):
        for row in range(4):
            cache.tensor[:, row, :, position] = expected[:, row, :, position] = 4 * position + row
            cache.grow(row)
        cache.follow(parents)
        expected = expected[:, parents]
        assert torch.equal(cache.tensor, expected)

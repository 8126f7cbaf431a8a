"""Counting and naming speakers, on embeddings drawn as a voice plus noise."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.speakers_conversations import mislabelled
from shared.speakers.clustering import cluster
from shared.speakers.naming import name_turns
from shared.speakers.subsegments import Subsegment
from shared.speakers.turns import letters
from shared.speakers.voices import Voices

WIDTH = 192


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def embed(speakers, seconds, seed=0, alike=0.3):
    """`alike` is the cosine between two people's voices."""
    basis = np.eye(WIDTH)
    voices = np.sqrt(alike) * basis[-1] + np.sqrt(1 - alike) * basis[speakers]
    noise = unit(np.random.default_rng(seed).normal(size=voices.shape))
    return unit(voices + noise * np.sqrt(1.15 / np.reshape(seconds, (-1, 1))))


def talk(speakers, seed=0, alike=0.3):
    seconds = np.random.default_rng(seed).uniform(0.7, 2, len(speakers))
    subsegments = [Subsegment(3 * at, 3 * at + one, 0, one) for at, one in enumerate(seconds)]
    return subsegments, embed(speakers, seconds, seed, alike)


def voice(speaker, seconds, seed):
    return Voices.of(embed([speaker], [seconds], seed), np.array([seconds]))


@pytest.mark.parametrize("seconds", [0.5, 2, 30])
def test_similarity_does_not_depend_on_the_length(seconds):
    def mean(other):
        pairs = ((voice(0, seconds, n), voice(other, seconds, n + 100)) for n in range(50))
        return np.mean([one.similarity(two) for one, two in pairs])

    assert (mean(0), mean(1)) == pytest.approx((1, 0.3), abs=0.07)


@settings(max_examples=25)
@given(st.lists(st.integers(4, 30), min_size=1, max_size=8), st.sampled_from([0.1, 0.3, 0.5]))
def test_the_count_is_found_for_unequal_shares_and_similar_voices(shares, alike):
    speakers = np.random.default_rng(0).permutation(np.repeat(range(len(shares)), shares))
    labels = cluster(*talk(speakers, sum(shares), alike), 1, 100)
    assert len(set(labels)) == len(shares)
    assert mislabelled(speakers, labels) <= len(speakers) // 30


def test_the_same_few_clips_again_and_again_are_one_speaker():
    subsegments, embeddings = talk([0] * 400)
    subsegments = [Subsegment(one.start, one.start + 1.5, 0, 1.5) for one in subsegments]
    assert set(cluster(subsegments, np.tile(embed([0] * 5, 1.5), (80, 1)), 1, 100)) == {0}
    assert set(cluster(subsegments, embeddings, 1, 100)) == {0}


def test_a_cough_is_no_speaker_and_does_not_use_up_a_given_count():
    speakers = [0, 1] * 200 + [2]
    for counts in ((1, 100), (2, 2)):
        labels = cluster(*talk(speakers), *counts)
        assert len(set(labels)) == 2 and mislabelled(speakers[:-1], labels[:-1]) == 0


def test_a_cough_in_a_looped_recording_does_not_grow_into_a_speaker():
    subsegments, embeddings = talk([0, 1] * 150 + [2])
    looped = [
        Subsegment(3 * at, 3 * at + 2, 0, one.clean_seconds)
        for at, one in enumerate(subsegments * 9)
    ]
    assert len(set(cluster(looped, np.tile(embeddings, (9, 1)), 1, 100))) == 2


def test_a_given_count_separates_close_voices_but_does_not_split_one():
    speakers = [0, 0, 1, 1] * 25
    close = talk(speakers, alike=0.76)
    assert len(set(cluster(*close, 1, 100))) == 1
    assert mislabelled(speakers, cluster(*close, 2, 2)) <= 5
    assert len(set(cluster(*talk(speakers), 6, 6))) == 2


def test_a_limit_gives_up_the_minor_voice():
    speakers = [0, 1] * 30 + [2] * 5
    labels = cluster(*talk(speakers), 1, 2)
    assert len(set(labels)) == 2 and mislabelled(speakers[:60], labels[:60]) == 0


def test_a_subsegment_with_no_embedding_follows_its_track_and_avoids_whom_it_overlaps():
    subsegments, embeddings = talk([0, 1] * 5)
    last = subsegments[-1]
    subsegments += [
        Subsegment(last.start + 0.1, last.start + 0.6, 1, 0),
        Subsegment(last.end, last.end + 1, 0, 0),
    ]
    labels = cluster(subsegments, np.pad(embeddings, ((0, 2), (0, 0))), 1, 100)
    assert labels[-2:].tolist() == [labels[0], labels[1]]


@given(st.lists(st.sampled_from([0, 0.3, 1, 2]), max_size=6), st.integers(1, 4), st.integers(0, 2))
def test_any_few_subsegments_get_labels_within_the_limit(seconds, fewest, more):
    subsegments = [Subsegment(at, at + 1, at % 2, one) for at, one in enumerate(seconds)]
    embeddings = embed(list(range(len(seconds))), 1) * np.sign(seconds).reshape(-1, 1)
    labels = cluster(subsegments, embeddings, fewest, fewest + more)
    assert len(labels) == len(subsegments) and len(set(labels)) <= fewest + more


def test_voices_keep_their_labels_for_four_hours_in_bounded_memory():
    speakers = np.random.default_rng(0).integers(0, 6, 11_000)
    speakers[:15] = speakers[-15:] = 6  # a host, who opens and closes
    subsegments, embeddings = talk(speakers)
    tracemalloc.start()
    labels = cluster(subsegments, embeddings, 1, 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(labels)) == 7 and mislabelled(speakers, labels) == 0
    assert peak < 250e6


def test_a_name_goes_only_to_its_own_voice_and_letters_avoid_it():
    labels = np.array([5, 2, 7] * 4)
    subsegments, embeddings = talk(labels)
    voices = Voices.of(embeddings, np.array([one.clean_seconds for one in subsegments]))
    turns = name_turns(subsegments, voices, labels, {"Absent": voice(9, 4, 1), "A": voice(2, 4, 2)})
    assert [(turn.speaker, turn.known) for turn in turns] == [
        ("B", False),
        ("A", True),
        ("C", False),
    ] * 4


def test_letters_go_on_past_z():
    assert [name for _, name in zip(range(28), letters(), strict=False)][25:] == ["Z", "AA", "AB"]

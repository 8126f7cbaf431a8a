"""Find how many people speak, and which of them speaks each subsegment."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_matrix
from scipy.spatial.distance import squareform
from scipy.special import softmax

from shared.speakers.subsegments import SHORTEST_EMBEDDED_SECONDS, Subsegment
from shared.speakers.voices import Voices, reliability

# Thresholds on Voices.similarity.
_SEED_SIMILARITY = 0.8  # for the seeds: the tight groups from which clustering starts
# Two clusters are one speaker above _SAME_SPEAKER, less _DOUBT / sqrt(the smaller one's seconds).
# That makes 0.45 for a second of speech, and 0.73 from _ENOUGH_SECONDS on.
_SAME_SPEAKER, _DOUBT, _ENOUGH_SECONDS = 0.85, 0.4, 12
_INDISTINGUISHABLE = 0.9  # such clusters are joined even if the request asks for more speakers

# The seconds that a subsegment needs to join a seed. One that was cut from longer speech needs
# more, because the cuts go to quiet moments, and so can leave mostly breath or noise.
_SHORTEST_SEED, _SHORTEST_CUT_SEED = 0.6, 1.1
_REPEAT_COSINE = 0.9  # two different subsegments of one voice seldom come this close
# Coughs and laughter add up in a long recording. So a speaker needs this many seconds, times the
# root of all the seconds of speech: 1 s in a minute, and 7 s in an hour.
_SMALLEST_SPEAKER = 0.12
_BLOCK, _MOST_SEEDS = 2000, 400  # these keep time and memory about linear in the recording's length

# What a subsegment's own embedding and its neighbours say of its speaker, in log-odds.
_EVIDENCE = 20.0  # for a cosine of 1
_SAME_TRACK, _OTHER_TRACK = 1.5, -0.5  # that a neighbour has the same speaker
_OVERLAP = -6.0  # nobody speaks twice at once
_FADE_SECONDS = 0.7  # a track says less across a pause
_SURE_OVERLAP_SECONDS = 0.5  # a shorter one may be a blurred change of speaker
_NEIGHBOURS = 4  # the later subsegments that each is linked to
_ROUNDS = 6  # of mean-field inference


def _seeds(voices: Voices) -> Voices:
    """Tight groups of subsegments, by average linkage. One speaker usually has several."""
    labels = np.zeros(len(voices), int)
    for rows in np.array_split(np.arange(len(voices)), -(-len(voices) // _BLOCK)):
        if len(rows) > 1:
            distances = (2 - voices[rows].similarity(voices[rows])).clip(0)
            tree = linkage(squareform(distances, checks=False), "average")
            labels[rows] = rows[0] + fcluster(tree, 2 - _SEED_SIMILARITY, "distance")
    seeds = voices.grouped(labels)
    return seeds[np.argsort(-seeds.seconds, kind="stable")[:_MOST_SEEDS]]


def _joined(clusters: Voices, scores: np.ndarray) -> Voices:
    """With the pair of the highest score as one cluster."""
    first, second = np.unravel_index(scores.argmax(), scores.shape)
    labels = np.arange(len(clusters))
    labels[second] = first
    return clusters.grouped(labels)


def _merge_alike(clusters: Voices, smallest: float, fewest: int) -> Voices:
    """Clusters under `smallest` seconds are no speakers, so they do not count to `fewest`."""
    while True:
        similarity = clusters.similarity(clusters)
        doubt = _DOUBT / np.sqrt(clusters.independent_seconds.clip(max=_ENOUGH_SECONDS))
        scores = similarity + np.maximum.outer(doubt, doubt)
        large = clusters.seconds >= smallest
        if large.sum() <= fewest:
            scores[np.outer(large, large) & (similarity < _INDISTINGUISHABLE)] = -np.inf
        np.fill_diagonal(scores, -np.inf)
        if scores.max() < _SAME_SPEAKER:
            return clusters
        clusters = _joined(clusters, scores)


def _merge_down_to(clusters: Voices, most: int) -> Voices:
    """Ward's criterion, which gives up a minor voice before it joins two main ones."""
    while len(clusters) > most:
        inverse = 1 / clusters.seconds
        scores = (clusters.similarity(clusters) - 1) / np.add.outer(inverse, inverse)
        np.fill_diagonal(scores, -np.inf)
        clusters = _joined(clusters, scores)
    return clusters


def _speakers(clusters: Voices, fewest: int, most: int) -> Voices:
    smallest = _SMALLEST_SPEAKER * np.sqrt(clusters.seconds.sum())
    clusters = _merge_alike(clusters, smallest, fewest)
    count = max(fewest, int((clusters.seconds >= smallest).sum()))
    return _merge_down_to(clusters[np.argsort(-clusters.seconds, kind="stable")[:count]], most)


def _links(subsegments: Sequence[Subsegment]) -> csr_matrix:
    """The log-odds, from the segmentation model alone, that two neighbours share a speaker."""
    starts, ends, tracks = np.array([(one.start, one.end, one.track) for one in subsegments]).T
    first = np.repeat(np.arange(len(subsegments)), _NEIGHBOURS)
    second = first + np.tile(np.arange(1, _NEIGHBOURS + 1), len(subsegments))
    first, second = first[second < len(subsegments)], second[second < len(subsegments)]
    gaps = starts[second] - np.minimum(ends[first], ends[second])
    odds = np.where(tracks[first] == tracks[second], _SAME_TRACK, _OTHER_TRACK)
    odds *= np.exp(-gaps.clip(0) / _FADE_SECONDS)
    odds += _OVERLAP * (-gaps / _SURE_OVERLAP_SECONDS).clip(0, 1)
    links = csr_matrix((odds, (first, second)), shape=(len(subsegments), len(subsegments)))
    return links + links.T


def _assign(evidence: np.ndarray, links: csr_matrix) -> np.ndarray:
    """Mean-field inference: a subsegment whose embedding says little follows its neighbours."""
    beliefs = softmax(evidence, axis=1)
    for _ in range(_ROUNDS):
        beliefs = (beliefs + softmax(evidence + links @ beliefs, axis=1)) / 2
    return (evidence + links @ beliefs).argmax(1)


def _were_cut(subsegments: Sequence[Subsegment]) -> list[bool]:
    starts = {(one.track, one.start) for one in subsegments}
    ends = {(one.track, one.end) for one in subsegments}
    return [(one.track, one.start) in ends or (one.track, one.end) in starts for one in subsegments]


def _are_repeats(embeddings: np.ndarray) -> np.ndarray:
    """Which embeddings replay earlier audio. A looped cough would otherwise become a speaker."""
    repeats = np.zeros(len(embeddings), bool)
    for at in range(0, len(embeddings), _BLOCK):
        block = embeddings[at : at + _BLOCK]
        found = np.tril(block @ block.T > _REPEAT_COSINE, -1).any(1)
        earlier = embeddings[:at][~repeats[:at]]
        repeats[at : at + _BLOCK] = found | (block @ earlier.T > _REPEAT_COSINE).any(1)
    return repeats


def cluster(
    subsegments: Sequence[Subsegment], embeddings: np.ndarray, fewest: int, most: int
) -> np.ndarray:
    """Each subsegment's speaker, as a number. They come in order of their starts."""
    voices = Voices.of(
        embeddings, np.array([subsegment.clean_seconds for subsegment in subsegments])
    )
    long = voices.seconds >= np.where(_were_cut(subsegments), _SHORTEST_CUT_SEED, _SHORTEST_SEED)
    if not long.any():
        return np.zeros(len(subsegments), int)
    long[long] = ~_are_repeats(embeddings[long])
    links = _links(subsegments)
    weights = _EVIDENCE * reliability(voices.seconds.clip(SHORTEST_EMBEDDED_SECONDS))[:, None]
    clusters = _seeds(voices[long])
    for _ in range(2):  # the second pass merges what the first one's labels show to be alike
        speakers = _speakers(clusters, fewest, most)
        labels = _assign(weights * (embeddings @ speakers.directions.T), links)
        clusters = voices[long].grouped(labels[long])
    return labels

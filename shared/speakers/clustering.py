"""Group pieces of speech by voice."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from shared.speakers.pieces import Piece


def cluster(pieces: Sequence[Piece], fewest: int, most: int) -> np.ndarray:
    """Each piece's speaker, as a number."""
    embeddings = np.stack([piece.embedding for piece in pieces])
    long = embeddings[[piece.clean_seconds >= 1 for piece in pieces]]
    if len(long) < 2:
        return np.zeros(len(pieces), int)
    tree = linkage(long, "average", "cosine")
    count = min(max(fcluster(tree, 0.72, "distance").max(), fewest), most)
    labels = fcluster(tree, count, "maxclust")
    centroids = np.stack([long[labels == label].mean(0) for label in np.unique(labels)])
    speakers: np.ndarray = (embeddings @ centroids.T / np.linalg.norm(centroids, axis=1)).argmax(1)
    return speakers

"""Residual k-means: each level's codebook is fitted to what the levels before it left over."""

import warnings

import numpy as np

_ITERATIONS = 25


def _nearest(vectors: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    return np.asarray((np.square(codebook).sum(1) - 2 * vectors @ codebook.T).argmin(1))


def fit(vectors: np.ndarray, levels: int, codes: int, seed: int) -> np.ndarray:
    """`[levels, codes, width]`."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    codebooks = []
    # Several threads would add in any order. Fewer distinct vectors than codes are no fault.
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        for _ in range(levels):
            means = KMeans(codes, n_init=1, max_iter=_ITERATIONS, random_state=seed % 2**32)
            codebooks.append(means.fit(vectors).cluster_centers_)
            vectors = vectors - codebooks[-1][_nearest(vectors, codebooks[-1])]
    return np.stack(codebooks)


def quantise(vectors: np.ndarray, codebooks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The digits `[rows, levels]`, and what is left of each vector."""
    digits = np.empty((len(vectors), len(codebooks)), np.int64)
    for level, codebook in enumerate(codebooks):
        digits[:, level] = _nearest(vectors, codebook)
        vectors = vectors - codebook[digits[:, level]]
    return digits, vectors

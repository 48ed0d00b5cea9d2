"""The probability of each edge, over all trees with one root: the matrix-tree theorem.

A tree's weight is the product of its edges' weights. Their sum Z is the determinant of
the graph's Laplacian, and an edge's probability is its weight times ∂ log Z / ∂ weight.

Inverting the Laplacian gives those derivatives, but is numerically unstable when the scores favor
a cycle or two roots. So the determinant is computed by an elimination that never subtracts
(Grassmann, Taksar and Heyman), and then that elimination is differentiated.
"""

import numpy as np
from numba import njit


def compute_marginals(scores: np.ndarray) -> np.ndarray:
    """From (n, n) scores for head i and dependent k, return the (n, n) probabilities."""
    scores = scores.astype(np.float64)
    np.fill_diagonal(scores, -np.inf)
    scores[:, 0] = 0  # nothing enters the root, so this column is never read
    scores -= scores.max(axis=0)
    weights = np.exp(scores.clip(min=-230))  # so that no pivot is under 1e-100
    return (weights * _compiled_gradient(weights.copy())).clip(0, 1)


def _compute_gradient(W: np.ndarray) -> np.ndarray:
    """Z is the product of the pivots and of the root's edge to the one word that is left."""
    n = len(W)
    pivots = np.ones(n)
    for k in range(n - 1, 1, -1):  # eliminate word k, and reattach its dependents to its heads
        pivots[k] = W[1:k, k].sum()  # the root is left out, which gives it a single dependent
        for i in range(k):
            W[i, k] /= pivots[k]
            ratio = W[i, k]
            for j in range(k):
                W[i, j] += ratio * W[k, j]

    G = np.zeros((n, n))  # ∂ log Z / ∂ W, by reverse-mode differentiation of the same steps
    G[0, 1] = 1 / W[0, 1]
    for k in range(2, n):
        for i in range(k):
            ratio = W[i, k]
            total = 0.0
            for j in range(k):
                G[k, j] += ratio * G[i, j]
                total += G[i, j] * W[k, j]
            G[i, k] = total / pivots[k]
        G[1:k, k] += 1 / pivots[k] - (G[:k, k] * W[:k, k]).sum()
    return G


try:
    _compiled_gradient = njit(_compute_gradient, fastmath=True, cache=True)
except RuntimeError:  # no cache directory is writable, so each process compiles it
    _compiled_gradient = njit(_compute_gradient, fastmath=True)

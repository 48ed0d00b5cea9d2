"""Chu-Liu-Edmonds: the best dependency tree with exactly one root, in O(n²).

Let a node pick its best head, then let that head pick its own, and so on along a path.
When the path runs into itself, it has closed a cycle. Some best tree keeps all of that
cycle's edges but one, so the cycle can be contracted into a single node. An edge into
the new node is worth what it gains over the cycle's edge that it would replace.

No node may pick the root until one node is left. That node then takes the root's best
edge, so the tree has exactly one. Undoing the contractions gives every word its head.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
ROOT = 0
NONE = -1
MAX_SCORE = 1e100  # larger scores count as infinite, so that no sum can overflow


def decode(scores: ArrayLike, lengths: ArrayLike) -> Ints:
    """Find each sentence's best tree: heads[b, k] is the head of word k.

    scores is (bs, n, n), and scores[b, i, k] is for head i and dependent k.
    lengths is (bs,) and counts the root, which is node 0. Both may be CPU tensors.
    The root and the padding get head -1. As few -inf edges as possible are used.
    """
    scores = np.asarray(scores)
    lengths = np.asarray(lengths, dtype=np.int64)
    if scores.ndim != 3 or scores.shape[1] != scores.shape[2] or lengths.shape != scores.shape[:1]:
        raise ValueError(f"expected (bs, n, n) and (bs,), got {scores.shape} and {lengths.shape}")
    if scores.dtype != np.float32:  # numba compiles once for each type
        scores = scores.astype(np.float64, copy=False)
    return decode_batch(np.ascontiguousarray(scores), lengths)


def compile_function(function: Any) -> Any:
    """Compile with numba, and cache the result if a cache directory is writable."""
    try:
        return njit(function, cache=True)
    except RuntimeError:
        return njit(function)


@compile_function
def decode_batch(scores: Floats, lengths: Ints) -> Ints:
    heads = np.full(scores.shape[:2], NONE)
    for b, n in enumerate(lengths):
        if not 1 <= n <= scores.shape[1]:
            raise ValueError("each length counts the root, so it must be from 1 to n")
        if n == 1:
            continue
        # For a trained model, the words' best heads most often form a tree already.
        is_finite = pick_greedy_heads(scores[b], n, heads[b])
        if not is_finite or not is_tree(heads[b], n):
            chu_liu_edmonds(copy_incoming_edges(scores[b], n), heads[b])
    return heads


@compile_function
def pick_greedy_heads(scores: Floats, n: int, heads: Ints) -> bool:
    """Give each word its best head. Return whether those are finite, and no score is NaN."""
    best = scores[ROOT].copy()
    heads[1:n] = ROOT
    is_finite = True
    for head in range(n):
        for word in range(1, n):
            score = scores[head, word]
            if score > best[word] and head != word:
                best[word] = score
                heads[word] = head
            if not score < MAX_SCORE:  # which is true of NaN too
                is_finite = False
    return is_finite and best[1:n].min() > -MAX_SCORE


@compile_function
def is_tree(heads: Ints, n: int) -> bool:
    """Follow the heads from each word. Reaching a word twice from one start means a cycle."""
    visited_from = np.full(n, NONE)  # for each word, the word from which it was first reached
    root_count = 0
    for start in range(1, n):
        if heads[start] == ROOT:
            root_count += 1
        word = start
        while word != ROOT and visited_from[word] == NONE:
            visited_from[word] = start
            word = heads[word]
        if visited_from[word] == start:
            return False
    return root_count == 1


@compile_function
def copy_incoming_edges(scores: Floats, n: int) -> Floats:
    """Copy the scores so that row k holds the edges into word k, with -inf made finite."""
    incoming = np.zeros((n, n))
    largest = 0.0
    any_forbidden = False
    for word in range(1, n):
        for head in range(n):
            if head == word:
                continue
            score = scores[head, word]
            if not score < MAX_SCORE:
                raise ValueError("scores must not be NaN or +inf")
            if score > -MAX_SCORE:
                largest = max(largest, abs(score))
            else:
                any_forbidden = True
            incoming[word, head] = score
    if any_forbidden:
        lowest = -2 * n * largest - 1  # so low that the other edges can never make up for it
        return np.maximum(incoming, lowest)
    return incoming


@compile_function
def chu_liu_edmonds(incoming: Floats, heads: Ints) -> None:
    """Fill heads[1:n]. Nodes below n are the root and the words; cycles are numbered from n."""
    n = len(incoming)
    node_count = n
    # For each node:
    cycle_of = np.full(2 * n, NONE)  # the cycle that it was contracted into
    row_of = np.arange(2 * n)  # its row in `incoming`; a cycle reuses that of one of its nodes
    edge_from = np.zeros(2 * n, np.int64)  # the word that its chosen edge leaves
    edge_to = np.zeros(2 * n, np.int64)  # and the word that it enters
    # For each word, the row of the outermost node that holds it.
    outer_row = np.arange(n)
    # enters[row, head] is the word that the edge incoming[row, head] really enters.
    enters = np.empty((n, n), np.int32)
    for word in range(n):
        enters[word] = word
        incoming[word, word] = -np.inf  # from here on, -inf marks a node's own words

    path = np.empty(n, np.int64)  # each node on the path is the head of the one before
    path_index_of = np.full(n, NONE)  # for each row, its index in the path
    path[0] = 1
    path_index_of[1] = 0
    last = 0
    while True:
        node = path[last]
        row = row_of[node]
        head = pick_head(incoming[row])
        edge_from[node] = head
        edge_to[node] = enters[row, head]
        if head == ROOT:
            break

        first = path_index_of[outer_row[head]]
        if first == NONE:  # the head is a new word, so the path grows
            last += 1
            path[last] = head
            path_index_of[head] = last
            continue

        # The head is on the path, so the nodes from there on form a cycle. Contract it.
        cycle = node_count
        node_count += 1
        cycle_row = outer_row[head]
        for inner in path[first : last + 1]:
            cycle_of[inner] = cycle
            merge_edges(incoming, enters, cycle_row, row_of[inner])
        for word in range(n):
            if path_index_of[outer_row[word]] >= first:
                outer_row[word] = cycle_row
                incoming[cycle_row, word] = -np.inf
        row_of[cycle] = cycle_row
        path[first] = cycle
        last = first

    expand_cycles(cycle_of[:node_count], edge_from, edge_to, heads)


@compile_function
def pick_head(edges: Floats) -> int:
    """The best head outside the node, or the root if no other is left.

    From now on, each of the node's edges is worth what it gains over the chosen one.
    """
    head = ROOT
    best = -np.inf
    for word in range(1, len(edges)):
        if edges[word] > best:
            head = word
            best = edges[word]
    if head != ROOT:
        for word in range(len(edges)):
            edges[word] -= best
    return head


@compile_function
def merge_edges(incoming: Floats, enters: Ints, cycle_row: int, row: int) -> None:
    """Merge a node into its cycle, which keeps only the best edge from each head."""
    if row == cycle_row:
        return
    for head in range(len(incoming)):
        if incoming[row, head] > incoming[cycle_row, head]:
            incoming[cycle_row, head] = incoming[row, head]
            enters[cycle_row, head] = enters[row, head]


@compile_function
def expand_cycles(cycle_of: Ints, edge_from: Ints, edge_to: Ints, heads: Ints) -> None:
    """Outermost first, a node's edge replaces the edges of the inner nodes that it enters."""
    replaced = np.zeros(len(cycle_of), np.bool_)
    for node in range(len(cycle_of) - 1, ROOT, -1):
        if replaced[node]:
            continue
        word = edge_to[node]
        heads[word] = edge_from[node]
        inner = word
        while inner != node:
            replaced[inner] = True
            inner = cycle_of[inner]

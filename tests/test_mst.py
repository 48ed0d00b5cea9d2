import itertools

import numpy as np
import pytest
import torch
from ufal.chu_liu_edmonds import chu_liu_edmonds

import mst


def decode_single(scores):
    return mst.decode(scores[None], [len(scores)])[0]


def is_tree(heads):
    ancestors = np.array([0, *heads[1:]])
    if (ancestors[1:] == 0).sum() != 1 or ancestors.min() < 0:
        return False
    for _ in range(len(heads).bit_length()):
        ancestors = ancestors[ancestors]
    return not ancestors.any()


def score_tree(scores, heads):
    """Fewer -inf edges first, then a higher sum."""
    edges = scores[heads[1:], np.arange(1, len(heads))]
    return -np.isinf(edges).sum(), edges[np.isfinite(edges)].sum()


@pytest.mark.parametrize("n", range(2, 7))
@pytest.mark.parametrize("kind", ["normal", "ties", "forbidden", "greedy root"])
def test_equals_brute_force(n, kind):
    rng = np.random.default_rng(n)
    candidates = (np.array([-1, *heads]) for heads in itertools.product(range(n), repeat=n - 1))
    trees = [heads for heads in candidates if is_tree(heads)]
    for _ in range(25):
        scores = rng.integers(-1, 2, (n, n)) * 1.0 if kind == "ties" else rng.normal(size=(n, n))
        if kind == "forbidden":
            scores[rng.random((n, n)) < rng.random()] = -np.inf
        if kind == "greedy root":
            scores[0] += 100
        heads = decode_single(scores)
        assert is_tree(heads)
        assert score_tree(scores, heads) == pytest.approx(
            max(score_tree(scores, tree) for tree in trees)
        )


@pytest.mark.parametrize("n", [3, 15, 40, 150, 400])
@pytest.mark.parametrize("symmetric", [False, True])  # symmetric scores are full of cycles
def test_equals_ufal(n, symmetric):
    rng = np.random.default_rng(n)
    for _ in range(600 // n):
        scores = rng.normal(size=(n, n))
        if symmetric:
            scores = scores + scores.T
        reference = scores.T.copy()
        reference[:, 0] -= 1e4  # ufal allows several roots, unless each costs this much
        expected, heads = np.array(chu_liu_edmonds(reference)[0]), decode_single(scores)
        assert is_tree(heads)
        assert score_tree(scores, heads) == pytest.approx(score_tree(scores, expected))


def test_long_non_projective_tree():
    rng = np.random.default_rng(0)
    order = 1 + rng.permutation(2000)
    heads = np.full(2001, -1)
    heads[order] = [0, *order[:-1]]  # one long chain, whose arcs cross all over
    scores = rng.random((2001, 2001), np.float32)
    assert is_tree(decode_single(scores))
    scores[heads[1:], np.arange(1, 2001)] = 2
    assert (decode_single(scores) == heads).all()


@pytest.mark.parametrize("value", [0.0, -np.inf, np.finfo(np.float32).min])
def test_equal_scores(value):
    assert is_tree(decode_single(np.full((300, 300), value, np.float32)))


def test_lowest_float_as_mask():
    scores = np.full((4, 4), -np.inf)
    scores[0, 2], scores[2, 3], scores[1, 2] = 0, 0, np.finfo(np.float64).min
    assert decode_single(scores)[2:].tolist() == [0, 2]


def test_shortest_sentences():
    assert mst.decode(np.zeros((2, 2, 2)), [2, 1]).tolist() == [[-1, 0], [-1, -1]]


def test_padded_tensor_input():
    scores = torch.randn(2, 9, 9, generator=torch.Generator().manual_seed(0))
    scores[1, 4:] = torch.nan
    scores[1, :, 4:] = torch.nan
    original_scores = scores.clone()
    heads = mst.decode(scores, torch.tensor([9, 4]))
    assert heads[1].tolist() == [*decode_single(scores[1, :4, :4].numpy()), -1, -1, -1, -1, -1]
    torch.testing.assert_close(scores, original_scores, equal_nan=True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rejects_nan(value):
    scores = np.zeros((4, 4))
    scores[2, 3] = value
    with pytest.raises(ValueError, match="NaN"):
        decode_single(scores)


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((3, 3), [3]), ((1, 3, 4), [3]), ((2, 3, 3), [3]), ((1, 3, 3), [4]), ((1, 3, 3), [0])],
)
def test_rejects_wrong_shapes(shape, lengths):
    with pytest.raises(ValueError, match="expected|length"):
        mst.decode(np.zeros(shape), lengths)

import itertools
from dataclasses import replace

import numpy as np
import pytest
from conftest import load_data, read_model_metadata

from headwise import Parser, Sentence
from headwise.evaluation.calibration import compute_calibration_error, fit_temperature
from headwise.trees.marginals import compute_marginals
from mst import decode


def enumerate_trees(n):
    """Return the heads of every single-root tree, by brute force."""
    candidates = itertools.product(range(n), repeat=n - 1)
    heads = np.array([(0, *row) for row in candidates if row.count(0) == 1])
    ancestors = heads
    for _ in range(n):
        ancestors = np.take_along_axis(heads, ancestors, axis=1)
    return heads[(ancestors == 0).all(axis=1), 1:]


def compute_tree_probabilities(scores, trees):
    totals = scores[trees, range(1, len(scores))].sum(axis=1)
    return np.exp(totals - np.logaddexp.reduce(totals))


@pytest.mark.parametrize("n", [2, 3, 4, 6])
@pytest.mark.parametrize("spread", [1, 40])  # at 40, inverting the Laplacian fails
def test_marginals_equal_enumeration(n, spread):
    rng = np.random.default_rng(n)
    trees = enumerate_trees(n)
    assert len(trees) == (n - 1) ** (n - 2)
    for _ in range(30):
        scores = rng.normal(0, spread, (n, n))
        expected = np.zeros((n, n))
        probabilities = compute_tree_probabilities(scores, trees)
        np.add.at(expected, (trees, range(1, n)), probabilities[:, None])
        np.testing.assert_allclose(compute_marginals(scores), expected, atol=1e-10)


def test_marginals_of_extreme_scores():
    scores = np.random.default_rng(0).normal(0, 30, (300, 300))
    scores[0, ::10] = 500
    scores[5] = -np.inf
    marginals = compute_marginals(scores)
    np.testing.assert_allclose([*marginals.sum(axis=0)[1:], marginals[0].sum()], 1)


def test_temperature_removes_overconfidence():
    rng = np.random.default_rng(0)
    trees = enumerate_trees(6)
    gold = []
    predicted = []
    for scores in rng.normal(0, 2, (590, 6, 6)):
        gold_heads = rng.choice(trees, p=compute_tree_probabilities(scores, trees))
        heads = decode(scores[None], [6])[0, 1:]
        gold.append(Sentence(list("abcde"), gold_heads.tolist()))
        predicted.append(Sentence(list("abcde"), heads.tolist(), scores=2 * scores))
    assert fit_temperature(gold, predicted) == pytest.approx(2, abs=0.2)
    scaled = [replace(tree, scores=tree.scores / 2) for tree in predicted]
    assert compute_calibration_error(gold, scaled) < 0.03
    assert compute_calibration_error(gold, predicted) > 0.1


def test_mean_confidence_equals_dev_accuracy(trained_runs):
    gold = load_data("sample", limit_dev=20).dev
    trees = Parser.load(trained_runs[0]).parse([sentence.words for sentence in gold])
    mean = np.mean([probability for tree in trees for probability in tree.confidence])
    assert mean == pytest.approx(read_model_metadata(trained_runs[0])["metrics"]["uas"], abs=0.005)


def test_min_confidence_is_calibrated(all_tasks_run):
    parser = Parser.load(all_tasks_run)
    sentences = [sentence.words for sentence in load_data("sample").dev]
    partial_trees = parser.parse(sentences, min_confidence=0.8)
    for tree, partial_tree in zip(parser.parse(sentences), partial_trees, strict=True):
        pairs = zip(tree.heads, tree.confidence, strict=True)
        assert partial_tree.heads == [head if p >= 0.8 else None for head, p in pairs]
    assert {head is None for tree in partial_trees for head in tree.heads} == {True, False}


def test_min_confidence_keeps_accurate_labels(all_tasks_run):
    gold = load_data("sample").dev
    gold_labels = np.concatenate([tree.labels for tree in gold])
    parser = Parser.load(all_tasks_run)

    def measure_labels(min_confidence):
        trees = parser.parse([tree.words for tree in gold], min_confidence)
        labels = np.concatenate([tree.labels for tree in trees])
        return np.mean(labels != "_"), np.mean((labels == gold_labels)[labels != "_"])

    full_coverage, full_accuracy = measure_labels(0)
    coverage, accuracy = measure_labels(0.9)
    assert full_coverage == 1
    assert 0.1 < coverage < 0.9
    assert accuracy > full_accuracy + 0.1


def test_reparsing_updates_confidence(trained_runs):
    first, second = map(Parser.load, trained_runs)
    words = ["The", "old", "dog", "slept", "."]
    (tree,) = first.parse([words])
    old_confidence = tree.confidence
    (tree,) = second.annotate_sentences([tree])
    assert tree.confidence == second.parse([words])[0].confidence != old_confidence

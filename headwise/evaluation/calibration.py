"""Fit and measure calibration: heads with a confidence of 90% should be correct 90% of the time."""

from dataclasses import replace

import numpy as np

from headwise.trees.sentence import Sentence

SAMPLE_SIZE = 600  # sentences, which suffice to fit one parameter


def fit_temperature(gold: list[Sentence], predicted: list[Sentence]) -> float:
    """Return the divisor of the scores at which the mean confidence equals the accuracy."""
    stride = 1 + len(gold) // SAMPLE_SIZE
    gold = gold[::stride]
    predicted = predicted[::stride]
    low = 0.5
    high = 4.5
    for _ in range(8):  # binary search
        middle = (low + high) / 2
        scaled = [replace(t, scores=t.scores / middle) for t in predicted if t.scores is not None]
        confidence, accuracy = _collect_outcomes(gold, scaled)
        if confidence.mean() > accuracy.mean():
            low = middle
        else:
            high = middle
    return (low + high) / 2


def compute_calibration_error(gold: list[Sentence], predicted: list[Sentence]) -> float:
    """Return the expected calibration error over ten bins of equal width."""
    confidence, accuracy = _collect_outcomes(gold, predicted)
    gaps, _ = np.histogram(confidence, bins=10, range=(0, 1), weights=confidence - accuracy)
    return float(abs(gaps).sum() / len(accuracy))


def _collect_outcomes(
    gold: list[Sentence], predicted: list[Sentence]
) -> tuple[np.ndarray, np.ndarray]:
    """For each known gold head, return the confidence, and 1 if the prediction is correct."""
    confidence = []
    accuracy = []
    for gold_tree, tree in zip(gold, predicted, strict=True):
        words = zip(gold_tree.heads, tree.heads, tree.confidence, strict=True)
        for gold_head, head, probability in words:
            if gold_head is not None:
                confidence.append(probability)
                accuracy.append(1 if head == gold_head else 0)
    return np.array(confidence), np.array(accuracy)

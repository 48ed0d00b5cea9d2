"""Identify a text's language by naive Bayes over hashed character n-grams."""

import unicodedata
from functools import cached_property

import numpy as np
import regex
import torch
from torch import Tensor, nn

from headwise.trees.sentence import UNDETERMINED_LANGUAGE, Sentence

BUCKETS = 2**16
MAX_ORDER = 4
MAX_LENGTH = 1000  # characters that are read of a text
SMOOTHING = 0.05
COST_UNITS = 10  # per nat, so that a cost fits in one byte
PRIOR_LENGTH = 100  # n-grams; it shrinks the evidence of a short text that it is in no language
MAX_EXCESS_COST = 0.7  # nats per n-gram above a language's mean; more means another language
NON_LETTERS = regex.compile(r"[^\p{L}\p{M}]+")


class LanguageIdentifier(nn.Module):
    """A module only so that its buffers are saved with the column heads."""

    costs: Tensor  # (BUCKETS, languages): negative log-probabilities
    means: Tensor  # (languages,): of the cost per n-gram, on held-out sentences

    def __init__(self, languages: list[str]) -> None:
        super().__init__()
        self.languages = languages
        self.register_buffer("costs", torch.zeros(BUCKETS, len(languages), dtype=torch.uint8))
        self.register_buffer("means", torch.zeros(len(languages)))

    def fit_counts(self, trees: list[Sentence]) -> None:
        for i, language in enumerate(self.languages):
            texts = dict.fromkeys(tree.text for tree in trees if tree.language == language)
            sentence_ngrams = [hash_ngrams(text) for text in texts]
            counts = np.bincount(np.concatenate(sentence_ngrams), minlength=BUCKETS)
            total = counts.sum() + SMOOTHING * BUCKETS
            costs = -np.log((counts + SMOOTHING) / total)
            self.costs[:, i] = torch.from_numpy((COST_UNITS * costs).round().clip(max=255))

            # Each sentence's cost without its own counts is that of a held-out sentence.
            mean_costs = []
            for ngrams in sentence_ngrams:
                _, inverse, own_counts = np.unique(ngrams, return_inverse=True, return_counts=True)
                other_counts = counts[ngrams] - own_counts[inverse]
                mean_costs.append(-np.log((other_counts + SMOOTHING) / total).mean())
            lengths = list(map(len, sentence_ngrams))
            self.means[i] = np.average(mean_costs, weights=lengths)

    def identify_language(self, text: str) -> str:
        """Return UNDETERMINED_LANGUAGE for a text that is unlike all the languages."""
        costs, means = self._arrays
        ngrams = hash_ngrams(text)
        mean_costs = costs[ngrams].mean(axis=0) / COST_UNITS
        best = int(mean_costs.argmin())
        weight = len(ngrams) / (len(ngrams) + PRIOR_LENGTH)
        is_known = weight * (mean_costs[best] - means[best]) <= MAX_EXCESS_COST
        return self.languages[best] if is_known else UNDETERMINED_LANGUAGE

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        """The buffers on the CPU. They are constant once the model predicts."""
        return [buffer.cpu().numpy() for buffer in (self.costs, self.means)]


def hash_ngrams(text: str) -> np.ndarray:
    """Return the buckets of the n-grams of the lower-cased words, for n from 1 to MAX_ORDER."""
    words = NON_LETTERS.sub(" ", unicodedata.normalize("NFC", text[:MAX_LENGTH]).lower()).strip()
    code_points = np.frombuffer(f" {words} ".encode("utf-32-le"), np.uint32)
    hashes = np.zeros_like(code_points)
    buckets = []
    for order in range(MAX_ORDER):
        hashes = (hashes[: len(code_points) - order] + code_points[order:]) * np.uint32(2654435761)
        buckets.append(hashes >> 16)
        if len(hashes) == 1:
            break
    return np.concatenate(buckets).astype(np.int64)

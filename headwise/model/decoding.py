"""Choose the other columns of trees, one after another, from the heads of one or more models."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise.encoder.batches import Batch
from headwise.model.columns import MASKED_SCORE, ColumnHeads
from headwise.model.word_features import PackedWords
from headwise.system.precision import autocast
from headwise.trees.relations import UNKNOWN, strip_subtype
from headwise.trees.sentence import COLUMNS, UNKNOWN_VALUES, Sentence

LABEL_PENALTY = 200


class ColumnScorer(NamedTuple):
    """The column heads of one model, with their input for one batch."""

    columns: ColumnHeads
    words: PackedWords
    dtype: torch.dtype

    def score_column(self, task: str, trees: list[Sentence]) -> Tensor:
        with autocast(self.dtype, self.words.states.device):
            return self.columns.score_column(task, self.words, trees)


def constrain_edges(edges: Tensor, sentences: list[Sentence]) -> Tensor:
    """Forbid the (bs, n, n) edges that contradict a known head, or a known label's root status."""
    edges = edges.clone()
    for scores, sentence in zip(edges.numpy(), sentences, strict=True):
        if not sentence.has_heads() and not sentence.has_column("labels"):
            continue
        for k, (head, label) in enumerate(zip(sentence.heads, sentence.labels, strict=True), 1):
            if head is not None:
                scores[:, k] = -math.inf
                scores[head, k] = 0
            elif label != UNKNOWN:  # a finite penalty, since the labels may contradict each other
                is_root = strip_subtype(label).lower() == "root"
                scores[slice(1, None) if is_root else 0, k] -= LABEL_PENALTY
    return edges


def build_trees(batch: Batch, edges: Tensor, heads: Tensor) -> list[Sentence]:
    """Return new sentences with only the (bs, n) `heads` and their (bs, n, n) scores."""
    scores = edges.cpu().numpy()
    trees = []
    for b, (sentence, row) in enumerate(zip(batch.sentences, heads.tolist(), strict=True)):
        n = batch.lengths[b]
        tree = Sentence(sentence.words, row[1:n], language=sentence.language)
        tree.source_location = sentence.source_location
        tree.scores = scores[b, :n, :n].copy()
        trees.append(tree)
    return trees


def fill_columns(
    trees: list[Sentence], scorers: list[ColumnScorer], min_confidence: float = 0
) -> set[str]:
    """Fill the unknown values of `trees`, and return the lexicon keys that changed a lemma.

    The first scorer must have every column. Values below `min_confidence` stay unknown, except
    for FEATS, where CoNLL-U cannot distinguish unknown features from none.
    """
    primary = scorers[0].columns
    used_keys: set[str] = set()
    for task in primary.classes:
        scores = score_column(task, trees, scorers)
        for word_index, position in primary.find_excluded_tags(task, trees):
            scores[word_index, position] += MASKED_SCORE
        best_indices = scores.max(dim=1).indices
        if min_confidence and task != "feats":
            is_uncertain = scores.softmax(dim=1).amax(dim=1) < min_confidence
            best_indices = best_indices.masked_fill(is_uncertain, scores.shape[1])

        unknown_value: Any = UNKNOWN_VALUES[COLUMNS[task]]
        pairs = zip(primary.list_values(task, trees), best_indices.tolist(), strict=True)
        values = [options[i] if i < len(options) else unknown_value for options, i in pairs]
        if task == "lemmas":
            used_keys = primary.correct_lemmas(trees, values)
        _fill_unknown_values(task, trees, values)
    return used_keys


def _fill_unknown_values(task: str, trees: list[Sentence], all_values: list[str]) -> None:
    start = 0
    for tree in trees:
        values = all_values[start : start + len(tree)]
        start += len(values)
        if tree.has_column(task):
            pairs = zip(tree.get_known_values(task), values, strict=True)
            values = [known or value for known, value in pairs]
        tree.get_column(task)[:] = values


def score_column(task: str, trees: list[Sentence], scorers: list[ColumnScorer]) -> Tensor:
    """Return (words, candidates), averaged over the scorers that agree with the first's classes."""
    vocabulary = scorers[0].columns.vocabulary
    voters = [s for s in scorers if s.columns.vocabulary.is_compatible(vocabulary, task)]
    return average_probabilities([scorer.score_column(task, trees) for scorer in voters])


def average_probabilities(scores: list[Tensor]) -> Tensor:
    """Return the log of the mean softmax over dimension 1."""
    if len(scores) == 1:
        return scores[0]
    log_probabilities = torch.stack([logits.log_softmax(dim=1) for logits in scores])
    return log_probabilities.logsumexp(dim=0) - math.log(len(scores))

"""Decode from the averaged probabilities of one or more models."""

from collections.abc import Callable
from threading import RLock
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import mst
from headwise.data.treebanks import UNNAMED_LANGUAGE
from headwise.encoder.batches import Batch, Example, group_by_length
from headwise.encoder.encoder import share_feature_stores
from headwise.model.decoding import (
    ColumnScorer,
    average_probabilities,
    build_trees,
    constrain_edges,
    fill_columns,
)
from headwise.model.parser_model import ParserModel, ParserOutput
from headwise.model.vocabulary import DEPENDENT_TASKS
from headwise.system.device import halve_on_memory_error, scale_batch_limit, translate_memory_errors
from headwise.system.errors import HeadwiseError
from headwise.system.progress import show_progress
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import COLUMNS, Sentence

T = TypeVar("T")


class ScoredBatch(NamedTuple):
    """The same sentences, as each model's batch and output."""

    batches: list[Batch]
    outputs: list[ParserOutput]
    edges: Tensor  # (bs, n, n), averaged, on the CPU


class Ensemble:
    """The models may differ in their subwords, because they are combined at the word level."""

    def __init__(
        self, models: list[ParserModel], names: list[str], batchsize: int, temperature: float
    ) -> None:
        self.models = models
        self.device = models[0].device
        # A scorer that was trained on single sentences may not handle more.
        self.batchsize = scale_batch_limit(batchsize, self.device) if batchsize > 1 else 1
        self.temperature = temperature
        self.columns = _find_primary_model(models, names).columns
        self.lock = RLock()  # a forward hook would also capture another thread's states
        share_feature_stores([encoder for model in models for encoder in model.encoders.values()])

    def predict_trees(
        self, sentences: list[Sentence], min_confidence: float = 0, calibrate: bool = True
    ) -> list[Sentence]:
        """Return the best tree with each sentence's known values.

        With `calibrate`, a head's probability is its `confidence`, and otherwise its softmax.
        """
        trees = self.map_batches(sentences, lambda batch: self.decode_batch(batch, min_confidence))
        if min_confidence:
            for tree in trees:
                probabilities = tree.confidence if calibrate else self._compute_softmax(tree)
                _remove_uncertain_heads(tree, probabilities, min_confidence)
        return trees

    @torch.no_grad()
    def map_batches(
        self, sentences: list[Sentence], function: Callable[[ScoredBatch], list[T]]
    ) -> list[T]:
        """Score the sentences in batches. Return the results of `function`, in input order."""
        results: dict[int, T] = {}
        with self.lock, translate_memory_errors("Split the longest sentences."):
            examples_by_model = [model.eval().examples(sentences) for model in self.models]
            for model, examples in zip(self.models, examples_by_model, strict=True):
                for store in model.feature_stores:
                    store.preload_features([example.ids for example in examples], model.device)

            def process_group(group: list[int]) -> list[T]:
                selected = [[examples[i] for i in group] for examples in examples_by_model]
                return function(self._score_batch(selected))

            by_sentence = zip(*examples_by_model, strict=True)
            lengths = [max(len(example.ids) for example in examples) for examples in by_sentence]
            groups = group_by_length(lengths, self.batchsize, self.device)
            for group in show_progress("parsing", groups):
                results.update(zip(group, halve_on_memory_error(process_group, group), strict=True))
        return [results[i] for i in range(len(sentences))]

    def _score_batch(self, examples_by_model: list[list[Example]]) -> ScoredBatch:
        batches = list(map(ParserModel.batch, self.models, examples_by_model))
        outputs = [model(batch) for model, batch in zip(self.models, batches, strict=True)]
        n = max(batches[0].lengths)  # beyond this, the padding depends on a model's dtype
        edges = average_probabilities([output.edges[:, :n, :n] for output in outputs])
        return ScoredBatch(batches, outputs, edges.cpu())

    def decode_batch(
        self, scored: ScoredBatch, min_confidence: float = 0, is_constrained: bool = True
    ) -> list[Sentence]:
        batch = scored.batches[0]
        edges = constrain_edges(scored.edges, batch.sentences) if is_constrained else scored.edges
        heads = torch.as_tensor(mst.decode(edges, batch.lengths))
        trees = build_trees(batch, edges / self.temperature, heads)
        for sentence, tree in zip(batch.sentences, trees, strict=True):
            tree.language = sentence.language or self.identify_language(" ".join(sentence.words))
            for task in COLUMNS if is_constrained else ():
                tree.get_column(task)[:] = sentence.get_column(task)
        if self.columns:
            fill_columns(trees, self.bind_columns(scored, heads), min_confidence)
        return trees

    def bind_columns(self, scored: ScoredBatch, heads: Tensor) -> list[ColumnScorer]:
        """Return a scorer for each model with column heads. The first has every column."""
        members = zip(self.models, scored.batches, scored.outputs, strict=True)
        scorers = [
            model.bind_columns(batch, output, heads)
            for model, batch, output in members
            if model.columns
        ]
        return sorted(scorers, key=lambda scorer: scorer.columns is not self.columns)

    def identify_language(self, text: str) -> str | None:
        """A model of one language assumes that language. None if it does not know its name."""
        if self.columns and self.columns.identifier:
            return self.columns.identifier.identify_language(text)
        languages = self.columns.vocabulary.languages if self.columns else {}
        return next((language for language in languages if language != UNNAMED_LANGUAGE), None)

    def _compute_softmax(self, tree: Sentence) -> list[float]:
        """Return the probability of each word's head, without the temperature."""
        probabilities = (torch.tensor(tree.scores) * self.temperature).softmax(dim=0)
        return [float(probabilities[head, k]) for k, head in enumerate(tree.heads, start=1)]


def _remove_uncertain_heads(
    tree: Sentence, probabilities: list[float], min_confidence: float
) -> None:
    for k, probability in enumerate(probabilities):
        if probability < min_confidence:
            tree.heads[k] = None
            tree.labels[k] = UNKNOWN


def _find_primary_model(models: list[ParserModel], names: list[str]) -> ParserModel:
    """Return the model that has every column. The others must agree with its classes."""
    classes = [model.columns.classes if model.columns else {} for model in models]
    primary = max(range(len(models)), key=lambda i: len(classes[i]))
    for name, model_classes in zip(names, classes, strict=True):
        for task in model_classes:
            # Members that differ in a dependent task, as across releases, leave it to the primary.
            may_differ = task in DEPENDENT_TASKS and task in classes[primary]
            if not may_differ and model_classes[task] != classes[primary].get(task):
                raise HeadwiseError(
                    f"{names[primary]} and {name} cannot form an ensemble: "
                    f"their classes for {task} differ."
                )
    return models[primary]

"""Rank the heads, labels and tags of annotated sentences by their probability under a parser."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from headwise.encoder.batches import pad_rows
from headwise.model.decoding import score_column
from headwise.model.ensemble import Ensemble, ScoredBatch
from headwise.parser import Parser, split_chunks
from headwise.trees.sentence import Sentence

REVIEWED_TASKS = ("labels", "upos", "xpos")


class ReviewItem(NamedTuple):
    sent_id: str
    id: int
    form: str
    column: str  # "heads", or one of REVIEWED_TASKS
    value: int | str
    suggestion: int | str | None
    probability: float  # of `value`


class SentenceReview(NamedTuple):
    sentence: Sentence
    predicted: Sentence
    items: list[ReviewItem]

    def describe_value(self, column: str, value: int | str | None) -> str:
        """Add its word to a head."""
        if column != "heads" or not isinstance(value, int):
            return str(value)
        return f"{value} ({self.sentence.words[value - 1] if value else 'root'})"


def review_sentences(parser: Parser, sentences: list[Sentence]) -> list[SentenceReview]:
    """A sentence without a `# sent_id` is named by its number."""
    reviews = []
    for chunk in split_chunks(sentences):
        reviews += parser.ensemble.map_batches(chunk, partial(_review_batch, parser.ensemble))
    for number, review in enumerate(reviews, start=1):
        sent_id = review.sentence.get_comment("sent_id") or str(number)
        review.items[:] = [item._replace(sent_id=sent_id) for item in review.items]
    return reviews


def rank_items(reviews: list[SentenceReview]) -> list[tuple[SentenceReview, ReviewItem]]:
    pairs = [(review, item) for review in reviews for item in review.items]
    return sorted(pairs, key=lambda pair: pair[1].probability)


def describe_unusual_values(parser: Parser, sentences: list[Sentence]) -> list[str]:
    """Name the labels and tags that the model does not know, and those that occur once."""
    classes = parser.ensemble.columns.classes if parser.ensemble.columns else {}
    notes = []
    for task in REVIEWED_TASKS:
        counts = Counter(value for tree in sentences for value in tree.get_known_values(task))
        values = sorted(value for value in counts if value)
        unknown = [value for value in values if task in classes and value not in classes[task]]
        if unknown:
            notes.append(f"{task} that the model does not know: {', '.join(unknown)}")
        if singletons := [value for value in values if counts[value] == 1 and value not in unknown]:
            notes.append(f"{task} that occur once: {', '.join(singletons)}")
    return notes


def _review_batch(ensemble: Ensemble, scored: ScoredBatch) -> list[SentenceReview]:
    sentences = scored.batches[0].sentences
    trees = ensemble.decode_batch(scored, is_constrained=False)
    reviews = [SentenceReview(*pair, []) for pair in zip(sentences, trees, strict=True)]
    for sentence, tree, items in reviews:
        probabilities = replace(tree, heads=sentence.heads).confidence
        for word, head, probability in zip(sentence, tree.heads, probabilities, strict=True):
            if word.head is not None:
                items.append(
                    ReviewItem("", word.id, word.form, "heads", word.head, head, probability)
                )
        tree.scores = None  # frees the memory
    if ensemble.columns:
        _review_columns(ensemble, scored, reviews)
    return reviews


def _review_columns(ensemble: Ensemble, scored: ScoredBatch, reviews: list[SentenceReview]) -> None:
    """A label is scored on the file's own edge, and an XPOS given the file's UPOS."""
    assert ensemble.columns
    head_rows = [[0, *(head or 0 for head in review.sentence.heads)] for review in reviews]
    scorers = ensemble.bind_columns(scored, pad_rows(head_rows, 0, torch.device("cpu")))
    sentences = [replace(review.sentence, language=review.predicted.language) for review in reviews]
    words = [(review, word) for review in reviews for word in review.sentence]
    for task in REVIEWED_TASKS:
        if task not in ensemble.columns.classes:
            continue
        probabilities = score_column(task, sentences, scorers).softmax(dim=1).cpu().numpy()
        candidates = ensemble.columns.list_values(task, sentences)
        values = [value for sentence in sentences for value in sentence.get_known_values(task)]
        rows = zip(words, values, candidates, probabilities, strict=True)
        for (review, word), value, names, row in rows:
            if value and names:
                probability = float(row[names.index(value)]) if value in names else 0.0
                suggestion = names[row.argmax()]
                item = ReviewItem("", word.id, word.form, task, value, suggestion, probability)
                review.items.append(item)

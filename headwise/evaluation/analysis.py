"""Classify and count a parser's errors. docs/report.md states the rules."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headwise.evaluation.metrics import compare_trees
from headwise.trees.relations import UNKNOWN, is_wrong_label, strip_subtype
from headwise.trees.sentence import Sentence

ATTACHMENTS = {  # by the gold relation of the word that has the wrong head
    "prepositional phrase": (),  # an obl or nmod that has an adposition
    "verb phrase": ("acl", "advcl", "ccomp", "csubj", "xcomp"),
    "modifier": ("advmod", "amod", "compound", "nmod", "nummod", "obl"),
    "coordination": ("cc", "conj"),
}
ARC_LENGTHS = {"root": 0, "1": 1, "2": 2, "3–5": 5, "6–10": 10, "over 10": np.inf}
SENTENCE_LENGTHS = {"1–10": 10, "11–20": 20, "21–30": 30, "31–40": 40, "over 40": np.inf}


class Outcome(NamedTuple):
    """The prediction for one word whose gold head is known."""

    gold: Sentence
    predicted: Sentence
    k: int  # the word's 0-based index

    @property
    def gold_relation(self) -> str:
        return strip_subtype(self.gold.labels[self.k])

    @property
    def predicted_relation(self) -> str:
        return strip_subtype(self.predicted.labels[self.k])

    @property
    def wrong_head(self) -> bool:
        return self.gold.heads[self.k] != self.predicted.heads[self.k]

    @property
    def wrong_label(self) -> bool:
        """Only on the correct edge, so that no word counts as two errors."""
        if self.wrong_head or not self.predicted.has_column("labels"):
            return False
        return is_wrong_label(self.gold.labels[self.k], self.predicted.labels[self.k])

    @property
    def arc_length(self) -> int:
        head = self.gold.heads[self.k]
        return abs(head - self.k - 1) if head else 0

    @property
    def attachment(self) -> str | None:
        if self.gold_relation in ("obl", "nmod") and self._has_adposition():
            return "prepositional phrase"
        for kind, relations in ATTACHMENTS.items():
            if self.gold_relation in relations:
                return kind
        return None

    def _has_adposition(self) -> bool:
        for head, label, tag in zip(self.gold.heads, self.gold.labels, self.gold.tags, strict=True):
            if head == self.k + 1 and strip_subtype(label) == "case" and tag in ("ADP", UNKNOWN):
                return True
        return False


class ErrorCounts(NamedTuple):
    words: int
    wrong_heads: int
    wrong_labels: int


def collect_outcomes(gold: list[Sentence], trees: list[Sentence]) -> list[Outcome]:
    return [
        Outcome(sentence, tree, k)
        for sentence, tree in zip(gold, trees, strict=True)
        for k, head in enumerate(sentence.heads)
        if head is not None
    ]


def build_error_tables(words: list[Outcome]) -> dict[str, dict[str, ErrorCounts]]:
    """The groups and their order depend on gold alone, so two parsers' tables line up."""
    relations = Counter(word.gold_relation for word in words)
    relations_by_frequency = [name for name, _ in relations.most_common()]
    return {
        "attachment": _count_errors(words, lambda word: word.attachment, list(ATTACHMENTS)),
        "arc length": _count_errors_by_size(words, lambda word: word.arc_length, ARC_LENGTHS),
        "sentence length": _count_errors_by_size(
            words, lambda word: len(word.gold), SENTENCE_LENGTHS
        ),
        "relation": _count_errors(words, lambda word: word.gold_relation, relations_by_frequency),
    }


def compute_precision_recall(words: list[Outcome]) -> dict[str, tuple[float | None, float]]:
    """A word is correct only if its head is too. An unpredicted relation has precision None."""
    labelled = [word for word in words if word.gold_relation != UNKNOWN]
    gold_counts = Counter(word.gold_relation for word in labelled)
    predicted = Counter(word.predicted_relation for word in labelled)
    attached = [word for word in labelled if not word.wrong_head]
    correct = Counter(w.gold_relation for w in attached if w.gold_relation == w.predicted_relation)
    results = {}
    for name, total in gold_counts.most_common():
        precision = correct[name] / predicted[name] if predicted[name] else None
        results[name] = (precision, correct[name] / total)
    return results


def count_confusions(words: list[Outcome]) -> Counter[tuple[str, str]]:
    return Counter(
        (word.gold_relation, word.predicted_relation) for word in words if word.wrong_label
    )


def select_examples(words: list[Outcome], kind: str) -> list[Outcome]:
    """Return one error of type `kind` per sentence. Short sentences with few errors come first."""
    wrong = [word for word in words if word.wrong_head]
    by_sentence = {tuple(word.gold.words): word for word in wrong if word.attachment == kind}
    error_counts = Counter(id(word.gold) for word in wrong)

    def get_complexity(word: Outcome) -> int:
        return 4 * error_counts[id(word.gold)] + abs(len(word.gold) - 10)

    return sorted(by_sentence.values(), key=get_complexity)


def run_paired_bootstrap(
    gold: list[Sentence], first: list[Sentence], second: list[Sentence], samples: int = 10_000
) -> dict[str, tuple[float, float, float]]:
    """For each metric, return the 95% interval of `second` minus `first`, and the two-sided p."""
    rows = defaultdict(list)  # per sentence: the difference in correct items, and the item count
    for sentence, first_tree, second_tree in zip(gold, first, second, strict=True):
        second_matches = compare_trees(sentence, second_tree)
        for key, matches in compare_trees(sentence, first_tree).items():
            if matches and key in second_matches:
                difference = second_matches[key].count(True) - matches.count(True)
                rows[key].append((difference, len(matches)))

    results = {}
    generator = np.random.default_rng(0)
    for key, pairs in rows.items():
        # Sampling the counts of the distinct rows is equivalent to sampling rows, and faster.
        distinct_rows, counts = np.unique(pairs, axis=0, return_counts=True)
        resampled_counts = generator.multinomial(len(pairs), counts / len(pairs), samples)
        differences, sizes = (resampled_counts @ distinct_rows).T
        low, high = np.percentile(differences / sizes, [2.5, 97.5])
        tail_count = min(np.count_nonzero(differences <= 0), np.count_nonzero(differences >= 0))
        results[key] = (low, high, min(1, 2 * (int(tail_count) + 1) / (samples + 1)))
    return results


def _count_errors(
    words: list[Outcome], get_group: Callable[[Outcome], str | None], order: list[str]
) -> dict[str, ErrorCounts]:
    groups = defaultdict(list)
    for word in words:
        groups[get_group(word)].append(word)
    table = {}
    for name in order:
        if group := groups.get(name):
            wrong_heads = [word for word in group if word.wrong_head]
            wrong_labels = [word for word in group if word.wrong_label]
            table[name] = ErrorCounts(len(group), len(wrong_heads), len(wrong_labels))
    return table


def _count_errors_by_size(
    words: list[Outcome], get_size: Callable[[Outcome], int], bins: dict[str, float]
) -> dict[str, ErrorCounts]:
    def get_bin(word: Outcome) -> str:
        return next(name for name, largest in bins.items() if get_size(word) <= largest)

    return _count_errors(words, get_bin, list(bins))

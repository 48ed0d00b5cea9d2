"""Score predicted trees against gold trees, over all words including punctuation."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from statistics import fmean

from headwise.trees.relations import UNKNOWN, is_wrong_label
from headwise.trees.sentence import COLUMNS, Sentence

METRIC_NAMES = {
    "root_accuracy": "root accuracy",
    "uas": "UAS",
    "las": "LAS",
    "full_las": "LAS with subtypes",
    "upos": "UPOS",
    "xpos": "XPOS",
    "feats": "UFeats",
    "lemmas": "Lemmas",
    "exact_match": "whole sentences",
    "labelled_match": "whole, with labels",
}
METRIC_DESCRIPTIONS = {
    "root_accuracy": "Words whose highest-scoring head is correct, before a tree is enforced. "
    "This is the course's term: it is not about the sentence's root.",
    "uas": "Words with the correct head.",
    "las": "Words with the correct head and relation. nmod:poss counts as nmod.",
    "full_las": "Words with the correct head and exactly the correct label.",
    "upos": "Words with the correct universal part of speech.",
    "xpos": "Words with the correct tag from the treebank's own set.",
    "feats": "Words whose universal features are all correct.",
    "lemmas": "Words with the correct lemma.",
    "exact_match": "Sentences in which every head is correct.",
    "labelled_match": "Sentences in which every head and relation is correct.",
}
# The task that a parser must predict for each metric to be defined.
REQUIRED_TASKS = dict.fromkeys(["las", "full_las", "labelled_match"], "labels")
REQUIRED_TASKS |= {task: task for task in ("upos", "xpos", "feats", "lemmas")}
UNIVERSAL_FEATURES = {  # UD's scorer compares only these
    *("PronType", "NumType", "Poss", "Reflex", "Foreign", "Abbr", "Gender", "Animacy", "Number"),
    *("Case", "Definite", "Degree", "VerbForm", "Mood", "Tense", "Aspect", "Voice", "Evident"),
    *("Polarity", "Person", "Polite"),
}
LOGGED_METRICS = ("root_accuracy", "uas", "las", "upos", "xpos", "feats", "lemmas")


def compute_metrics(gold: Iterable[Sentence], predicted: Iterable[Sentence]) -> dict[str, float]:
    """Return each metric as a fraction. Omit it if either side lacks its column entirely."""
    correct_counts: Counter[str] = Counter()
    totals: Counter[str] = Counter()
    missing_tasks = set(COLUMNS)
    for gold_tree, tree in zip(gold, predicted, strict=True):
        missing_tasks = {task for task in missing_tasks if not tree.has_column(task)}
        for key, matches in compare_trees(gold_tree, tree).items():
            correct_counts[key] += matches.count(True)
            totals[key] += len(matches)
    keys = [key for key in METRIC_NAMES if REQUIRED_TASKS.get(key) not in missing_tasks]
    return {key: correct_counts[key] / totals[key] for key in keys if totals[key]}


def average_treebanks(
    gold: list[Sentence], predicted: list[Sentence], treebank_names: list[str]
) -> dict[str, float]:
    """Return the mean of each metric over the treebanks, and then each one's as NAME/METRIC."""
    values_by_key = defaultdict(list)
    treebank_metrics = {}
    for name in dict.fromkeys(treebank_names):
        indices = [i for i, treebank_name in enumerate(treebank_names) if treebank_name == name]
        metrics = compute_metrics([gold[i] for i in indices], [predicted[i] for i in indices])
        for key, value in metrics.items():
            values_by_key[key].append(value)
            if key in LOGGED_METRICS:
                treebank_metrics[f"{name}/{key}"] = value
    return {key: fmean(values) for key, values in values_by_key.items()} | treebank_metrics


def format_metrics(metrics: dict[str, float]) -> str:
    keys = [key for key in LOGGED_METRICS if key in metrics]
    return "  ".join(f"{METRIC_NAMES[key]} {metrics[key]:.2%}" for key in keys)


def compare_trees(gold: Sentence, predicted: Sentence) -> dict[str, list[bool]]:
    """For each metric, return whether each item with a known gold value is correct."""
    with_head = [k for k, head in enumerate(gold.heads) if head is not None]
    with_label = [k for k in with_head if gold.labels[k] != UNKNOWN]
    same_head = [a == b for a, b in zip(gold.heads, predicted.heads, strict=True)]
    same_label = [a == b for a, b in zip(gold.labels, predicted.labels, strict=True)]
    wrong_relation = list(map(is_wrong_label, gold.labels, predicted.labels))

    matches = {
        "uas": [same_head[k] for k in with_head],
        "las": [same_head[k] and not wrong_relation[k] for k in with_label],
        "full_las": [same_head[k] and same_label[k] for k in with_label],
    }
    if predicted.scores is not None:
        greedy_heads = predicted.scores.argmax(axis=0)[1:].tolist()
        matches["root_accuracy"] = [greedy_heads[k] == gold.heads[k] for k in with_head]
    for task in ("upos", "xpos", "lemmas"):
        pairs = zip(gold.get_known_values(task), predicted.get_column(task), strict=True)
        matches[task] = [expected == value for expected, value in pairs if expected]
    matches["feats"] = [
        _select_universal_features(expected) == _select_universal_features(value)
        for expected, value in zip(gold.feats, predicted.feats, strict=True)
        if expected
    ]

    matches["exact_match"] = [all(matches["uas"])] if with_head else []
    matches["labelled_match"] = [all(matches["uas"] + matches["las"])] if with_label else []
    return matches


@lru_cache(maxsize=10_000)
def _select_universal_features(feats: str | None) -> frozenset[str]:
    pairs = (feats or "").split("|")
    return frozenset(pair for pair in pairs if pair.partition("=")[0] in UNIVERSAL_FEATURES)

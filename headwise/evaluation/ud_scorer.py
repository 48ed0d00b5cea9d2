"""Score trees whose words may differ from gold's, with UD's own scorer, which aligns them."""

import io
from dataclasses import replace

from headwise.evaluation.metrics import REQUIRED_TASKS
from headwise.system.errors import HeadwiseError, summarize_error
from headwise.trees.sentence import Sentence

try:
    from udtools import udeval
except ImportError:
    raise HeadwiseError("scoring from raw text needs UD's scorer: pip install udtools") from None

UD_METRIC_NAMES = {  # also the keys of the scorer's results
    "tokens": "Tokens",
    "words": "Words",
    "sentences": "Sentences",
    "upos": "UPOS",
    "xpos": "XPOS",
    "feats": "UFeats",
    "lemmas": "Lemmas",
    "uas": "UAS",
    "las": "LAS",
}


def compute_aligned_metrics(gold: list[Sentence], trees: list[Sentence]) -> dict[str, float]:
    """Return F1 scores. Omit a metric if either side lacks its column entirely."""
    try:
        results = udeval.evaluate(
            _convert_trees(gold, "gold"), _convert_trees(trees, "the prediction")
        )
    except udeval.UDError as error:
        raise HeadwiseError(f"UD's scorer rejects these trees: {summarize_error(error)}.") from None

    def has_column_on_both_sides(task: str) -> bool:
        return any(tree.has_column(task) for tree in gold) and any(
            tree.has_column(task) for tree in trees
        )

    keys = [
        key
        for key in UD_METRIC_NAMES
        if key not in REQUIRED_TASKS or has_column_on_both_sides(REQUIRED_TASKS[key])
    ]
    return {key: results[UD_METRIC_NAMES[key]].f1 for key in keys}


def _convert_trees(sentences: list[Sentence], name: str) -> object:
    """Keep only the basic trees, because the enhanced graph is neither predicted nor scored."""
    basic = [replace(sentence, deps=[], empty_nodes=[]) for sentence in sentences]
    return udeval.load_conllu(io.StringIO("".join(f"{tree}\n" for tree in basic)), name, {})

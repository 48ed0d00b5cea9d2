"""Compare relation labels as UD's scorer does."""

UNKNOWN = "_"


def strip_subtype(label: str) -> str:
    """Return the universal relation: nmod for nmod:poss."""
    return label.partition(":")[0]


def is_wrong_label(gold: str, predicted: str) -> bool:
    return gold != UNKNOWN and strip_subtype(predicted) != strip_subtype(gold)

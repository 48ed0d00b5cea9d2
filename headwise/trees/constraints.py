"""Known values as constraints on a parse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from headwise.system.errors import HeadwiseError, suggest_match
from headwise.trees.sentence import COLUMNS, Sentence

KEEPABLE_COLUMNS = ("heads", *COLUMNS)
DEFAULT_KEEP = ("upos", "xpos", "feats", "lemmas")
Keep = str | Iterable[str] | None


def parse_keep(keep: Keep) -> frozenset[str]:
    """Accept column names, in a list or separated by commas, or "all" or "none"."""
    if keep is None:
        return frozenset(DEFAULT_KEEP)
    items = keep.split(",") if isinstance(keep, str) else keep
    names = {str(item).strip().lower() for item in items}
    for name in sorted(names - {*KEEPABLE_COLUMNS, "all", "none"}):
        raise HeadwiseError(
            f"keep takes all, none, or some of {', '.join(KEEPABLE_COLUMNS)}, not {name!r}."
            + suggest_match(name, KEEPABLE_COLUMNS)
        )
    return frozenset(KEEPABLE_COLUMNS) if "all" in names else frozenset(names - {"none"})


def get_values(sentence: Sentence, column: str) -> list:
    """Return the column, with None for each unknown value."""
    return list(sentence.heads if column == "heads" else sentence.get_known_values(column))


def select_columns(sentence: Sentence, columns: Iterable[str]) -> Sentence:
    """Return a copy with only the words, and the known values of `columns`."""
    attributes = [COLUMNS.get(column, column) for column in columns]
    return Sentence(
        sentence.words,
        **{attribute: getattr(sentence, attribute) for attribute in attributes},
        language=sentence.language,
        spans=sentence.spans,
        source_location=sentence.source_location,
    )


def find_range_error(heads: list[int | None]) -> tuple[int, str] | None:
    """If a head is not a word or the root, return its word's 0-based index and the reason."""
    for k, head in enumerate(heads):
        if head is not None and head not in range(len(heads) + 1):
            return k, f"HEAD must be _ or a number from 0 to {len(heads)}."
    return None


def find_tree_error(heads: list[int | None]) -> tuple[int, str] | None:
    """Like `find_range_error`, but also if no single-root tree has these heads."""
    if error := find_range_error(heads):
        return error
    roots = [k for k, head in enumerate(heads) if head == 0]
    if len(roots) > 1:
        return roots[1], "a second word with HEAD 0, but a tree has one root."

    acyclic = {0}  # the words whose chain of heads ends at the root or at an unknown head
    for word in range(1, len(heads) + 1):
        visited = set()
        while word not in acyclic:
            if word in visited:
                return word - 1, "the heads form a cycle through this word."
            visited.add(word)
            word = heads[word - 1] or 0
        acyclic |= visited
    return None


def validate_heads(sentences: Iterable[Sentence]) -> Iterator[Sentence]:
    """Stream the sentences. After an invalid one, read the rest, and report them all at once."""
    errors = []
    for number, sentence in enumerate(sentences, start=1):
        if error := find_tree_error(sentence.heads):
            index, reason = error
            location = sentence.source_location or f"sentence {number}"
            errors.append(f"{location}: at word {index + 1}, {reason}")
        elif not errors:
            yield sentence
    if errors:
        raise HeadwiseError("\n".join(["no tree has the heads that are to be kept:", *errors]))


@dataclass
class ValueCounts:
    """What happened to the known values of the input."""

    kept: int = 0
    replaced: int = 0
    changed: int = 0  # of those that were replaced

    def add_counts(self, other: "ValueCounts") -> None:
        self.kept += other.kept
        self.replaced += other.replaced
        self.changed += other.changed

    def __str__(self) -> str:
        return (
            f"Kept {self.kept:,} known values, and replaced {self.replaced:,}, "
            f"of which {self.changed:,} changed."
        )


def merge_prediction(
    sentence: Sentence, predicted: Sentence, keep: frozenset[str], counts: ValueCounts
) -> None:
    """Write `predicted` into `sentence`. A tag that the parser cannot predict is not erased."""
    is_same_tree = (sentence.heads, sentence.labels) == (predicted.heads, predicted.labels)
    for column in KEEPABLE_COLUMNS:
        values = predicted.heads if column == "heads" else predicted.get_column(column)
        has_values = sentence.has_heads() if column == "heads" else sentence.has_column(column)
        if has_values:
            values = list(values)
            old_values = get_values(sentence, column)
            new_values = get_values(predicted, column)
            for k, (old, new) in enumerate(zip(old_values, new_values, strict=True)):
                if old is None:
                    continue
                if column in keep or (new is None and column != "labels"):
                    values[k] = old
                    counts.kept += 1
                else:
                    counts.replaced += 1
                    counts.changed += old != new
        setattr(sentence, COLUMNS.get(column, column), values)
    sentence.language = predicted.language
    sentence.set_scores(predicted.scores)
    if not (is_same_tree and {"heads", "labels"} <= keep):
        sentence.clear_enhanced_graph()

"""Sentence: the in-memory form of a CoNLL-U sentence."""

import re
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple, overload

import numpy as np

from headwise.system.errors import HeadwiseError
from headwise.trees.drawing import draw_tree
from headwise.trees.relations import UNKNOWN

MAX_WORDS = 4000  # memory is quadratic in the sentence length
MAX_CHARACTERS = 50_000
UNDETERMINED_LANGUAGE = "und"

Row = list[str]  # the ten columns of a CoNLL-U line
ID, FORM, LEMMA, UPOS, XPOS, FEATS, HEAD, DEPREL, DEPS, MISC = range(10)

# The tasks that are learned in addition to the heads, and the attribute of each.
COLUMNS = {"labels": "labels", "upos": "tags", "xpos": "xpos", "feats": "feats", "lemmas": "lemmas"}
# Each attribute with one value per word, and the value that means unknown.
UNKNOWN_VALUES = {
    "heads": None,
    "labels": UNKNOWN,
    "tags": UNKNOWN,
    "lemmas": UNKNOWN,
    "xpos": UNKNOWN,
    "feats": None,
    "deps": UNKNOWN,
    "misc": UNKNOWN,
}
SEPARATORS = re.compile(r"[\t\r\n]")


class Word(NamedTuple):
    """The ten columns of a word. For raw text, text[start:end] is the word's token."""

    id: int
    form: str
    lemma: str
    upos: str
    xpos: str
    feats: str | None
    head: int | None
    deprel: str
    deps: str
    misc: str
    start: int | None
    end: int | None


class Token(NamedTuple):
    """A span of the text. Most are one word, but French "du" is "de" and "le"."""

    form: str
    words: list[str]
    space_after: bool

    @property
    def form_with_space(self) -> str:
        return self.form + " " if self.space_after else self.form


@dataclass
class Sentence:
    """A sequence of Word, stored as one list per column. An omitted column is unknown.

    An unknown value is "_", except in `heads` and `feats`, where it is None. In `feats`, "_" means
    that the word has no features. Columns of unequal length raise HeadwiseError.
    """

    words: list[str]
    heads: list[int | None] = field(default_factory=list)  # words count from 1, and 0 is the root
    labels: list[str] = field(default_factory=list)  # DEPREL
    tags: list[str] = field(default_factory=list)  # UPOS
    lemmas: list[str] = field(default_factory=list)
    xpos: list[str] = field(default_factory=list)
    feats: list[str | None] = field(default_factory=list)
    deps: list[str] = field(default_factory=list, repr=False)
    misc: list[str] = field(default_factory=list, repr=False)

    comments: list[str] = field(default_factory=list, repr=False)  # whole lines, including the #
    multiword_tokens: list[Row] = field(default_factory=list, repr=False)  # IDs such as 1-2
    empty_nodes: list[Row] = field(default_factory=list, repr=False)  # IDs such as 8.1

    # A UD language code. A parser of several languages sets it, unless it is set already.
    language: str | None = field(default=None, compare=False, repr=False)
    # Set for raw text: text[start:end] is each word's token.
    spans: list[tuple[int, int]] = field(default_factory=list, compare=False, repr=False)
    # Set by a parser: scores[i, k] is for head i and dependent k.
    scores: np.ndarray | None = field(default=None, compare=False, repr=False)
    source_location: str = field(default="", compare=False, repr=False)  # for error messages

    def __post_init__(self) -> None:
        location = self.source_location or "Sentence"
        if not is_word_sequence(self.words):
            raise HeadwiseError(f"{location}: words must be a list of str, not {self.words!r:.80}.")
        self.words = list(self.words)
        validate_sentence_size(self.words, location)

        word_count = len(self.words)
        for name, unknown_value in UNKNOWN_VALUES.items():
            column = getattr(self, name)
            if isinstance(column, str):
                raise HeadwiseError(f"{location}: {name} must be a list, not {column!r:.80}.")
            setattr(self, name, list(column) or [unknown_value] * word_count)
        for name in (*UNKNOWN_VALUES, "spans"):
            length = len(getattr(self, name))
            if length not in (0, word_count):
                raise HeadwiseError(
                    f"{location}: len({name}) is {length}, but len(words) is {word_count}."
                )

    def __len__(self) -> int:
        return len(self.words)

    @overload
    def __getitem__(self, index: int) -> Word: ...
    @overload
    def __getitem__(self, index: slice) -> list[Word]: ...
    def __getitem__(self, index: int | slice) -> Word | list[Word]:
        """Index from 0, like a list: sentence[0] is the word with id 1."""
        if isinstance(index, slice):
            return [self[k] for k in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} words")
        start, end = self.spans[index] if self.spans else (None, None)
        return Word(
            id=index % len(self) + 1,
            form=self.words[index],
            lemma=self.lemmas[index],
            upos=self.tags[index],
            xpos=self.xpos[index],
            feats=self.feats[index],
            head=self.heads[index],
            deprel=self.labels[index],
            deps=self.deps[index],
            misc=self.misc[index],
            start=start,
            end=end,
        )

    def __iter__(self) -> Iterator[Word]:
        return (self[index] for index in range(len(self)))

    def get_column(self, task: str) -> list[Any]:
        return getattr(self, COLUMNS[task])

    def get_known_values(self, task: str) -> list[str | None]:
        """Return the column of `task`, with None for each unknown value."""
        if task == "feats":
            return self.feats
        return [None if value == UNKNOWN else value for value in self.get_column(task)]

    def has_column(self, task: str) -> bool:
        column = self.get_column(task)
        return column.count(UNKNOWN_VALUES[COLUMNS[task]]) < len(column)

    def has_heads(self) -> bool:
        return self.heads.count(None) < len(self.heads)

    def get_comment(self, key: str) -> str | None:
        """Return "7" for `# sent_id = 7`, "" for a bare `# newpar`, and None if it is absent."""
        for line in self.comments:
            name, _, value = line.lstrip("# \t").partition("=")
            if name.strip() == key:
                return value.strip()
        return None

    @property
    def tokens(self) -> list[Token]:
        """The surface tokens, each with its words."""
        row_by_start = {get_word_range(row).start: row for row in self.multiword_tokens}
        tokens = []
        k = 0
        while k < len(self):
            form = self.words[k]
            words = [form]
            misc = self.misc[k]
            if row := row_by_start.get(k):
                form = row[FORM]
                words = self.words[k : get_word_range(row).stop] or words
                misc = row[MISC]
            tokens.append(Token(form, words, "SpaceAfter=No" not in misc.split("|")))
            k += len(words)
        return tokens

    @property
    def text(self) -> str:
        """The `# text` comment, or else the joined tokens."""
        if text := self.get_comment("text"):
            return text
        return "".join(token.form_with_space for token in self.tokens).strip()

    @property
    def confidence(self) -> list[float]:
        """For each word, the marginal probability of its head over all trees."""
        marginals = self._marginals
        edges = enumerate(self.heads, start=1)
        return [0 if head is None else float(marginals[head, k]) for k, head in edges]

    @cached_property
    def _marginals(self) -> np.ndarray:
        from headwise.trees.marginals import compute_marginals  # numba is slow to import

        if self.scores is None:
            raise HeadwiseError("confidence requires the scores of a parser, but scores is None.")
        return compute_marginals(self.scores)

    def get_children(self, word: Word | int) -> list[Word]:
        """Return the dependents of `word`, which may be given by its id. Id 0 is the root."""
        word_id = word.id if isinstance(word, Word) else word
        return [self[k] for k, head in enumerate(self.heads) if head == word_id]

    def get_subtree(self, word: Word | int) -> list[Word]:
        """Return `word`, which may be given by its id, and all its descendants, in order."""
        ids = {word.id if isinstance(word, Word) else word}
        new_ids = ids
        while new_ids:
            new_ids = {k for k, head in enumerate(self.heads, start=1) if head in new_ids} - ids
            ids = ids | new_ids
        return [self[k] for k in range(len(self)) if k + 1 in ids]

    def set_scores(self, scores: np.ndarray | None) -> None:
        """Also remove the probabilities that came from earlier scores."""
        self.scores = scores
        vars(self).pop("_marginals", None)
        for k, misc in enumerate(self.misc):
            if "HeadProb" in misc:
                self.misc[k] = _set_attribute(misc, "HeadProb", None)

    def clear_enhanced_graph(self) -> None:
        self.deps = [UNKNOWN] * len(self)
        self.empty_nodes = []

    def add_confidence_to_misc(self) -> None:
        for k, probability in enumerate(self.confidence):
            self.misc[k] = _set_attribute(self.misc[k], "HeadProb", f"{probability:.4f}")

    def add_spans_to_misc(self) -> None:
        """Add TokenRange to each token: to a multiword token's row, not to its words."""
        ranges = [f"{start}:{end}" for start, end in self.spans]
        multiword_indices: set[int] = set()
        for row in self.multiword_tokens:
            word_range = get_word_range(row)
            row[MISC] = _set_attribute(row[MISC], "TokenRange", ranges[word_range.start])
            multiword_indices.update(word_range)
        for k, token_range in enumerate(ranges):
            if k not in multiword_indices:
                self.misc[k] = _set_attribute(self.misc[k], "TokenRange", token_range)

    def __str__(self) -> str:
        """Format as CoNLL-U. `print` adds the blank line that ends a sentence."""
        columns = [
            [str(k) for k in range(1, len(self) + 1)],
            [SEPARATORS.sub(" ", word) or UNKNOWN for word in self.words],
            [SEPARATORS.sub(" ", lemma) or UNKNOWN for lemma in self.lemmas],
            self.tags,
            self.xpos,
            [feats or UNKNOWN for feats in self.feats],
            [UNKNOWN if head is None else str(head) for head in self.heads],
            self.labels,
            self.deps,
            self.misc,
        ]
        rows = [list(row) for row in zip(*columns, strict=True)]
        if self.multiword_tokens or self.empty_nodes:
            rows = sorted(self.multiword_tokens + rows + self.empty_nodes, key=_get_word_id)
        lines = self.comments + ["\t".join(row) for row in rows]
        return "".join(line + "\n" for line in lines)

    def svg(self) -> str:
        """Return a drawing of the tree, as an <svg> element."""
        return draw_tree(self)

    _repr_svg_ = svg  # Jupyter's display hook


def is_word_sequence(value: Any) -> bool:
    is_ordered = isinstance(value, Collection) and not isinstance(value, (str, Mapping, Set))
    return is_ordered and all(map(isinstance, value, repeat(str)))


def validate_sentence_size(words: list[str], location: str) -> None:
    if len(words) > MAX_WORDS:
        raise HeadwiseError(
            f"{location}: the sentence exceeds the limit of {MAX_WORDS:,} words. "
            "Split it into shorter sentences."
        )
    if sum(map(len, words)) > MAX_CHARACTERS:
        raise HeadwiseError(
            f"{location}: the sentence exceeds the limit of {MAX_CHARACTERS:,} characters. "
            "Split it, or shorten its longest word."
        )


def get_word_range(multiword_token: Row) -> range:
    """Return the 0-based indices of the token's words."""
    first, last = multiword_token[ID].split("-")
    return range(int(first) - 1, int(last))


def _set_attribute(misc: str, name: str, value: str | None) -> str:
    """Return the MISC column with the attribute set, or removed if `value` is None."""
    items = [item for item in misc.split("|") if item.partition("=")[0] not in (name, UNKNOWN)]
    if value is not None:
        items.append(f"{name}={value}")
    return "|".join(items) or UNKNOWN


def _get_word_id(row: Row) -> int:
    """Return 8 for the IDs 8, 8-9 and 8.1."""
    return int(re.split(r"[-.]", row[ID])[0])

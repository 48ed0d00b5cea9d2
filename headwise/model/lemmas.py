"""Lemmatization as a choice among edit trees (Chrupała, 2008).

An edit tree copies the longest common substring of a form and its lemma, and treats the parts on
either side in the same way. Only that first copy has a variable length, so a tree is stored flat,
as a prefix pattern and a suffix pattern. With · for a copied letter, Bäume → Baum is
"·ä" → "·a" before the stem "um", and "e" → "" after it.
"""

import re
import unicodedata
from collections import defaultdict
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from headwise.trees.sentence import Sentence

WILDCARD = "\0"  # a copied letter in a pattern
CASINGS = ("lower", "same", "capital", "upper")
APOSTROPHES = "'’"
ADDRESS = re.compile(r"\w@\w|://|^www\.")  # an e-mail address or a URL, which is its own lemma
MAX_WORD_LENGTH = 100  # a longer word is not aligned, which takes quadratic time


class Orthography(BaseModel):
    """The conventions of one language's lemmas."""

    model_config = ConfigDict(frozen=True)

    has_dotless_i: bool = False  # as in Turkish, where I is the capital of ı
    apostrophe: str = "'"

    @classmethod
    def from_lemmas(cls, lemmas: list[str]) -> Self:
        text = "".join(lemmas)
        has_dotless_i = text.count("ı") > len(lemmas) / 100
        return cls(has_dotless_i=has_dotless_i, apostrophe=max(APOSTROPHES, key=text.count))

    def normalize_word(self, word: str) -> str:
        for apostrophe in APOSTROPHES:
            word = word.replace(apostrophe, self.apostrophe)
        return unicodedata.normalize("NFC", word)

    def apply_casing(self, word: str, casing: str) -> str:
        if casing == "same":
            return word
        if casing == "capital":
            return self.apply_casing(word[:1], "upper") + self.apply_casing(word[1:], "lower")
        if casing == "upper":
            return (word.replace("i", "İ") if self.has_dotless_i else word).upper()
        word = word.replace("İ", "i")  # str.lower would add U+0307
        return (word.replace("I", "ı") if self.has_dotless_i else word).lower()


class EditTree(NamedTuple):
    casing: str  # applied first
    old_prefix: str
    new_prefix: str
    old_suffix: str
    new_suffix: str

    def __str__(self) -> str:
        return "\t".join(self)

    @property
    def size(self) -> int:
        """The number of letters that are removed or added."""
        return len("".join(self[1:]).replace(WILDCARD, ""))

    @property
    def parts(self) -> list[str]:
        """The properties that it shares with other trees, whose scores sum to its own."""
        return [
            f"tree {self}",
            f"casing {self.casing}",
            f"prefix {self.old_prefix}\t{self.new_prefix}",
            f"removed length {len(self.old_suffix)}",
            f"removed {self.old_suffix}",
            f"added {self.new_suffix}",
        ]

    def edit_word(self, word: str) -> str | None:
        """Return the lemma of the cased `word`, or None if the patterns do not match it."""
        stem_end = len(word) - len(self.old_suffix)
        if stem_end < len(self.old_prefix):
            return None
        prefix = _rewrite_affix(word[: len(self.old_prefix)], self.old_prefix, self.new_prefix)
        if prefix is None:
            return None
        suffix = _rewrite_affix(word[stem_end:], self.old_suffix, self.new_suffix)
        if suffix is None:
            return None
        lemma = prefix + word[len(self.old_prefix) : stem_end] + suffix
        return unicodedata.normalize("NFC", lemma).strip() or None


COPY_TREES = [EditTree(casing, "", "", "", "") for casing in ("lower", "same")]


class EditTreeIndex:
    """Finds the trees that apply to a word, by the letters that they require at its end."""

    def __init__(self, trees: dict[int, EditTree], orthography: Orthography) -> None:
        self.orthography = orthography
        self.trees_by_ending = defaultdict(list)
        for class_index, tree in trees.items():
            ending = tree.old_suffix.rpartition(WILDCARD)[2]
            priority = (tree.size, CASINGS.index(tree.casing), class_index)
            self.trees_by_ending[tree.casing, ending].append((priority, tree))
        self.casings = {casing for casing, _ in self.trees_by_ending}
        self.max_length = max(len(ending) for _, ending in self.trees_by_ending)

    def find_lemmas(self, form: str) -> dict[str, int]:
        """Map each possible lemma of `form` to the class index of its smallest tree."""
        matches = []
        form = self.orthography.normalize_word(form)
        for casing in self.casings:
            word = self.orthography.apply_casing(form, casing)
            for start in range(max(0, len(word) - self.max_length), len(word) + 1):
                for priority, tree in self.trees_by_ending.get((casing, word[start:]), ()):
                    if lemma := tree.edit_word(word):
                        matches.append((priority, lemma))
        lemmas: dict[str, int] = {}
        for (_, _, class_index), lemma in sorted(matches):
            lemmas.setdefault(lemma, class_index)
        return lemmas


@lru_cache(maxsize=200_000)
def find_edit_tree(form: str, lemma: str, orthography: Orthography) -> EditTree:
    """Return the smallest tree from `form` to the normalized `lemma`."""
    words = {c: orthography.apply_casing(orthography.normalize_word(form), c) for c in CASINGS}
    for casing, word in words.items():
        if word == lemma:
            return EditTree(casing, "", "", "", "")
    first_casings = {word: casing for casing, word in reversed(words.items())}
    trees = [_align_words(casing, word, lemma) for word, casing in first_casings.items()]
    return min(trees, key=lambda tree: (tree.size, CASINGS.index(tree.casing)))


def get_regular_lemmas(sentence: Sentence) -> list[str | None]:
    """Return the lemmas to learn from, and None for the others.

    The lemma of a typo, or of the first part of a split word, is that of another word.
    """
    edges = zip(sentence.heads, sentence.labels, strict=True)
    split_word_ids = {head for head, label in edges if label == "goeswith"}
    lemmas = sentence.get_known_values("lemmas")
    for k, (form, feats) in enumerate(zip(sentence.words, sentence.feats, strict=True)):
        is_misspelled = k + 1 in split_word_ids or "Typo=Yes" in (feats or "")
        if is_misspelled or len(form) > MAX_WORD_LENGTH or ADDRESS.search(form):
            lemmas[k] = None
    return lemmas


def _align_words(casing: str, word: str, lemma: str) -> EditTree:
    blocks = SequenceMatcher(None, word, lemma, autojunk=False).get_matching_blocks()[:-1]
    if not blocks:
        return EditTree(casing, "", "", word, lemma)
    old = list(word)
    new = list(lemma)
    for start, lemma_start, length in blocks:
        old[start : start + length] = WILDCARD * length
        new[lemma_start : lemma_start + length] = WILDCARD * length
    start, lemma_start, length = max(blocks, key=lambda block: block.size)
    return EditTree(
        casing=casing,
        old_prefix="".join(old[:start]),
        new_prefix="".join(new[:lemma_start]),
        old_suffix="".join(old[start + length :]),
        new_suffix="".join(new[lemma_start + length :]),
    )


def _rewrite_affix(affix: str, old_pattern: str, new_pattern: str) -> str | None:
    if WILDCARD not in old_pattern:
        return new_pattern if affix == old_pattern else None
    copied_letters = []
    for letter, expected in zip(affix, old_pattern, strict=True):
        if expected == WILDCARD:
            copied_letters.append(letter)
        elif letter != expected:
            return None
    copies = iter(copied_letters)
    return "".join(next(copies, "") if letter == WILDCARD else letter for letter in new_pattern)

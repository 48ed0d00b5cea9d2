"""The lemma classes of LegacyColumnHeads: edit rules, such as "remove 3 letters, add y"."""

import unicodedata
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from headwise.trees.sentence import Sentence

Lexicon = dict[str, str]  # from "form\ttag" to its tab-separated lemmas, most frequent first
CASINGS: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "same": str,
    "capital": str.capitalize,
    "upper": str.upper,
}


class Rule(NamedTuple):
    casing: str
    removed_prefix_length: int
    added_prefix: str
    removed_suffix_length: int
    added_suffix: str

    def __str__(self) -> str:
        return "\t".join(map(str, self))

    @property
    def size(self) -> int:
        removed_length = self.removed_prefix_length + self.removed_suffix_length
        return removed_length + len(self.added_prefix) + len(self.added_suffix)


@lru_cache(maxsize=200_000)
def find_rule(form: str, lemma: str) -> str:
    """Return the smallest rule from `form` to `lemma`. It keeps their longest common substring."""
    rules = []
    for casing, apply_casing in CASINGS.items():
        word = apply_casing(_normalize_unicode(form))
        if word == lemma:
            return str(Rule(casing, 0, "", 0, ""))
        start, start_in_lemma, size = SequenceMatcher(None, word, lemma).find_longest_match()
        rule = Rule(
            casing=casing,
            removed_prefix_length=start,
            added_prefix=lemma[:start_in_lemma],
            removed_suffix_length=len(word) - start - size,
            added_suffix=lemma[start_in_lemma + size :],
        )
        rules.append(rule)
    return str(min(rules, key=lambda rule: rule.size))


@lru_cache(maxsize=100_000)
def apply_rule(rule: str, form: str) -> str | None:
    """Return the lemma, or None if `form` is too short for `rule`."""
    casing, removed_prefix_length, added_prefix, removed_suffix_length, added_suffix = rule.split(
        "\t"
    )
    word = CASINGS[casing](_normalize_unicode(form))
    start = int(removed_prefix_length)
    stop = len(word) - int(removed_suffix_length)
    if start > stop:
        return None
    return (added_prefix + word[start:stop] + added_suffix).strip() or None


def find_rules(sentence: Sentence) -> list[str | None]:
    pairs = zip(sentence.words, sentence.get_known_values("lemmas"), strict=True)
    return [lemma and find_rule(form, lemma) for form, lemma in pairs]


def lemmatize(form: str, tag: str, rule: str, lexicon: Lexicon) -> str:
    """Apply `rule`, unless the lexicon has this form and tag, and lacks the resulting lemma."""
    lemma = apply_rule(rule, form) or form
    if entry := lexicon.get(make_key(form, tag)):
        known_lemmas = entry.split("\t")
        return lemma if lemma in known_lemmas else known_lemmas[0]
    return lemma


def make_key(form: str, tag: str) -> str:
    return f"{_normalize_unicode(form)}\t{tag}"


def _normalize_unicode(form: str) -> str:
    """In NFC, é is one code point, however it was typed."""
    return unicodedata.normalize("NFC", form)

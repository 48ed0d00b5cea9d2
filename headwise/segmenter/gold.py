"""Reconstruct the raw text of a treebank, and its gold boundaries."""

import unicodedata
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from headwise.encoder.batches import IGNORE
from headwise.segmenter.boundaries import NO_BOUNDARY, SENTENCE, TOKEN, WORD
from headwise.segmenter.characters import Characters
from headwise.trees.sentence import Sentence, Token

PARAGRAPH_COMMENTS = ("newpar", "newpar id", "newdoc", "newdoc id")
MAX_MARKED_FRACTION = 0.8


def split_paragraphs(trees: list[Sentence], max_size: int | None = None) -> list[list[Sentence]]:
    """Start a paragraph at each of PARAGRAPH_COMMENTS, and after `max_size` sentences.

    Comments on nearly every sentence are ignored, because they would reveal the sentence ends.
    """
    marks = [any(tree.get_comment(key) is not None for key in PARAGRAPH_COMMENTS) for tree in trees]
    if sum(marks) > MAX_MARKED_FRACTION * len(trees):
        marks = [False] * len(trees)
    paragraphs: list[list[Sentence]] = []
    for tree, is_marked in zip(trees, marks, strict=True):
        if is_marked or not paragraphs or len(paragraphs[-1]) == max_size:
            paragraphs.append([])
        paragraphs[-1].append(tree)
    return paragraphs


def reconstruct_text(paragraph: list[Sentence]) -> str:
    return "".join(token.form_with_space for tree in paragraph for token in align_tokens(tree))


def align_tokens(tree: Sentence) -> list[Token]:
    """Take the spaces from `# text` if it matches the tokens, and otherwise from MISC."""
    tokens = tree.tokens
    text = tree.text + (" " if tokens[-1].space_after else "")
    aligned = []
    for token in tokens:
        if not text.startswith(token.form):
            return tokens
        text = text.removeprefix(token.form)
        aligned.append(token._replace(space_after=text[:1].isspace()))
        text = text.lstrip()
    return aligned


def label_characters(paragraph: list[Sentence]) -> tuple[Characters, np.ndarray, np.ndarray]:
    """Return the characters, their boundary types, and at each token end whether to expand."""
    type_by_offset = {}
    expand_by_offset = {}
    start = 0
    for tree in paragraph:
        for token in align_tokens(tree):
            if not _needs_expansion(token):
                for end in np.cumsum(list(map(len, token.words))).tolist():
                    type_by_offset[start + end] = WORD
            end = start + len(token.form)
            type_by_offset[end] = TOKEN
            expand_by_offset[end] = int(_needs_expansion(token))
            start += len(token.form_with_space)
        type_by_offset[end] = SENTENCE

    characters = Characters.from_text(reconstruct_text(paragraph)).simplify_typography()
    ends = characters.ends.tolist()
    boundary_targets = np.array([type_by_offset.get(end, NO_BOUNDARY) for end in ends])
    expand_targets = np.array([expand_by_offset.get(end, IGNORE) for end in ends])
    return characters, boundary_targets, expand_targets


def build_expansion_table(trees: list[Sentence]) -> dict[str, list[str]]:
    """Map each token such as "du" to its most frequent words, all in lower case."""
    counters: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for tree in trees:
        for token in filter(_needs_expansion, tree.tokens):
            form = token.form.lower().replace("’", "'")
            counters[form][tuple(word.lower() for word in token.words)] += 1
    return {form: list(counter.most_common(1)[0][0]) for form, counter in counters.items()}


def has_attached_punctuation(trees: list[Sentence]) -> bool:
    """Whether any sentence shows that a punctuation mark without a space can be a token."""
    return any(
        not token.space_after and unicodedata.category(next_token.form[0]).startswith("P")
        for tree in trees
        for token, next_token in pairwise(align_tokens(tree))
    )


def _needs_expansion(token: Token) -> bool:
    return len(token.words) > 1 and "".join(token.words) != token.form

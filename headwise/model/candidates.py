"""The values that a word can get in a dependent column, given its language and its tags."""

from collections import defaultdict
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from headwise.encoder.batches import IGNORE, pad_rows
from headwise.model.lemmas import ADDRESS, COPY_TREES, MAX_WORD_LENGTH, EditTree, EditTreeIndex
from headwise.model.vocabulary import LabelVocabulary
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import Sentence

MAX_CACHE_SIZE = 100_000  # words


class Candidates:
    def __init__(
        self, class_index_by_value: dict[str, int], lexicon_keys: tuple[str, ...] = ()
    ) -> None:
        self.values = list(class_index_by_value)
        self.class_indices = tuple(class_index_by_value.values())
        self.lexicon_keys = lexicon_keys  # for lemmas, in order of priority

    def find_value(self, value: str | None) -> int:
        """Return the index of `value` among the candidates, or IGNORE."""
        return self.values.index(value) if value in self.values else IGNORE


NO_CANDIDATES = Candidates({})


class CandidateFinder:
    def __init__(self, vocabulary: LabelVocabulary, task: str) -> None:
        self.vocabulary = vocabulary
        self.task = task
        self.indices_by_context: dict[str, set[int]] = defaultdict(set)
        for context, indices in vocabulary.contexts[task].items():
            for key in _generalize_context(context):
                self.indices_by_context[key].update(map(int, indices.split()))
        self.tree_indices: dict[str, EditTreeIndex] = {}
        self.cache: dict[tuple[str, str, str, str], Candidates] = {}

    def find_candidates(self, sentences: list[Sentence]) -> list[Candidates]:
        """Return them for each word. A language outside the training set has none."""
        if len(self.cache) > MAX_CACHE_SIZE:
            self.cache.clear()
        results = []
        for sentence in sentences:
            language = self.vocabulary.resolve_language(sentence)
            if language is None:
                results += [NO_CANDIDATES] * len(sentence)
                continue
            tags, xpos = self.vocabulary.get_context_tags(self.task, sentence)
            forms = sentence.words if self.task == "lemmas" else repeat("")
            keys = zip(repeat(language), tags, xpos, forms)
            results += [self.cache.get(key) or self._add_to_cache(key) for key in keys]
        return results

    def get_class_indices(self, context: str) -> set[int]:
        """For a context that was never seen, return the classes of a more general one."""
        keys = [key for key in _generalize_context(context) if key in self.indices_by_context]
        return self.indices_by_context[keys[0]] if keys else set()

    def _add_to_cache(self, key: tuple[str, str, str, str]) -> Candidates:
        language, tag, xpos, form = key
        context = f"{language}\t{tag}\t{xpos}"
        if self.task == "lemmas":
            lexicon_keys = self.vocabulary.list_lexicon_keys(context, form)
            candidates = Candidates(self._find_lemmas(context, form), lexicon_keys)
        else:
            names = self.vocabulary.classes[self.task]
            candidates = Candidates({names[i]: i for i in sorted(self.get_class_indices(context))})
        self.cache[key] = candidates
        return candidates

    def _find_lemmas(self, context: str, form: str) -> dict[str, int]:
        if len(form) > MAX_WORD_LENGTH or ADDRESS.search(form):
            return {form: 0}
        if context not in self.tree_indices:
            names = self.vocabulary.classes["lemmas"]
            indices = sorted({*range(len(COPY_TREES)), *self.get_class_indices(context)})
            trees = {i: EditTree(*names[i].split("\t")) for i in indices}
            orthography = self.vocabulary.languages[context.partition("\t")[0]]
            self.tree_indices[context] = EditTreeIndex(trees, orthography)
        return self.tree_indices[context].find_lemmas(form)


class CandidateTable:
    """The class indices of many words' candidates, with each distinct list stored once."""

    def __init__(self, candidates: list[Candidates], device: torch.device) -> None:
        row_by_list: dict[tuple[int, ...], int] = {(IGNORE,): 0}  # so that no row is empty
        row_by_item = dict.fromkeys(candidates, 0)
        for item in row_by_item:
            row_by_item[item] = row_by_list.setdefault(item.class_indices, len(row_by_list))
        self.lists = pad_rows(list(row_by_list), IGNORE, device)  # (distinct lists, candidates)
        self.lengths = np.array(list(map(len, row_by_list)))
        (self.rows,) = pad_rows([[row_by_item[item] for item in candidates]], 0, device)

    def select_words(self, word_indices: Tensor | slice) -> Tensor:
        """Return (words, candidates), padded with IGNORE."""
        rows = self.rows[word_indices]
        # On a GPU the width is constant, since the rows are not known on the host.
        width = max(1, self.lengths[rows.numpy()].max()) if rows.is_cpu else None
        return self.lists[:, :width].index_select(0, rows)


def _generalize_context(context: str) -> list[str]:
    """Return the context, and then the same without its XPOS, and without both tags."""
    language, tag, _ = context.split("\t")
    return [context, f"{language}\t{tag}\t{UNKNOWN}", f"{language}\t{UNKNOWN}\t{UNKNOWN}"]

"""The column heads of a vocabulary of version 1, in which each column is chosen independently."""

import numpy as np
from torch import Tensor, nn

from headwise.encoder.batches import IGNORE
from headwise.model import legacy_lemmas
from headwise.model.columns import ColumnHeads
from headwise.model.vocabulary import DEPENDENT_TASKS, LabelVocabulary
from headwise.model.word_features import HIDDEN_SIZE, PackedWords, WordFeatures
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import Sentence


class LegacyColumnHeads(ColumnHeads):
    """Each classifier has one output per class, and UPOS reads the spelling too."""

    def _add_word_layers(self, dropout: float) -> None:
        width = self.vocabulary.width
        has_spelling = any(task in self.classes for task in DEPENDENT_TASKS)
        self.identifier = None
        self.words = None
        if has_spelling:
            bucket_count = self.vocabulary.spelling_buckets
            self.words = WordFeatures(width, bucket_count, dropout, normalize_quotes=False)
        for task, names in self.classes.items():
            input_width = HIDDEN_SIZE if task == "labels" or has_spelling else width
            self.classifiers[task] = nn.Linear(input_width, len(names))

    def forward(self, task: str, words: PackedWords, candidates: Tensor | None) -> Tensor:
        if task == "labels":
            return super().forward(task, words, candidates)
        if words.features is None:
            words.features = self.words(words, words.inputs) if self.words else words.states
        return self.classifiers[task](words.features).float()

    def index_word_inputs(self, sentences: list[Sentence]) -> np.ndarray:
        assert self.words
        return self.words.index_spelling(sentences)

    def correct_lemmas(self, sentences: list[Sentence], lemmas: list[str]) -> set[str]:
        """Here `lemmas` are rules. The lexicon is never pruned, so no keys are returned."""
        words = (word for s in sentences for word in zip(s.words, s.tags, strict=True))
        for i, (form, tag) in enumerate(words):
            if lemmas[i] != UNKNOWN:
                lemmas[i] = legacy_lemmas.lemmatize(form, tag, lemmas[i], self.vocabulary.lexicon)
        return set()

    def find_targets(self, task: str, sentences: list[Sentence]) -> list[int]:
        gold = []
        for sentence in sentences:
            is_rule = task == "lemmas"
            gold += (
                legacy_lemmas.find_rules(sentence) if is_rule else sentence.get_known_values(task)
            )
        return [self.class_indices[task].get(name or "", IGNORE) for name in gold]

    def _reads_spelling(self, task: str) -> bool:
        return self.words is not None


def create_column_heads(vocabulary: LabelVocabulary, dropout: float) -> ColumnHeads:
    head_class = LegacyColumnHeads if vocabulary.version == 1 else ColumnHeads
    return head_class(vocabulary, dropout)

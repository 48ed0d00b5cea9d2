"""The column heads: one classifier each for relation labels, UPOS, XPOS, FEATS and lemmas.

The columns are chosen in that order. For XPOS, FEATS and lemmas, only the candidates that suit the
word's language and its earlier columns are scored, each by the sum of the scores of its parts.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headwise.encoder.batches import IGNORE, pad_rows
from headwise.model.candidates import NO_CANDIDATES, CandidateFinder, CandidateTable
from headwise.model.language_id import LanguageIdentifier
from headwise.model.vocabulary import DEPENDENT_TASKS, LabelVocabulary, split_class
from headwise.model.word_features import HIDDEN_SIZE, EdgeFeatures, PackedWords, WordFeatures
from headwise.system.device import copy_to_device
from headwise.trees.relations import UNKNOWN, strip_subtype
from headwise.trees.sentence import Sentence

MASKED_SCORE = -1e9


class ColumnHeads(nn.Module):
    def __init__(self, vocabulary: LabelVocabulary, dropout: float) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.classes = vocabulary.classes
        self.class_indices = {task: _index_names(names) for task, names in self.classes.items()}
        labels = self.classes.get("labels", [])
        self.is_root_label = [strip_subtype(label).lower() == "root" for label in labels]
        self.edges = EdgeFeatures(vocabulary.width, dropout) if labels else None
        self.classifiers = nn.ModuleDict()
        self._add_word_layers(dropout)

    def _add_word_layers(self, dropout: float) -> None:
        vocabulary = self.vocabulary
        self.language_indices = _index_names(list(vocabulary.languages))
        self.finders = {task: CandidateFinder(vocabulary, task) for task in vocabulary.contexts}
        for task in vocabulary.parts:
            self.register_buffer(f"{task}_parts", self._index_parts(task), persistent=False)
        self.identifier = None
        if len(vocabulary.languages) > 1:
            self.identifier = LanguageIdentifier(list(vocabulary.languages))
        self.words = None
        if vocabulary.parts:
            self.words = WordFeatures(vocabulary.width, vocabulary.spelling_buckets, dropout)
            # In both, the last row is for an unknown value.
            tag_count = len(self.classes.get("upos", []))
            self.tag_embeddings = nn.Parameter(torch.zeros(tag_count + 1, HIDDEN_SIZE))
            language_count = len(vocabulary.languages)
            self.language_embeddings = nn.Parameter(torch.zeros(language_count + 1, HIDDEN_SIZE))
        for task, names in self.classes.items():
            # UPOS reads the states alone, because spelling misleads it in other languages.
            input_width = vocabulary.width if task == "upos" else HIDDEN_SIZE
            self.classifiers[task] = nn.Linear(input_width, len(vocabulary.parts.get(task, names)))

    def forward(self, task: str, words: PackedWords, candidates: Tensor | None) -> Tensor:
        """Return (words, classes), or the scores of the class indices in (words, `candidates`)."""
        if task == "labels":
            assert self.edges
            return self.classifiers[task](self.edges(words)).float()
        if candidates is None:
            return self.classifiers[task](words.states).float()
        part_scores = self.classifiers[task](self._encode_words(words)).float()
        part_scores = F.pad(part_scores, (0, 1))  # zeros, for the padding of the parts
        class_parts = self.get_buffer(f"{task}_parts")
        parts = F.embedding(candidates.clamp(min=0), class_parts)  # (words, candidates, parts)
        scores = part_scores.gather(1, parts.flatten(1)).view_as(parts).sum(dim=2)
        return scores.masked_fill(candidates == IGNORE, MASKED_SCORE)

    def score_column(self, task: str, words: PackedWords, sentences: list[Sentence]) -> Tensor:
        """Return (words, candidates). `sentences` must have the columns that precede `task`."""
        word_count = sum(map(len, sentences))
        padding = len(words.states) - word_count
        device = words.states.device
        if words.inputs is None and self._reads_spelling(task):
            inputs = np.pad(self.index_word_inputs(sentences), [(0, padding), (0, 0)])
            words.inputs = copy_to_device(torch.from_numpy(inputs), device)
        class_indices = None
        if task in self.vocabulary.parts:
            candidates = self.finders[task].find_candidates(sentences) + [NO_CANDIDATES] * padding
            class_indices = CandidateTable(candidates, device).select_words(slice(None))
        scores = self(task, words, class_indices)
        if task == "labels":
            scores = self._mask_labels(scores, words, sentences)
        return scores[:word_count]

    def index_word_inputs(self, sentences: list[Sentence]) -> np.ndarray:
        """Return (words, 8): the indices of a word's tag, its language and its spelling."""
        assert self.words
        tag_indices = self.class_indices.get("upos", {})
        tags = [tag_indices.get(tag, len(tag_indices)) for s in sentences for tag in s.tags]
        languages = []
        for sentence in sentences:
            language = self.vocabulary.resolve_language(sentence) or ""
            index = self.language_indices.get(language, len(self.language_indices))
            languages += [index] * len(sentence)
        return np.column_stack([tags, languages, self.words.index_spelling(sentences)])

    def find_targets(self, task: str, sentences: list[Sentence]) -> list[int]:
        """Return the class index of each word's gold value, or IGNORE."""
        gold = [value for s in sentences for value in self.vocabulary.get_gold_values(task, s)]
        return [self.class_indices[task].get(value or "", IGNORE) for value in gold]

    def list_values(self, task: str, sentences: list[Sentence]) -> list[list[str]]:
        """Return, for each word, the values that the columns of its scores stand for."""
        if task not in self.vocabulary.parts:
            return [self.classes[task]] * sum(map(len, sentences))
        return [candidates.values for candidates in self.finders[task].find_candidates(sentences)]

    def find_excluded_tags(self, task: str, sentences: list[Sentence]) -> list[tuple[int, int]]:
        """Return the (word, candidate) indices of the tags that a known later value rules out."""
        later_tasks = {"upos": ("xpos", "feats"), "xpos": ("feats",)}.get(task, ())
        later_tasks = tuple(t for t in later_tasks if t in self.vocabulary.contexts)
        if not any(sentence.has_column(t) for sentence in sentences for t in later_tasks):
            return []
        words = [(sentence, k) for sentence in sentences for k in range(len(sentence))]
        excluded = []
        for i, tags in enumerate(self.list_values(task, sentences)):
            sentence, k = words[i]
            if sentence.get_column(task)[k] == UNKNOWN:
                is_allowed = [self._is_attested(sentence, k, task, t, later_tasks) for t in tags]
                if any(is_allowed):
                    excluded += [(i, j) for j, allowed in enumerate(is_allowed) if not allowed]
        return excluded

    def _is_attested(
        self, sentence: Sentence, k: int, task: str, tag: str, later_tasks: tuple[str, ...]
    ) -> bool:
        """Whether word k's known later values occur in the training set together with `tag`."""
        language = self.vocabulary.resolve_language(sentence)
        upos, xpos = (tag, UNKNOWN) if task == "upos" else (sentence.tags[k], tag)
        for later_task in later_tasks:
            index = self.class_indices[later_task].get(sentence.get_column(later_task)[k])
            attested = self.finders[later_task].indices_by_context.get(
                f"{language}\t{upos}\t{xpos}"
            )
            if index is not None and index not in (attested or ()):
                return False
        return True

    def correct_lemmas(self, sentences: list[Sentence], lemmas: list[str]) -> set[str]:
        """Override a lemma, in place, if the lexicon has its form and tag with other lemmas only.

        An entry's most frequent lemma also wins if no edit tree gives it, as with Spanish la → el,
        since the classifier cannot choose it. Return the keys of the entries that overrode a lemma.
        """
        lexicon = self.vocabulary.lexicon
        used_keys = set()
        for i, candidates in enumerate(self.finders["lemmas"].find_candidates(sentences)):
            keys = [key for key in candidates.lexicon_keys if key in lexicon]
            if not keys or lemmas[i] == UNKNOWN:
                continue
            known_lemmas = lexicon[keys[0]].split("\t")
            if lemmas[i] not in known_lemmas or known_lemmas[0] not in candidates.values:
                lemmas[i] = known_lemmas[0]
                used_keys.add(keys[0])
        return used_keys

    def transfer_weights(self, vocabulary: LabelVocabulary, weights: dict[str, Tensor]) -> None:
        """Copy another model's `weights` where the shapes agree. Rows are matched by name."""
        for name, tensor in self.state_dict().items():
            if name not in weights or name.startswith("identifier."):
                continue
            if tensor.shape[1:] != weights[name].shape[1:]:
                continue
            row_names = _get_row_names(self.vocabulary, name)
            if row_names is None:
                tensor.copy_(weights[name])
                continue
            old_indices = _index_names(_get_row_names(vocabulary, name) or [])
            for i, row_name in enumerate(row_names):
                if row_name in old_indices:
                    tensor[i] = weights[name][old_indices[row_name]]

    def _reads_spelling(self, task: str) -> bool:
        return task in DEPENDENT_TASKS

    def _mask_labels(self, scores: Tensor, words: PackedWords, sentences: list[Sentence]) -> Tensor:
        is_forbidden = torch.zeros_like(scores, dtype=torch.bool)
        if any(self.is_root_label):  # exactly the word with head 0 gets it
            is_forbidden = words.heads.new_tensor(self.is_root_label) != (words.heads == 0)[:, None]
        if self.identifier:
            rows = np.stack([self._find_foreign_labels(sentence) for sentence in sentences])
            is_foreign = copy_to_device(torch.from_numpy(rows), scores.device)
            is_forbidden |= is_foreign[words.sentence_indices]
        return scores.masked_fill(is_forbidden, MASKED_SCORE)

    def _find_foreign_labels(self, sentence: Sentence) -> np.ndarray:
        """Mark the subtypes that the sentence's language does not use."""
        is_foreign = np.array([":" in label for label in self.classes["labels"]])
        context = self.vocabulary.get_contexts("labels", sentence)[0]
        is_foreign[list(self.finders["labels"].get_class_indices(context))] = False
        return is_foreign

    def _encode_words(self, words: PackedWords) -> Tensor:
        """Return (words, HIDDEN_SIZE), which all dependent tasks share."""
        assert self.words and words.inputs is not None
        if words.features is None:
            context = F.embedding(words.inputs[:, 0], self.tag_embeddings)
            context = context + F.embedding(words.inputs[:, 1], self.language_embeddings)
            words.features = self.words(words, words.inputs[:, 2:], context)
        return words.features

    def _index_parts(self, task: str) -> Tensor:
        """Return (classes, parts) indices of the classifier's outputs, padded with their count."""
        part_indices = _index_names(self.vocabulary.parts[task])
        padding = len(part_indices)
        class_parts = (split_class(task, name) for name in self.classes[task])
        rows = [[part_indices.get(part, padding) for part in parts] for parts in class_parts]
        return pad_rows(rows, padding, torch.device("cpu"))


def _index_names(names: list[str]) -> dict[str, int]:
    return {name: i for i, name in enumerate(names)}


def _get_row_names(vocabulary: LabelVocabulary, weight_name: str) -> list[str] | None:
    """Return what each row of this weight stands for, or None if its rows have no names."""
    if weight_name == "tag_embeddings":
        return vocabulary.classes.get("upos", [])
    if weight_name == "language_embeddings":
        return list(vocabulary.languages)
    if weight_name.startswith("classifiers."):
        task = weight_name.split(".")[1]
        return vocabulary.parts.get(task, vocabulary.classes[task])
    return None

"""The inputs of the column classifiers: one vector per edge, or per word."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from zlib import crc32

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headwise.encoder.batches import Batch
from headwise.trees.sentence import Sentence

HIDDEN_SIZE = 256
MAX_DISTANCE = 8  # longer edges are distinguished by their direction only
SPELLING_WIDTH = 32
SPELLING_FEATURE_COUNT = 6


@dataclass
class PackedWords:
    """The concatenated words of a batch. The tensors may be padded to a rounded shape."""

    states: Tensor  # (words, width)
    head_states: Tensor  # (words, width)
    heads: Tensor  # (words,)
    distances: Tensor  # (words,): from each word to its head
    sentence_indices: Tensor  # (words,)
    sentence_count: int
    # Once a column has needed them: the indices that WordFeatures embeds, and its output.
    inputs: Tensor | None = None
    features: Tensor | None = None


def pack_words(states: Tensor, heads: Tensor, batch: Batch) -> PackedWords:
    """Drop the root and the padding from (bs, n, width) `states` and (bs, n) `heads`."""
    bs, n, _ = states.shape
    states = states.flatten(0, 1)
    sentence_indices = batch.word_indices // n
    positions = batch.word_indices % n
    heads = heads[sentence_indices, positions]
    return PackedWords(
        states=states.index_select(0, batch.word_indices),
        head_states=states.index_select(0, sentence_indices * n + heads),
        heads=heads,
        distances=heads - positions,
        sentence_indices=sentence_indices,
        sentence_count=bs,
    )


class PackedDropout(nn.Dropout):
    """Dropout with one mask per sentence, like SharedDropout, for packed words."""

    def forward(self, states: Tensor, words: PackedWords) -> Tensor:  # type: ignore[override]
        if not self.training:
            return states
        masks = super().forward(states.new_ones(words.sentence_count, states.shape[1]))
        return states * masks.index_select(0, words.sentence_indices)


class EdgeFeatures(nn.Module):
    """Combines a word, its head, and the distance between them."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.head = nn.Linear(width, HIDDEN_SIZE)
        self.dependent = nn.Linear(width, HIDDEN_SIZE)
        self.distance = nn.Parameter(torch.zeros(2 * MAX_DISTANCE + 1, HIDDEN_SIZE))
        self.dropout = PackedDropout(dropout)

    def forward(self, words: PackedWords) -> Tensor:
        """Return (words, HIDDEN_SIZE)."""
        buckets = words.distances.clamp(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE
        distance_embeddings = self.distance.index_select(0, buckets)
        hidden = self.head(words.head_states) + self.dependent(words.states) + distance_embeddings
        return self.dropout(F.gelu(hidden), words)


class WordFeatures(nn.Module):
    """Combines a word's state with its spelling, which the state encodes only in part."""

    def __init__(
        self, width: int, bucket_count: int, dropout: float, normalize_quotes: bool = True
    ) -> None:
        super().__init__()
        self.normalize_quotes = normalize_quotes
        self.context = nn.Linear(width, HIDDEN_SIZE)
        # The embeddings of the spelling features. The attribute's name is a key in saved files.
        self.clues = nn.Embedding(bucket_count, SPELLING_WIDTH)
        nn.init.normal_(self.clues.weight, std=0.1)
        self.spelling = nn.Linear(SPELLING_FEATURE_COUNT * SPELLING_WIDTH, HIDDEN_SIZE)
        self.dropout = PackedDropout(dropout)

    def index_spelling(self, sentences: list[Sentence]) -> np.ndarray:
        """Return the words' buckets: (words, SPELLING_FEATURE_COUNT)."""
        forms = [form for sentence in sentences for form in sentence.words]
        if self.normalize_quotes:
            forms = [form.replace("’", "'") for form in forms]
        hashes = np.fromiter(chain.from_iterable(map(hash_spelling_features, forms)), np.int64)
        return hashes.reshape(-1, SPELLING_FEATURE_COUNT) % self.clues.num_embeddings

    def forward(
        self, words: PackedWords, spelling: Tensor, tag_features: Tensor | float = 0.0
    ) -> Tensor:
        """Return (words, HIDDEN_SIZE). `tag_features` has that shape, and is added in."""
        embeddings = self.clues(spelling).flatten(1)
        hidden = self.context(words.states) + self.spelling(self.dropout(embeddings, words))
        return self.dropout(F.gelu(hidden + tag_features), words)


@lru_cache(maxsize=100_000)
def hash_spelling_features(word: str) -> tuple[int, ...]:
    """Hash the suffixes of length 1 to 4, the whole word and its shape."""
    word = unicodedata.normalize("NFC", word)
    lower = word.lower()
    categories = "".join(unicodedata.category(letter)[-1] for letter in word)  # u: upper, l: lower
    shape = re.sub(r"(.)\1+", r"\1\1", categories)[:6]  # "lull" for iPhone
    features = [lower[-1:], lower[-2:], lower[-3:], lower[-4:], lower, shape]
    return tuple(crc32(f"{i}{feature}".encode()) for i, feature in enumerate(features))

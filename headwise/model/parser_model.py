"""ParserModel: the module that is trained, saved and loaded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headwise.encoder.batches import (
    Batch,
    Example,
    collate_examples,
    group_by_length,
    tokenize_sentences,
)
from headwise.encoder.encoder import Encoder, share_feature_stores
from headwise.encoder.feature_store import FeatureStore
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.model.columns import ColumnHeads
from headwise.model.contract import capture_token_states, select_token_states, validate_scores
from headwise.model.decoding import ColumnScorer, build_trees, fill_columns
from headwise.model.gold_columns import GoldColumns
from headwise.model.word_features import pack_words
from headwise.system.errors import ScorerError
from headwise.system.precision import autocast
from headwise.trees.sentence import Sentence


class ParserOutput(NamedTuple):
    edges: Tensor  # (bs, n, n): edges[b, i, k] is for head i and dependent k, and 0 is the root
    states: Tensor | None  # (bs, n, width), if the scorer has `token_states`


class ParserModel(nn.Module):
    """Wraps an edge scorer over subwords as a parser of words, and adds the column heads."""

    def __init__(
        self, scorer: nn.Module, tokenizer: SubwordTokenizer, device: torch.device
    ) -> None:
        super().__init__()
        self.scorer = scorer.to(device)
        self.columns: ColumnHeads | None = None  # set once the treebank's classes are known
        self.gold_columns: GoldColumns | None = None  # of the training set
        self.tokenizer = tokenizer
        self.device = device
        self.dtype = torch.float32  # of the matmuls
        modules = scorer.named_modules()
        self.encoders = {name: module for name, module in modules if isinstance(module, Encoder)}
        share_feature_stores(list(self.encoders.values()))

    @property
    def feature_stores(self) -> list[FeatureStore]:
        stores = (encoder.feature_store for encoder in self.encoders.values())
        return [store for store in dict.fromkeys(stores) if store]

    def examples(self, sentences: list[Sentence]) -> list[Example]:
        """Tokenize `sentences`, and return the subword ids of each as an Example."""
        return tokenize_sentences(sentences, self.tokenizer)

    def batch(self, examples: list[Example]) -> Batch:
        """Pad `examples` into one Batch on the model's device. Its `x` is (bs, seqlen)."""
        padding_id = self.tokenizer.special_ids.padding
        batch = collate_examples(examples, padding_id, self.dtype, self.device)
        if self.gold_columns:
            return batch._replace(gold_rows=self.gold_columns.find_rows(batch))
        return batch

    def make_batches(self, examples: list[Example], max_size: int) -> list[Batch]:
        groups = group_by_length([len(example.ids) for example in examples], max_size, self.device)
        return [self.batch([examples[i] for i in group]) for group in groups]

    def call_before_training(self, sentence_count: int, epochs: int) -> None:
        """Call the scorer's optional hook, which can adapt its weights to the run's size."""
        for module in self.scorer.modules():
            if before_training := getattr(module, "before_training", None):
                before_training(sentence_count, epochs)

    def encode_corpus(self, train: list[Example], dev: list[Example]) -> None:
        """Compute what is constant in training: the frozen features, and the columns' targets."""
        sequences = [example.ids for example in train + dev]
        for store in self.feature_stores:
            store.cache_features(sequences, self.device, is_collective=True)
            store.preload_features(sequences, self.device)
        for encoder in self.encoders.values():
            encoder.fit_standardization([example.ids for example in train])
        if self.columns:
            sentences = [example.sentence for example in train]
            self.gold_columns = GoldColumns(self.columns, sentences, self.device)

    def autocast(self) -> torch.autocast:
        return autocast(self.dtype, self.device)

    def forward(self, batch: Batch) -> ParserOutput:
        """Return the words' edge scores, (bs, n, n), and states. n counts the root."""
        with self.autocast(), capture_token_states(self.scorer) as token_states:
            subword_scores = self.scorer(batch.x, batch.attention_mask)
        return self.pool_subwords(batch, subword_scores, token_states)

    def pool_subwords(self, batch: Batch, S: Tensor, token_states: list[Any]) -> ParserOutput:
        """Average the (bs, seqlen, seqlen) scores `S` and the token states over each word."""
        validate_scores(self.scorer, batch.x, S)
        states = select_token_states(self.scorer, batch.x, token_states)

        # P averages over each word's subwords, so P S Pᵀ is the mean of each block of S.
        words = torch.arange(batch.heads.shape[1], device=S.device)
        is_in_word = batch.word_of[:, None, :] == words[:, None]  # (bs, n, seqlen)
        subword_counts = is_in_word.sum(dim=2, keepdim=True)  # (bs, n, 1); 0 for the padding
        P = is_in_word / subword_counts.clamp(min=1)
        S = S.float().clamp(min=-1e9)  # a scorer may mask with -inf, and 0 * -inf is NaN
        edges = P @ S @ P.mT  # (bs, n, n)
        if states is not None:
            states = P.to(self.dtype) @ states.to(self.dtype)
        self._validate_finite(edges)

        is_padding_head = subword_counts == 0
        is_self_loop = words[:, None] == words
        return ParserOutput(edges.masked_fill(is_padding_head | is_self_loop, -torch.inf), states)

    def bind_columns(self, batch: Batch, output: ParserOutput, heads: Tensor) -> ColumnScorer:
        """Return the column heads with their input, for the edges from the (bs, n) `heads`."""
        assert self.columns and output.states is not None
        words = pack_words(output.states, heads.to(self.device).clamp(min=0), batch)
        return ColumnScorer(self.columns, words, self.dtype)

    def compute_column_loss(self, batch: Batch, output: ParserOutput) -> Tensor | float:
        """Return the summed loss of the other columns, with the labels on the gold edges."""
        if self.columns is None:
            return 0.0
        gold = self.gold_columns
        rows = batch.gold_rows
        if gold is None or rows is None:  # the batch is not from the encoded training set
            gold = GoldColumns(self.columns, batch.sentences, self.device)
            rows = gold.find_rows(batch)
            assert rows is not None
        with self.autocast():
            words = self.bind_columns(batch, output, batch.heads).words
            return gold.compute_loss(words, rows)

    def predict_trees(self, batch: Batch, output: ParserOutput, heads: Tensor) -> list[Sentence]:
        """Return sentences with the (bs, n) `heads`, and with the other columns predicted."""
        trees = build_trees(batch, output.edges, heads)
        if self.columns:
            fill_columns(trees, [self.bind_columns(batch, output, heads)])
        return trees

    def _validate_finite(self, edges: Tensor) -> None:
        """Skipped in GPU training, where it would synchronize. A NaN then surfaces on dev."""
        if (edges.is_cpu or not self.training) and not edges.isfinite().all():
            raise ScorerError(
                f"the loss is NaN: {type(self.scorer).__name__}.forward returned NaN or +inf, "
                "but all scores must be finite, including at the padding. Look for a division by "
                "zero, a log of zero, a softmax over padding alone or a weight created by "
                "torch.empty, or lower learning_rate."
            )

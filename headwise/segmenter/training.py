"""Train a segmenter on the raw text of a treebank."""

import logging
import math
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headwise.config import Config
from headwise.data.treebanks import shuffle_items
from headwise.encoder.batches import IGNORE, pad_rows, shuffle_by_length
from headwise.encoder.encoder import resolve_layer_count
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.segmenter import gold
from headwise.segmenter.network import TaggerInput, make_inputs
from headwise.segmenter.trained import WIDTH, Segmenter, SegmenterSettings, split_windows
from headwise.system.progress import show_progress
from headwise.trees.sentence import UNDETERMINED_LANGUAGE, Sentence

logger = logging.getLogger(__name__)

MAX_ENCODER_LAYERS = 4
EMBEDDINGS_ONLY_WIDTH = 48  # without encoder layers, the segmenter is a large part of a parse
MAX_PARAGRAPH_SIZE = 12  # sentences, for a treebank that marks no paragraphs
BATCH_SIZE = 8  # windows
LEARNING_RATE = 3e-3
CHARACTER_BUDGET = 5_000_000  # over all epochs; it sets their default number
MIN_EPOCHS = 6
MAX_EPOCHS = 30
SMALL_CORPUS_SIZE = 150_000  # characters; the network overfits below this
SMALL_CORPUS_DROPOUT = 0.35


class TaggerExample(NamedTuple):
    inputs: TaggerInput
    boundary_targets: np.ndarray
    expand_targets: np.ndarray


def train_segmenter(
    config: Config,
    trees: list[Sentence],
    tokenizer: SubwordTokenizer,
    device: torch.device,
    initial: Segmenter | None = None,
) -> Segmenter:
    """With `initial`, continue from that segmenter's weights and expansions."""
    start_time = time.perf_counter()
    logger.info("Training the segmenter.")
    trees_by_language = defaultdict(list)
    for tree in trees:
        trees_by_language[tree.language or UNDETERMINED_LANGUAGE].append(tree)
    layer_count = min(MAX_ENCODER_LAYERS, resolve_layer_count(config, tokenizer.pretrained))
    samples = [_sample_trees(part, config.limit_segmenter) for part in trees_by_language.values()]
    character_count = sum(len(word) for part in samples for tree in part for word in tree.words)
    is_small = character_count < SMALL_CORPUS_SIZE
    settings = _derive_settings(trees_by_language, layer_count, is_small, initial)
    torch.manual_seed(config.seed)
    segmenter = Segmenter(settings, config, tokenizer, device)
    tagger = segmenter.tagger
    if initial:
        tagger.load_state_dict(initial.tagger.state_dict())
    examples = []
    for sample in samples:  # so that a paragraph has one language
        examples += _make_examples(sample, tokenizer)
    sequences = [example.inputs.ids for example in examples]
    store = tagger.encoder.feature_store
    assert store is not None  # the tagger fine-tunes no layer
    store.cache_features(sequences, device)
    store.preload_features(sequences, device)
    tagger.encoder.fit_standardization(sequences)

    lengths = [len(example.boundary_targets) for example in examples]
    if is_small:
        tagger.dropout.p = SMALL_CORPUS_DROPOUT
    default_epochs = min(max(round(CHARACTER_BUDGET / sum(lengths)), MIN_EPOCHS), MAX_EPOCHS)
    epochs = config.segmenter_epochs or default_epochs
    groups = [group for _ in range(epochs) for group in shuffle_by_length(lengths, BATCH_SIZE)]
    characters_per_batch = sum(lengths) / math.ceil(len(lengths) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(tagger.parameters(), LEARNING_RATE, (0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=len(groups))

    tagger.train()
    for group in show_progress("segmenter", groups):
        batch = [examples[i] for i in group]
        boundary_scores, expand_scores = tagger([example.inputs for example in batch])
        loss = _compute_loss(boundary_scores, [example.boundary_targets for example in batch])
        loss += _compute_loss(expand_scores, [example.expand_targets for example in batch])
        optimizer.zero_grad()
        (loss / characters_per_batch).backward()
        nn.utils.clip_grad_norm_(tagger.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    logger.info(f"The segmenter took {epochs} epochs and {time.perf_counter() - start_time:.1f} s.")
    return segmenter


def _sample_trees(trees: list[Sentence], max_size: int | None) -> list[Sentence]:
    """Without a limit, the order is kept, and so are the treebank's paragraphs."""
    if max_size is None or len(trees) <= max_size:
        return trees
    return shuffle_items(trees)[:max_size]


def _derive_settings(
    trees_by_language: dict[str, list[Sentence]],
    layer_count: int,
    is_small: bool,
    initial: Segmenter | None,
) -> SegmenterSettings:
    tables = {}
    for language, trees in trees_by_language.items():
        initial_table = initial.settings.get_expansions(language) if initial else {}
        tables[language] = initial_table | gold.build_expansion_table(trees)
    all_trees = [tree for trees in trees_by_language.values() for tree in trees]
    is_monolingual = len(tables) == 1
    # The narrow network needs more updates than a small corpus gives it.
    width = WIDTH if layer_count or is_small else EMBEDDINGS_ONLY_WIDTH
    return SegmenterSettings(
        version=2,
        encoder_layers=initial.settings.encoder_layers if initial else layer_count,
        width=initial.settings.width if initial else width,
        spaces_in_tokens=any(" " in word for tree in all_trees for word in tree.words),
        expansions=next(iter(tables.values())) if is_monolingual else {},
        expansions_by_language={} if is_monolingual else tables,
        splits_punctuation=not gold.has_attached_punctuation(all_trees),
    )


def _make_examples(trees: list[Sentence], tokenizer: SubwordTokenizer) -> list[TaggerExample]:
    windows = []
    targets = []
    for paragraph in gold.split_paragraphs(trees, MAX_PARAGRAPH_SIZE):
        characters, *paragraph_targets = gold.label_characters(paragraph)
        for span, core in split_windows(characters):
            window = characters.select_span(span)
            is_margin = np.ones(len(window.normalized), bool)
            is_margin[core] = False
            windows.append(window)
            targets.append([np.where(is_margin, IGNORE, row[span]) for row in paragraph_targets])
    inputs = make_inputs(windows, tokenizer)
    return [TaggerExample(item, *rows) for item, rows in zip(inputs, targets, strict=True)]


def _compute_loss(scores: Tensor, targets: list[np.ndarray]) -> Tensor:
    padded = pad_rows(targets, IGNORE, scores.device, scores.shape[1]).flatten()
    return F.cross_entropy(scores.flatten(0, 1), padded, ignore_index=IGNORE, reduction="sum")

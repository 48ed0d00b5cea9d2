"""The gold values of the other columns as tensors, and the loss of the column heads."""

from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headwise.encoder.batches import IGNORE, Batch, pad_rows
from headwise.model.candidates import NO_CANDIDATES, Candidates, CandidateTable
from headwise.model.columns import ColumnHeads
from headwise.model.word_features import PackedWords
from headwise.system.device import copy_to_device
from headwise.trees.sentence import Sentence


class GoldColumns:
    """Each tensor has a row per word, after row 0, which is for a batch's padding."""

    def __init__(
        self, columns: ColumnHeads, sentences: list[Sentence], device: torch.device
    ) -> None:
        self.columns = columns
        self.sentences = sentences  # referenced, so that their ids stay unique
        first_rows = accumulate(map(len, sentences), initial=1)
        self.first_row_by_id = dict(zip(map(id, sentences), first_rows, strict=False))

        self.candidates = {}
        targets = []
        for task in columns.classes:
            if task in columns.vocabulary.parts:
                candidates = columns.finders[task].find_candidates(sentences)
                self.candidates[task] = CandidateTable([NO_CANDIDATES, *candidates], device)
                gold = (v for s in sentences for v in columns.vocabulary.get_gold_values(task, s))
                targets.append([IGNORE, *map(Candidates.find_value, candidates, gold)])
            else:
                targets.append([IGNORE, *columns.find_targets(task, sentences)])
        self.targets = pad_rows(targets, IGNORE, device).T  # (rows, tasks)
        self.word_inputs = None
        if columns.words:
            inputs = np.pad(columns.index_word_inputs(sentences), [(1, 0), (0, 0)])
            self.word_inputs = copy_to_device(torch.from_numpy(inputs), device)

    def find_rows(self, batch: Batch) -> Tensor | None:
        """Return the row of each of the batch's words, or None if it has other sentences."""
        rows = []
        for sentence in batch.sentences:
            first_row = self.first_row_by_id.get(id(sentence))
            if first_row is None:
                return None
            rows.append(np.arange(first_row, first_row + len(sentence)))
        return pad_rows([np.concatenate(rows)], 0, batch.x.device, len(batch.word_indices))[0]

    def compute_loss(self, words: PackedWords, rows: Tensor) -> Tensor:
        """Return the summed cross-entropy of all known values, each given the gold earlier ones."""
        if self.word_inputs is not None:
            words.inputs = self.word_inputs[rows]
        losses = []
        for task, targets in zip(self.columns.classes, self.targets[rows].T, strict=True):
            table = self.candidates.get(task)
            scores = self.columns(task, words, table.select_words(rows) if table else None)
            losses.append(F.cross_entropy(scores, targets, ignore_index=IGNORE, reduction="sum"))
        return torch.stack(losses).sum()

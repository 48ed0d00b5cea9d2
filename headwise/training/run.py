"""Run: the state of a training run around its loop, which it saves and reports after each epoch."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from headwise.config import Config
from headwise.encoder.batches import Batch, Example, shuffle_by_length
from headwise.evaluation.calibration import fit_temperature
from headwise.evaluation.curves import History
from headwise.evaluation.metrics import average_treebanks, compute_metrics, format_metrics
from headwise.model.parser_model import ParserModel
from headwise.serialization.checkpoint import (
    Checkpoint,
    CheckpointMetadata,
    restore_checkpoint,
    save_checkpoint,
)
from headwise.serialization.probe import ScorerProbe, record_probe
from headwise.serialization.saved_model import SavedModel, save_model
from headwise.serialization.weights import collect_weights
from headwise.system import distributed
from headwise.system.progress import show_progress
from headwise.training.directories import write_history
from headwise.training.graphs import StepGraphs
from headwise.training.settings import Settings
from headwise.training.tracking import Tracker
from headwise.trees.sentence import Sentence

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """Under torchrun every process has one, and only the main process writes."""

    config: Config
    settings: Settings  # the effective ones
    directory: Path
    parser: ParserModel
    train_examples: list[Example]
    dev_examples: list[Example]
    dev_names: list[str]  # the treebank of each of dev_examples
    pretrained_weights: list[nn.Parameter]
    new_weights: list[nn.Parameter]
    pretrained_checksums: set[str]
    scaler: GradScaler
    graphs: StepGraphs
    model_template: SavedModel  # what is constant across epochs, without weights
    fingerprint: str
    checkpoint: Checkpoint | None  # until it has been restored
    history: History
    tracker: Tracker
    epoch_start_time: float = field(default_factory=time.perf_counter)

    @property
    def completed_epochs(self) -> int:
        return len(self.history)

    @property
    def best_epoch(self) -> dict[str, float]:
        return max(self.history, key=lambda row: row["uas"])

    @property
    def updates_per_epoch(self) -> int:
        return math.ceil(len(self.train_examples) / self.config.update_size)

    def count_train_words(self) -> int:
        """Count the words with a known head."""
        trees = (example.sentence for example in self.train_examples)
        return sum(len(tree) - tree.heads.count(None) for tree in trees)

    def restore_checkpoint(self, optimizer: Optimizer, schedule: LRScheduler) -> None:
        """On resume, load the weights, the optimizer, the schedule and the random state."""
        if self.checkpoint:
            restore_checkpoint(self.checkpoint, self.parser, optimizer, schedule, self.scaler)
            self.checkpoint = None

    def iterate_updates(self) -> Iterator[list[Batch]]:
        """Start an epoch: shuffle the training set, and yield this process's batches per update."""
        self.epoch_start_time = time.perf_counter()
        lengths = [len(example.ids) for example in self.train_examples]
        groups = shuffle_by_length(lengths, self.config.update_size)
        groups = distributed.broadcast_from_main(groups)
        for group in show_progress(f"epoch {self.completed_epochs + 1}", groups):
            examples = [self.train_examples[i] for i in distributed.shard_by_rank(group)]
            yield self.parser.make_batches(examples, self.config.batchsize)

    def finish_epoch(
        self,
        metrics: dict[str, float],
        gold: list[Sentence],
        predicted: list[Sentence],
        optimizer: Optimizer,
        schedule: LRScheduler,
    ) -> None:
        """Add the other columns' metrics, save the run, and report to the log and to W&B."""
        epoch = self.completed_epochs + 1
        train_loss = sum(distributed.gather_objects(metrics["train_loss"]))
        row = {"epoch": epoch, "train_loss": train_loss} | compute_metrics(gold, predicted)
        row |= metrics | {"train_loss": train_loss}
        if len(set(self.dev_names)) > 1:
            sentence_ids = (id(example.sentence) for example in self.dev_examples)
            name_by_id = dict(zip(sentence_ids, self.dev_names, strict=True))
            row |= average_treebanks(gold, predicted, [name_by_id[id(tree)] for tree in gold])
        row["seconds"] = round(time.perf_counter() - self.epoch_start_time, 2)
        self.history.append(row)
        if not distributed.is_main_process():
            return

        probe = record_probe(self.parser)
        if row is self.best_epoch:
            self._save_model(fit_temperature(gold, predicted), probe)
        # The checkpoint commits the epoch. After a crash before this line, the epoch is repeated.
        self._save_checkpoint(optimizer, schedule, probe)
        write_history(self.directory, self.history, self.settings)
        logger.info(
            f"epoch {epoch:2}/{self.config.epochs}  loss {train_loss:.4f}  "
            f"{format_metrics(row)}  {row['seconds']:.1f} s"
        )
        self.tracker.log_epoch(row)
        if epoch == self.config.epochs:
            self.tracker.log_errors(gold, predicted)

    def _save_model(self, temperature: float, probe: ScorerProbe | None) -> None:
        weights = collect_weights(self.parser.scorer, self.pretrained_checksums)
        metadata = self.model_template.metadata.model_copy()
        metadata.pretrained = weights.omitted
        metadata.temperature = temperature
        metadata.metrics = self.history[-1]
        metadata.scorer_probe = probe
        model = replace(self.model_template, metadata=metadata, scorer_weights=weights.tensors)
        if self.parser.columns:
            model.column_weights = collect_weights(self.parser.columns).tensors
        save_model(model)

    def _save_checkpoint(
        self, optimizer: Optimizer, schedule: LRScheduler, probe: ScorerProbe | None
    ) -> None:
        weights = collect_weights(self.parser, self.pretrained_checksums)
        metadata = CheckpointMetadata(
            rows=self.history,
            fingerprint=self.fingerprint,
            settings=self.settings,
            space_before_words=self.parser.tokenizer.space_before_words,
            pretrained=weights.omitted,
            schedule=schedule.state_dict(),
            scaler=self.scaler.state_dict(),
            scorer_probe=probe,
        )
        save_checkpoint(self.directory, metadata, weights.tensors, self.parser, optimizer)

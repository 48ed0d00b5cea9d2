"""Start or resume a Run, and complete its saved model when the loop ends."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.amp import GradScaler

from headwise.config import SELF_TRAINING_KEYS, Config
from headwise.data.treebanks import Treebank
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.evaluation.metrics import format_metrics
from headwise.model.parser_model import ParserModel
from headwise.serialization.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    compute_fingerprint,
    load_checkpoint,
)
from headwise.serialization.loading import initialize_weights
from headwise.serialization.lookup import read_single_model
from headwise.serialization.saved_model import SavedModel, has_model, read_model
from headwise.serialization.weights import find_pretrained_parameters, read_pretrained_checksums
from headwise.system import distributed
from headwise.system.device import limit_kernel_cache, translate_memory_errors
from headwise.system.errors import HeadwiseError
from headwise.training import preparation
from headwise.training.add_segmenter import train_and_save_segmenter
from headwise.training.directories import (
    create_run_directory,
    reopen_run_directory,
    write_history,
    write_settings,
)
from headwise.training.graphs import StepGraphs
from headwise.training.pruning import prune_lexicon
from headwise.training.run import Run
from headwise.training.settings import get_run_name, validate_unchanged_settings
from headwise.training.tracking import Tracker

logger = logging.getLogger(__name__)

MEMORY_ADVICE = "Halve batchsize and double gradient_accumulation, or lower finetune_layers."
KERNEL_CACHE_CAPACITY = 1280  # batches come in random order, so this holds all common shapes


@contextmanager
def start_run(
    config: Config, treebank: Treebank, scorer: nn.Module, device: torch.device
) -> Iterator[Run]:
    """Check the scorer, and yield its Run, with the directory locked and W&B started."""
    limit_kernel_cache(KERNEL_CACHE_CAPACITY)
    with ExitStack() as stack, translate_memory_errors(MEMORY_ADVICE):
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        run = _create_run(config, treebank, scorer, device, stack)
        if distributed.is_main_process():
            write_settings(run.directory, run.settings)
            write_history(run.directory, run.history, run.settings)
            stack.enter_context(run.tracker)
        yield run
        if distributed.is_main_process():
            _complete_model(run, treebank)
    best = run.best_epoch
    for name in dict.fromkeys(run.dev_names):
        prefix = f"{name}/"
        if metrics := {
            key.removeprefix(prefix): best[key] for key in best if key.startswith(prefix)
        }:
            logger.info(f"{name:20}  {format_metrics(metrics)}")
    logger.info(f"Best UAS {best['uas']:.2%}, in epoch {best['epoch']}. Saved in {run.directory}")


def _create_run(
    config: Config, treebank: Treebank, scorer: nn.Module, device: torch.device, stack: ExitStack
) -> Run:
    """A new directory is created last, so that an invalid scorer or config leaves none."""
    pretrained = PretrainedCheckpoint(config.encoder)
    checkpoint = None
    previous_model = None
    if config.resume:
        directory = stack.enter_context(reopen_run_directory(config, "a single run"))
        if _has_finished_epoch(directory):
            checkpoint = load_checkpoint(directory, scorer, treebank, pretrained)
            previous_model = read_model(directory / "model")
    space_before_words = checkpoint.metadata.space_before_words if checkpoint else True

    parser = ParserModel(scorer, SubwordTokenizer(pretrained, space_before_words), device)
    train_examples = parser.examples(treebank.train)
    dev_examples = parser.examples(treebank.dev)
    checksums = read_pretrained_checksums(scorer, pretrained)
    settings, record = preparation.validate_scorer(parser, config, train_examples, checksums)
    preparation.configure_precision(parser, config, train_examples)
    vocabulary = previous_model.metadata.columns if previous_model else None
    initial_model = None
    if config.init_from and not checkpoint:
        initial_model = read_single_model(config.init_from)
    preparation.add_column_heads(parser, config, treebank, settings, vocabulary, initial_model)
    metadata = preparation.describe_model(parser, treebank, settings, record)

    # Pretrained weights are recognized by value, so this precedes init_from.
    pretrained_weights = find_pretrained_parameters(parser, checksums)
    if initial_model:
        initialize_weights(parser, initial_model, config)
    parser.call_before_training(len(treebank.train), config.epochs)

    tasks = parser.columns.classes if parser.columns else {}
    fingerprint = compute_fingerprint(treebank, tasks, metadata.sources[0])
    history = checkpoint.metadata.rows if checkpoint else []
    if checkpoint:
        _validate_same_run(checkpoint, config, settings, fingerprint)
    if config.resume:
        logger.info(f"Resuming {directory}, with {len(history)} of {config.epochs} epochs done.")
    else:
        name = get_run_name(settings)
        directory = stack.enter_context(create_run_directory(config.output_dir, name))

    source = record.source.content if record and record.source else None
    template = SavedModel(directory / "model", metadata, {}, {}, {}, source)
    segmenter_source = previous_model or initial_model
    if segmenter_source and segmenter_source.metadata.segmenter:
        metadata.segmenter = segmenter_source.metadata.segmenter
        metadata.segmenter.is_inherited |= initial_model is not None
        template.segmenter_weights = segmenter_source.segmenter_weights
    return Run(
        config=config,
        settings=settings,
        directory=directory,
        parser=parser,
        train_examples=train_examples,
        dev_examples=dev_examples,
        dev_names=treebank.dev_names,
        pretrained_weights=[p for p in parser.parameters() if p in pretrained_weights],
        new_weights=[p for p in parser.parameters() if p not in pretrained_weights],
        pretrained_checksums=checksums,
        scaler=_create_scaler(parser),
        graphs=StepGraphs(parser, config.cuda_graphs),
        model_template=template,
        fingerprint=fingerprint,
        checkpoint=checkpoint,
        history=history,
        tracker=Tracker(settings, directory, history),
    )


def _has_finished_epoch(directory: Path) -> bool:
    """Raise if an epoch was finished, but its checkpoint is missing."""
    if (directory / CHECKPOINT_FILE).exists():
        return True
    # metrics.jsonl is empty from the start of a run until its first checkpoint.
    metrics_path = directory / "metrics.jsonl"
    if metrics_path.exists():
        has_results = metrics_path.stat().st_size > 0
    else:
        has_results = has_model(directory / "model")
    if has_results:
        raise HeadwiseError(
            f"cannot resume {directory}: it has no {CHECKPOINT_FILE}. "
            "To train further from its model, start a new run with init_from."
        )
    return False


def _validate_same_run(
    checkpoint: Checkpoint, config: Config, settings: dict, fingerprint: str
) -> None:
    validate_unchanged_settings(checkpoint.metadata.settings, config, settings, SELF_TRAINING_KEYS)
    if checkpoint.metadata.fingerprint != fingerprint:
        raise HeadwiseError(f"cannot resume {config.resume}: its data or encoder changed.")


def _create_scaler(parser: ParserModel) -> GradScaler:
    scaler = GradScaler(parser.device.type, enabled=parser.dtype == torch.float16)
    # It initializes lazily, and under torchrun a process may have no batch in an update.
    scaler.scale(torch.zeros((), device=parser.device))
    return scaler


def _complete_model(run: Run, treebank: Treebank) -> None:
    """Prune the best epoch's lexicon, and train its segmenter."""
    parser = run.parser
    if parser.columns and parser.columns.vocabulary.lexicon:
        prune_lexicon(run)
    for store in parser.feature_stores:
        store.preload_features([], parser.device)  # frees the memory
    settings = run.model_template.metadata.segmenter
    if "segmentation" in run.config.tasks and (not settings or settings.is_inherited):
        saved = read_model(run.directory / "model")
        config = run.config.copy_with(encoder_layers=saved.config.encoder_layers)
        train_and_save_segmenter(saved, config, treebank.train, parser.tokenizer, parser.device)

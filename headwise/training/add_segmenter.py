"""Train a segmenter for a saved run."""

import logging
from pathlib import Path

import torch

from headwise.config import PRETRAINED_DIRECTORY, Config, read_yaml
from headwise.data.treebanks import load_treebank
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.segmenter.training import train_segmenter
from headwise.serialization.loading import load_segmenter, locate_encoders, open_encoders
from headwise.serialization.lookup import read_models
from headwise.serialization.saved_model import SavedModel, save_model
from headwise.serialization.weights import collect_weights
from headwise.system.device import resolve_device
from headwise.system.errors import HeadwiseError
from headwise.system.files import validate_writable
from headwise.training.directories import lock_directory
from headwise.trees.sentence import Sentence

logger = logging.getLogger(__name__)


def add_segmenter(run: Path, overrides: Config, encoders: list[str], replace: bool) -> None:
    """The keys that are set in `overrides` replace the run's own."""
    models = read_models(run)  # a Path is never resolved on the Hub, whose cache must not change
    saved = models[0]  # an ensemble uses the segmenter of its first member
    if saved.metadata.segmenter and not saved.metadata.segmenter.is_inherited and not replace:
        raise HeadwiseError(f"{run} already has a segmenter. To overwrite it, pass --replace.")
    if saved.directory.is_relative_to(PRETRAINED_DIRECTORY):
        raise HeadwiseError(f"{run} is part of the package. To adapt it, train with init_from.")
    validate_writable(saved.directory.parent)
    with lock_directory(saved.directory.parent):
        config, tokenizer = locate_encoders(saved, open_encoders(encoders, models))
        if "treebank" in overrides.model_fields_set:
            config = config.copy_with(limit_train=None, limit_per_treebank=None, dev_treebank=None)
        else:
            config = config.copy_with(**_read_treebank_settings(saved))
        config = config.copy_with(**overrides.model_dump(exclude_unset=True), tasks="segmentation")
        trees = load_treebank(config).train
        device = resolve_device(config.cuda_device)
        train_and_save_segmenter(saved, config, trees, tokenizer, device)
    logger.info(f"Saved the segmenter in {saved.directory}")


def train_and_save_segmenter(
    saved: SavedModel,
    config: Config,
    trees: list[Sentence],
    tokenizer: SubwordTokenizer,
    device: torch.device,
) -> None:
    """A segmenter that came from `init_from` is the starting point."""
    settings = saved.metadata.segmenter
    is_inherited = settings is not None and settings.is_inherited
    initial = load_segmenter(saved, config, tokenizer, device) if is_inherited else None
    segmenter = train_segmenter(config, trees, tokenizer, device, initial)
    saved.metadata.segmenter = segmenter.settings
    saved.segmenter_weights = collect_weights(segmenter.tagger).tensors
    save_model(saved)


def _read_treebank_settings(saved: SavedModel) -> dict:
    """model.json has no local paths, so take them from the config.yml next to model/."""
    for directory in (saved.directory, saved.directory.parent):
        path = directory.parent / "config.yml"
        if directory.name == "model" and path.exists():
            config = Config.from_values(read_yaml(path))
            return config.model_dump(include={"treebank", "dev_treebank"})
    return {}

"""Train one ordinary run per encoder. Their errors differ, so the ensemble is more accurate.

python main.py --more_encoders FacebookAI/xlm-roberta-large
"""

import logging
from pathlib import Path

from headwise import Config, Parser, Sentence
from headwise.architectures import build_model
from headwise.data.treebanks import load_treebank
from headwise.evaluation.calibration import fit_temperature
from headwise.evaluation.metrics import compute_metrics, format_metrics
from headwise.serialization.saved_model import EnsembleMetadata
from headwise.system import distributed
from headwise.training.ensembles import (
    ModelBuilder,
    make_member_configs,
    open_ensemble_directory,
    save_ensemble,
)
from headwise.training.tracking import track_group
from min_train import train

logger = logging.getLogger("headwise.train_ensemble")


def train_ensemble(config: Config, create_model: ModelBuilder = build_model) -> Path:
    """Train a member on each of `config.encoders`, and return the ensemble's directory.

    `create_model` returns a member's edge scorer, given that member's config.
    """
    member_configs = make_member_configs(config, create_model)
    dev = load_treebank(config).dev
    with (
        open_ensemble_directory(config) as directory,
        track_group(config, directory, "ensemble") as tracker,
    ):
        runs = []
        for name, member_config in member_configs.items():
            runs.append(train_or_resume(member_config, directory / name, create_model))
        if distributed.is_main_process():
            metadata = evaluate_ensemble(runs, dev, config)
            save_ensemble(runs, metadata, directory)
            tracker.log_values(metadata.metrics)
            logger.info(f"The ensemble: {format_metrics(metadata.metrics)}. Saved in {directory}")
    return directory


def evaluate_ensemble(runs: list[Path], dev: list[Sentence], config: Config) -> EnsembleMetadata:
    parser = Parser.load(*runs, cuda_device=config.cuda_device, trust_code=True)
    parser.ensemble.temperature = 1  # so that the trees have the unscaled scores
    trees = list(parser.predict_trees(dev))
    return EnsembleMetadata(
        member_count=len(runs),
        temperature=fit_temperature(dev, trees),
        metrics=compute_metrics(dev, trees),
    )


def train_or_resume(
    config: Config, directory: Path, create_model: ModelBuilder = build_model
) -> Path:
    is_started = distributed.broadcast_from_main((directory / "config.yml").exists())
    config = config.copy_with(output_dir=directory, resume=directory if is_started else None)
    return train_from_config(config, create_model)


def train_from_config(config: Config, create_model: ModelBuilder = build_model) -> Path:
    if config.more_encoders:
        return train_ensemble(config, create_model)
    return train(config, config.treebank, create_model(config))

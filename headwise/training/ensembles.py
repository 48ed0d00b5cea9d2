"""The directory of an ensemble: one run per member, and finally a model/ with all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from headwise.config import Config
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.serialization.lookup import read_models
from headwise.serialization.members import get_member_name
from headwise.serialization.saved_model import ENSEMBLE_FILE, EnsembleMetadata
from headwise.system import distributed
from headwise.system.device import resolve_device
from headwise.system.errors import HeadwiseError
from headwise.system.files import resolve_directory, translate_write_errors, update_directory
from headwise.training.directories import (
    create_run_directory,
    reopen_run_directory,
    write_settings,
)
from headwise.training.settings import get_explicit_settings, validate_group_settings

ModelBuilder = Callable[[Config], nn.Module]


def make_member_configs(config: Config, build_scorer: ModelBuilder) -> dict[str, Config]:
    """Return each member's config, by the name of its directory."""
    initial_models = _find_initial_models(config)
    configs = {}
    for i, encoder in enumerate(config.encoders):
        member = config.copy_with(encoder=encoder, more_encoders=[], init_from=initial_models[i])
        if i > 0:  # only the first member needs a segmenter
            tasks = [task for task in config.tasks if task != "segmentation"]
            member = member.copy_with(encoder_layers=None, tasks=tasks, seed=config.seed + i)
        if not config.resume:  # validate every encoder before training starts
            SubwordTokenizer(PretrainedCheckpoint(encoder))
            build_scorer(member)
        configs[get_member_name(i)] = member
    return configs


@contextmanager
def open_ensemble_directory(config: Config) -> Iterator[Path]:
    distributed.join_process_group(resolve_device(config.cuda_device))
    if config.resume:
        with reopen_run_directory(config, "an ensemble") as directory:
            validate_group_settings(directory, config)
            yield directory
        return
    with create_run_directory(config.output_dir, config.run_name or "ensemble") as directory:
        if distributed.is_main_process():
            with translate_write_errors(directory):
                (directory / get_member_name(0)).mkdir(exist_ok=True)  # marks it as an ensemble
            write_settings(directory, get_explicit_settings(config))
        yield directory


def save_ensemble(runs: list[Path], metadata: EnsembleMetadata, directory: Path) -> None:
    """Copy the members' models atomically, so that a partial ensemble never loads."""
    files = {ENSEMBLE_FILE: metadata.model_dump_json(indent=1).encode()}
    if not resolve_directory(directory / "model").exists():  # else it may have a new segmenter
        for run in runs:
            for path in resolve_directory(run / "model").glob("*.*"):
                files[f"{run.name}/{path.name}"] = path.read_bytes()
    update_directory(directory / "model", files)


def _find_initial_models(config: Config) -> list[Path] | list[None]:
    """With `init_from`, each member starts from the same member of that ensemble."""
    if not config.init_from:
        return [None for _ in config.encoders]
    # A committee has one directory for all its encoders.
    models = read_models(config.init_from)
    directories = [model.directory for model in models for _ in model.config.encoders]
    if len(directories) != len(config.encoders):
        raise HeadwiseError(
            f"with more_encoders, init_from must be an ensemble of {len(config.encoders)} runs, "
            f"but {config.init_from} has {len(directories)}."
        )
    return directories

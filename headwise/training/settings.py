"""The settings that a run records, and the changes to them that a resumed run allows."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from headwise.architectures import BuildRecord, get_built_in_name
from headwise.checks.reconstruction import SCORER_KEYS, ReconstructedModel
from headwise.config import BUILT_IN_ARCHITECTURES, Config, read_yaml
from headwise.encoder.encoder import Encoder
from headwise.serialization.weights import is_transformers_module
from headwise.system.errors import HeadwiseError
from headwise.training.config_inference import get_scorer_settings

logger = logging.getLogger(__name__)

Settings = dict[str, Any]  # JSON values
UNRECORDED_KEYS = {"output_dir", "resume", "trust_code"}
# A resumed run may change these. The data and the encoder are compared by content instead.
MUTABLE_KEYS = {
    *("cuda_device", "cuda_graphs", "precision", "run_name", "wandb_examples"),
    *("encoder", "more_encoders", "treebank", "dev_treebank"),
}
PATH_KEYS = ("architecture", "treebank", "dev_treebank", "init_from")


def get_effective_settings(
    config: Config, scorer: nn.Module, record: BuildRecord, reconstructed: ReconstructedModel | None
) -> Settings:
    """Return the settings with which `--config RUN/config.yml` repeats the run."""
    # Each scorer key is added back below, if the scorer uses it.
    excluded = {*UNRECORDED_KEYS, *SCORER_KEYS, *(config.model_extra or {})}
    settings = config.model_dump(mode="json", exclude=excluded)
    settings["architecture"] = _describe_architecture(config, record)
    settings["more_encoders"] = []
    if getattr(scorer, "token_states", None):
        settings["dropout"] = config.dropout  # for the column heads
    elif "segmentation" in config.tasks:
        settings["tasks"] = ["segmentation"]
    else:
        del settings["tasks"]

    settings |= _get_encoder_settings(scorer)
    if reconstructed:
        for key, value in get_scorer_settings(reconstructed, record.factory).items():
            with suppress(HeadwiseError):  # a class may reuse a key's name, as in precision=3
                if value is not None:
                    settings[key] = config.copy_with(**{key: value}).model_dump(mode="json")[key]
    ordered_keys = [key for key in Config.model_fields if key in settings]
    return {key: settings[key] for key in [*ordered_keys, *settings]}


def get_explicit_settings(config: Config) -> Settings:
    """Return what a group of runs records. Each run in it records its effective settings."""
    return config.model_dump(mode="json", exclude_unset=True, exclude=UNRECORDED_KEYS)


def remove_local_paths(settings: Settings) -> Settings:
    """Keep only the last component of each path that loading the model does not need."""
    result = dict(settings)
    for key in PATH_KEYS:
        value = settings.get(key)
        if isinstance(value, list):
            result[key] = [Path(item).name for item in value]
        elif value:
            result[key] = Path(value).name
    return result


def log_ignored_settings(config: Config, settings: Settings) -> None:
    """Name each setting that the user changed, and that the scorer does not follow."""
    defaults = Config().model_dump(mode="json")
    name = settings["architecture"].rpartition(":")[2]
    values = config.model_dump(mode="json", exclude={"architecture", *UNRECORDED_KEYS})
    for key, value in values.items():
        if value not in (defaults.get(key), settings.get(key)):
            actual = f", which has {settings[key]}" if key in settings else ""
            logger.warning(f"Note: {key}: {value} does not apply to {name}{actual}.")


def get_run_name(settings: Settings) -> str:
    return settings.get("run_name") or settings["architecture"].rpartition(":")[2]


def validate_unchanged_settings(
    saved_settings: Settings, config: Config, settings: Settings, mutable_keys: Collection[str]
) -> None:
    """Also allow MUTABLE_KEYS, and another split of the same update size into batches."""
    saved_config = Config.model_validate(saved_settings)
    allowed_keys = {*MUTABLE_KEYS, *mutable_keys}
    if config.update_size == saved_config.update_size:
        allowed_keys |= {"batchsize", "gradient_accumulation"}
    saved = saved_config.model_dump(mode="json")
    requested = config.model_dump(mode="json")
    for key, value in settings.items():
        is_fixed = key in saved and key not in allowed_keys
        if is_fixed and saved[key] not in (value, requested.get(key)):
            raise HeadwiseError(
                f"cannot resume {config.resume} with {key}={value}: it was started with "
                f"{key}={saved[key]}. To use other settings, start a new run with init_from."
            )


def validate_group_settings(
    directory: Path, config: Config, mutable_keys: Collection[str] = ()
) -> Config:
    """Validate the config for resuming a group of runs, and return its original config."""
    saved_config = Config.from_values(read_yaml(directory / "config.yml"))
    saved_settings = get_explicit_settings(saved_config)
    validate_unchanged_settings(saved_settings, config, get_explicit_settings(config), mutable_keys)
    if len(config.encoders) != len(saved_config.encoders):
        raise HeadwiseError(
            f"cannot resume {directory} with more_encoders={config.more_encoders}: "
            f"it was started with more_encoders={saved_config.more_encoders}."
        )
    return saved_config


def _describe_architecture(config: Config, record: BuildRecord) -> str:
    """Return `config.architecture` if it names this scorer or is a label, or else the class."""
    architecture = config.architecture
    class_name = record.factory.__name__
    built_in_name = get_built_in_name(record.factory)
    is_label = architecture.lower() not in BUILT_IN_ARCHITECTURES and ".py:" not in architecture
    if is_label or architecture.lower() == built_in_name or architecture.endswith(f":{class_name}"):
        return architecture
    if built_in_name:
        return built_in_name
    return f"{record.source.path}:{class_name}" if record.source else class_name


def _get_encoder_settings(scorer: nn.Module) -> Settings:
    """Return the layer counts of the first encoder, whether it is an Encoder or not."""
    for module in scorer.modules():
        if isinstance(module, Encoder):
            return {"encoder_layers": module.layers, "finetune_layers": module.finetune_layers}
    for module in filter(is_transformers_module, scorer.modules()):
        for layers in module.children():
            if isinstance(layers, nn.ModuleList):
                is_tuned = [any(p.requires_grad for p in layer.parameters()) for layer in layers]
                return {"encoder_layers": len(layers), "finetune_layers": sum(is_tuned)}
    return {}

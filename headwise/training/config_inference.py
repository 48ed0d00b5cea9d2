"""Determine the settings that a scorer was built with.

`build_model` records them. For a model that was built by hand, start from the run's config, and
correct one setting at a time until the reconstructed model has the same structure.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from headwise.architectures import (
    BuildRecord,
    ModelFactory,
    bind_arguments,
    get_setting_parameters,
)
from headwise.checks.reconstruction import SCORER_KEYS, ReconstructedModel, reconstruct_model
from headwise.config import Config
from headwise.encoder.encoder import Encoder
from headwise.serialization.weights import is_transformers_module
from headwise.system.errors import HeadwiseError

ModelSignature = dict[str, Any]  # class names, shapes and scalar attributes, by module path


def infer_config(model: nn.Module, record: BuildRecord) -> ReconstructedModel | None:
    """Return a model with the signature of `model`, or None if no config gives one."""
    factory = record.factory
    expected = _compute_signature(model)
    best = reconstruct_model(factory, record.config)
    if best is None:  # a required argument may be stored in an attribute of the same name
        names = [name for name in get_setting_parameters(factory) if f".{name}" in expected]
        best = _try_changes(factory, record.config, {name: expected[f".{name}"] for name in names})
    while best and (difference_count := _count_differences(best, expected)):
        candidates = filter(None, _generate_candidates(best, factory, expected))
        closer = (c for c in candidates if _count_differences(c, expected) < difference_count)
        best = next(closer, None)
    return best


def get_scorer_settings(reconstructed: ReconstructedModel, factory: ModelFactory) -> dict[str, Any]:
    """Return the scorer keys that the model read, and the values of its arguments."""
    config = reconstructed.config
    accessed_keys = [key for key in SCORER_KEYS if key in reconstructed.accessed_keys]
    settings = {key: getattr(config, key) for key in accessed_keys}
    arguments = bind_arguments(factory, config)
    for name, parameter in get_setting_parameters(factory).items():
        value = arguments.get(name)
        if value is not None and value is not config:
            settings[name] = value
        elif isinstance(parameter.default, bool | int | float | str):
            settings[name] = parameter.default
    return settings


def _generate_candidates(
    reconstructed: ReconstructedModel, factory: ModelFactory, expected: ModelSignature
) -> Iterator[ReconstructedModel | None]:
    """Where the signature has 500 and `expected` has 100, try 100 for each setting that is 500."""
    actual = _compute_signature(reconstructed.model)
    shared_keys = actual.keys() & expected.keys()
    mismatches = {(actual[k], expected[k]) for k in shared_keys if actual[k] != expected[k]}
    modules = reconstructed.model.modules()
    layer_counts = [module.layers for module in modules if isinstance(module, Encoder)]
    for key, value in get_scorer_settings(reconstructed, factory).items():
        current_values = layer_counts if key == "encoder_layers" else [value]  # it may be None
        for actual_value, expected_value in sorted(mismatches, key=str):
            if actual_value == value or actual_value in current_values:
                yield _try_changes(factory, reconstructed.config, {key: expected_value})


def _try_changes(
    factory: ModelFactory, config: Config, changes: dict[str, Any]
) -> ReconstructedModel | None:
    with suppress(HeadwiseError):  # a guess may be invalid for its key
        return reconstruct_model(factory, config.copy_with(**changes))
    return None


def _count_differences(reconstructed: ReconstructedModel, expected: ModelSignature) -> int:
    actual = _compute_signature(reconstructed.model)
    unequal = [key for key in actual.keys() & expected.keys() if actual[key] != expected[key]]
    unmatched_modules = [key for key in actual.keys() ^ expected.keys() if key.endswith(" class")]
    return len(unequal) + len(unmatched_modules)


def _compute_signature(model: nn.Module) -> ModelSignature:
    signature: ModelSignature = {}
    for path, module in model.named_modules():
        signature[f"{path} class"] = type(module).__name__.removeprefix("Lazy")
        if isinstance(module, nn.ModuleList | nn.Sequential):
            signature[f"{path} length"] = len(module)
        for name, parameter in module.named_parameters(recurse=False):
            if not nn.parameter.is_lazy(parameter):
                signature |= {f"{path}.{name} {i}": size for i, size in enumerate(parameter.shape)}
        if not is_transformers_module(module):
            attributes = _get_scalar_attributes(module)
            signature |= {f"{path}.{name}": value for name, value in attributes.items()}
    return signature


def _get_scalar_attributes(module: nn.Module) -> dict[str, Any]:
    is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    attributes: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name.startswith("_") or name == "training":
            continue
        if inspect.isroutine(value):
            attributes[name] = value.__name__
        elif isinstance(value, bool | int | float | str) and not (is_lazy and value == 0):
            attributes[name] = value
    return attributes

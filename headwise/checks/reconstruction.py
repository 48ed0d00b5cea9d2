"""Build a second instance of a scorer, as loading its run would."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple

import torch
from torch import nn

from headwise.architectures import ModelFactory, instantiate_model
from headwise.config import Config
from headwise.system.randomness import fork_rng

# The keys that only a scorer reads. The others apply to every run.
SCORER_KEYS = (
    *("mlp_dim", "mlp_layers", "context_layers", "context_dim", "dropout"),
    *("transformer_activation", "encoder_layers", "finetune_layers"),
)


class ReconstructedModel(NamedTuple):
    model: nn.Module
    config: Config  # that it was built from
    accessed_keys: set[str]  # grows if its forward also reads the config


def reconstruct_model(factory: ModelFactory, config: Config) -> ReconstructedModel | None:
    """Return None if `factory` raises, as it may for a config that is only a guess."""
    accessed_keys: set[str] = set()
    other_seed = config.seed + 1  # so that random state that is not saved differs
    try:
        with fork_rng(other_seed), _fill_empty_with_nan(), redirect_stdout(io.StringIO()):
            model = instantiate_model(factory, _track_access(config, accessed_keys))
    except Exception:
        return None
    return ReconstructedModel(model, config, accessed_keys)


def _track_access(config: Config, accessed_keys: set[str]) -> Config:
    """Return a copy of `config` that adds each attribute that is read to `accessed_keys`."""

    class TrackedConfig(Config):
        def __getattribute__(self, name: str) -> Any:
            accessed_keys.update(SCORER_KEYS if name == "model_dump" else [name])
            return super().__getattribute__(name)

    return TrackedConfig.model_construct(set(config.model_fields_set), **dict(config))


@contextmanager
def _fill_empty_with_nan() -> Iterator[None]:
    """In deterministic mode torch.empty returns NaN, which reveals uninitialized weights."""
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)

"""Detect that a scorer's code has changed since it was saved, by its output on a fixed input."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from headwise.encoder.encoder import TARGET_STD, Encoder
from headwise.encoder.tokenizer import Ids
from headwise.model.contract import capture_token_states, select_token_states
from headwise.model.parser_model import ParserModel
from headwise.system.randomness import fork_rng

PROBE_TEXT = "If it is cold , the old man who came to see us will go home by train at ten ."
SAMPLE_SIZE = 128  # values that are saved of each output
TOLERANCE = 0.02  # of the error's norm, relative to that of the centered saved values


class ScorerProbe(BaseModel):
    scores: list[float]
    states: list[float]  # empty if the scorer has no token_states

    def matches(self, other: "ScorerProbe") -> bool:
        return _is_close(self.scores, other.scores) and _is_close(self.states, other.states)


def record_probe(parser: ParserModel) -> ScorerProbe | None:
    """Return None for a scorer that is random in evaluation, and so cannot be verified."""
    probe = _run_probe(parser, seed=0)
    return probe if probe.matches(_run_probe(parser, seed=1)) else None


def validate_probe(parser: ParserModel, saved_probe: ScorerProbe | None) -> None:
    """Raise ValueError if the scorer, with its saved weights, gives a different output."""
    if saved_probe and not saved_probe.matches(_run_probe(parser, seed=0)):
        raise ValueError(
            f"{type(parser.scorer).__name__} no longer gives the scores that were saved, so its "
            "code, or code that it imports, has changed. Restore the code that it was trained with"
        )


@torch.no_grad()
def _run_probe(parser: ParserModel, seed: int) -> ScorerProbe:
    """Run in fp32, so that the result is independent of the device and of `precision`."""
    special_ids = parser.tokenizer.special_ids
    word_ids = parser.tokenizer.encode_words(PROBE_TEXT.split())
    ids = [special_ids.start, *(ids[0] for ids in word_ids), special_ids.end]
    x = torch.tensor([ids], device=parser.device)
    with (
        fork_rng(seed),
        torch.backends.cudnn.flags(enabled=False),  # its convolutions round to TF32
        _use_synthetic_features(list(parser.encoders.values())),
        capture_token_states(parser.eval().scorer) as captured,
    ):
        scores = parser.scorer(x, torch.ones_like(x))
    states = select_token_states(parser.scorer, x, captured)
    log_probabilities = scores.float().log_softmax(dim=1).clamp(min=-1000)  # bounds masked edges
    return ScorerProbe(
        scores=_sample_values(log_probabilities),
        states=[] if states is None else _sample_values(states),
    )


class _SyntheticFeatureStore:
    """Replaces the frozen layers, whose output depends on `precision`, and which load slowly."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def get_features(self, sequences: list[Ids], device: torch.device) -> Tensor:
        ids = torch.tensor([i for ids in sequences for i in ids], dtype=torch.float64)
        frequencies = torch.arange(1, self.encoder.hidden_size + 1)
        standardized = TARGET_STD * (ids[:, None] * frequencies).sin().float().to(device)
        return standardized / self.encoder.scale + self.encoder.mean


@contextmanager
def _use_synthetic_features(encoders: list[Encoder]) -> Iterator[None]:
    stores = {encoder: encoder.feature_store for encoder in encoders if encoder.feature_store}
    try:
        for encoder in stores:
            synthetic_store: Any = _SyntheticFeatureStore(encoder)
            encoder.feature_store = synthetic_store
        yield
    finally:
        for encoder, store in stores.items():
            encoder.feature_store = store


def _sample_values(tensor: Tensor) -> list[float]:
    values = tensor.float().nan_to_num().flatten().cpu()
    indices = torch.arange(SAMPLE_SIZE) * 7919 % len(values)  # a prime stride covers all axes
    return [float(f"{value:.7g}") for value in values[indices].tolist()]


def _is_close(expected: list[float], actual: list[float]) -> bool:
    if not expected or len(expected) != len(actual):
        return expected == actual
    expected_values = torch.tensor(expected)
    error = torch.dist(expected_values, torch.tensor(actual))
    spread = torch.dist(expected_values, expected_values.mean())
    return bool(error <= TOLERANCE * spread + 1e-5 * expected_values.norm())

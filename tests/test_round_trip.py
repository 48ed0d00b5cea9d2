"""Whatever features a run combines, it reopens with its own figures and resumes as if unbroken."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import (
    build_tiny_xlmr,
    evaluate_run,
    read_best_metrics,
    read_metrics,
    stop_after_one_epoch,
    train_run,
)
from safetensors.torch import load_file

from headwise import HeadwiseError, Parser
from headwise.architectures import build_model
from min_train import train

OWN_ENCODER_SCORERS = """
from torch import nn
from transformers import AutoConfig, AutoModel

class Own(nn.Module):
    token_states = "hidden"

    def __init__(self, config, frozen=False):
        super().__init__()
        self.xlmr = AutoModel.from_pretrained(config.encoder).requires_grad_(not frozen)
        self.hidden = nn.Linear(AutoConfig.from_pretrained(config.encoder).hidden_size, 16)
        self.head = nn.LazyLinear(16)

    def forward(self, x, attention_mask):
        states = self.hidden(self.xlmr(x, attention_mask).last_hidden_state)
        return self.head(states) @ states.mT

class FrozenLater(Own):
    steps = 0

    def forward(self, x, attention_mask):
        if self.training:
            self.steps += 1
            self.xlmr.requires_grad_(self.steps < 4)
        return super().forward(x, attention_mask)
"""


@pytest.fixture
def config(config):
    Path("own.py").write_text(OWN_ENCODER_SCORERS)
    return config.copy_with(learning_rate=0.02, encoder_learning_rate=0.01)


def assert_same_weights(first, second):
    for name in ("checkpoint", "model/model", "model/columns"):
        weights = [load_file(directory / f"{name}.safetensors") for directory in (first, second)]
        torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("has_init_from", [False, True])
@pytest.mark.parametrize("tuned", [0, 1, 2])
def test_fine_tuning_with_init_from(config, monkeypatch, tuned, has_init_from):
    config.encoder = shutil.copytree(config.encoder, "encoder")
    if has_init_from:
        config.init_from = train_run(config.copy_with(finetune_layers=min(tuned, 1), epochs=1))
    config.finetune_layers = tuned
    uninterrupted = train_run(config)
    assert evaluate_run(uninterrupted, trust_code=True) == read_best_metrics(uninterrupted)

    stop_after_one_epoch(config, monkeypatch)
    resumed = train_run(config.copy_with(resume=Path("stopped")))
    assert read_metrics(resumed) == read_metrics(uninterrupted)
    assert_same_weights(resumed, uninterrupted)


def test_own_encoder_frozen_later(config):
    model = build_model(config.copy_with(architecture="own.py:FrozenLater"))
    directory = train(config, "sample", model)
    assert not any(p.requires_grad for p in model.xlmr.parameters())
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)


def test_own_encoder_frozen_after_init_from(config, monkeypatch):
    config.architecture = "own.py:Own"
    config.init_from = train_run(config)
    config.frozen = True
    uninterrupted = train_run(config)
    stop_after_one_epoch(config, monkeypatch)
    shutil.rmtree(config.init_from)
    assert evaluate_run(uninterrupted, trust_code=True) == read_best_metrics(uninterrupted)
    assert_same_weights(train_run(config.copy_with(resume=Path("stopped"))), uninterrupted)


@pytest.fixture
def frozen_config(config):
    encoder = shutil.copytree(config.encoder, "encoder")
    return config.copy_with(architecture="own.py:Own", frozen=True, encoder=encoder)


def test_untouched_own_encoder_is_omitted(frozen_config):
    directory = train_run(frozen_config)
    names = load_file(directory / "model/model.safetensors")
    assert not any(name.startswith("xlmr") for name in names)
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)


def test_omitted_weights_are_verified(frozen_config):
    directory = train_run(frozen_config)
    model = build_model(frozen_config)
    model.xlmr.embeddings.word_embeddings.weight.data[5] += 1
    with pytest.raises(HeadwiseError, match="checksum mismatch .*word_embeddings.weight"):
        Parser.load(directory, model=model)
    build_tiny_xlmr(seed=1).save_pretrained("encoder")
    with pytest.raises(HeadwiseError, match="has changed"):
        Parser.load(directory, trust_code=True)


def test_own_encoder_from_hub(config):
    config = config.copy_with(architecture="own.py:Own", frozen=True, epochs=1, limit_train=8)
    directory = train_run(config.copy_with(encoder="FacebookAI/xlm-roberta-base"))
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)
    assert (directory / "model/model.safetensors").stat().st_size < 3e6

"""Two processes under torchrun, on the CPU and on loopback."""

import json
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TORCHRUN, read_metrics, run_python, train_run, write_config
from safetensors.torch import load_file

from headwise import Parser

SCRIPT_HEADER = """
import json, os, pathlib, torch
from biaffine import BiaffineParsingModel
from headwise import Config
from headwise.encoder import feature_store
from headwise.training.run import Run
from min_train import train

rank = int(os.environ["RANK"])

def train_model(**overrides):
    config = Config.load(**overrides)
    torch.manual_seed(rank)  # the main process must broadcast its weights
    model = BiaffineParsingModel(config)
    train(config, "sample", model)
    return model
"""
TRAIN_ONCE = """
encoded_counts = []
write_features = feature_store.FeatureCache.write_features

def count_and_write(cache, features):
    encoded_counts.append(len(features))
    write_features(cache, features)

feature_store.FeatureCache.write_features = count_and_write
feature_store.SUBWORDS_PER_FILE = 300
torch.save(train_model(output_dir="two").state_dict(), f"weights{rank}")
pathlib.Path(f"encoded{rank}").write_text(json.dumps(encoded_counts))
"""
INTERRUPT_AND_RESUME = """
finish_epoch = Run.finish_epoch

def finish_and_interrupt(*arguments):
    finish_epoch(*arguments)
    raise KeyboardInterrupt

train_model(output_dir="uninterrupted", dropout=0.3, precision="fp16")
try:
    Run.finish_epoch = finish_and_interrupt
    train_model(output_dir="stopped", dropout=0.3, precision="fp16")
except KeyboardInterrupt:
    Run.finish_epoch = finish_epoch
    train_model(resume="stopped", dropout=0.3, precision="fp16")
"""


@pytest.fixture
def config(config):
    # The last update has one sentence, and so none for the second process.
    config = config.copy_with(limit_train=8 * 25 + 1, limit_dev=21, dropout=0)
    write_config(config)
    return config


def run_script(body):
    Path("script.py").write_text(SCRIPT_HEADER + body)
    result = run_python(*TORCHRUN, "script.py", WANDB_MODE="offline")
    assert result.returncode == 0, result.stderr
    return result


def test_equals_single_process(config):
    result = run_script(TRAIN_ONCE)
    counts = [sum(json.loads(Path(f"encoded{rank}").read_text())) for rank in (0, 1)]
    assert sum(counts) == 201 + 21
    assert min(counts) > 50
    assert result.stdout.count("epoch  2/2") == result.stdout.count("Best UAS") == 1
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1

    single_run = train_run(config)
    for actual, expected in zip(read_metrics(Path("two")), read_metrics(single_run), strict=True):
        assert actual == pytest.approx(expected, rel=1e-5)
    weights = torch.load("weights0")
    torch.testing.assert_close(weights, torch.load("weights1"), atol=0, rtol=0)
    checkpoint = load_file(single_run / "checkpoint.safetensors")
    expected = {name: checkpoint[f"weights/scorer.{name}"] for name in weights}
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


def test_resume_in_fp16(config):
    run_script(INTERRUPT_AND_RESUME)
    assert read_metrics(Path("stopped")) == read_metrics(Path("uninterrupted"))


def test_ensemble(config):
    Path("config.yml").write_text(
        config.copy_with(more_encoders=[config.encoder]).model_dump_json()
    )
    result = run_python(*TORCHRUN, ROOT / "main.py")
    assert result.returncode == 0, result.stderr
    (directory,) = Path("runs").iterdir()
    assert result.stdout.count("The ensemble: ") == 1
    assert len(Parser.load(directory).models) == 2

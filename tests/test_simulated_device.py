"""Training and parsing on a simulated second device, which rejects a tensor on the wrong one."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from conftest import (
    DEV,
    ROOT,
    add_synthetic_columns,
    build_tiny_xlmr,
    load_data,
    read_metrics,
    run_python,
    stop_after_one_epoch,
    train_run,
    write_config,
)

from headwise import Config, Parser
from headwise.conllu import read_conllu, write_conllu
from headwise.trees.sentence import COLUMNS

HEADER = """
import json, pathlib
from simulated_device import counts
import main, min_train
from headwise import Parser
"""
COUNT_EPOCHS = """
train_epoch = min_train.train_epoch
def count_epoch(*arguments):
    counts.clear()
    loss = train_epoch(*arguments)
    pathlib.Path("counts.json").write_text(json.dumps(counts))
    return loss
min_train.train_epoch = count_epoch
main.main()
"""
REPEAT_WITH_GRAPHS = """
import sys, simulated_device
simulated_device.BACKEND.random_state = simulated_device.Backend.random_state
sys.argv[-1:] = ["--output_dir=graphs", "--cuda_graphs=true"]
main.main()
"""
COUNT_PARSING = """
parser = Parser.load("run")
parser.parse_text("Warm up.")
counts.clear()
sentences = parser.parse_text(pathlib.Path("in.txt").read_text("utf-8"))
pathlib.Path("counts.json").write_text(json.dumps(counts))
pathlib.Path("out.conllu").write_text("".join(f"{tree}\\n" for tree in sentences), "utf-8")
"""


SCALED_SCORER = """
import itertools, random
from biaffine import BiaffineParsingModel

CALLS = itertools.count()

class Scaled(BiaffineParsingModel):
    def forward(self, x, attention_mask):
        scores = super().forward(x, attention_mask)
        return scores * ({factor}) if self.training else scores
"""


def run_on_device(script, *arguments):
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    result = run_python(
        "-c", HEADER + script, *arguments, PYTHONPATH=paths, CUDA_VISIBLE_DEVICES=""
    )
    assert result.returncode == 0, result.stderr
    return result.stdout, json.loads(Path("counts.json").read_text())


@pytest.fixture
def config(config):
    write_conllu("all.conllu", add_synthetic_columns(load_data("sample").dev))
    return config.copy_with(treebank="all.conllu", context_dim=64, segmenter_epochs=1)


@pytest.mark.parametrize(
    "settings",
    [{"architecture": "biaffine", "finetune_layers": 1}, {"architecture": "disentangled"}],
)
def test_training_batch_copies_nothing(config, settings):
    write_config(config.copy_with(tasks="all", epochs=1, **settings))
    output, counts = run_on_device(COUNT_EPOCHS, "--cuda_device=0")
    assert "Device: sim" in output
    assert "The segmenter took" in output
    assert counts["copies"] == 1  # the epoch's loss


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "disentangled", "tasks": list(COLUMNS), "gradient_accumulation": 2},
        {"architecture": "biaffine", "finetune_layers": 1},
    ],
)
def test_graphs_equal_eager_steps(config, settings):
    write_config(config.copy_with(batchsize=4, precision="bf16", **settings))
    script = COUNT_EPOCHS + REPEAT_WITH_GRAPHS
    output, counts = run_on_device(script, "--cuda_device=0", "--output_dir=eager")
    expected = [row["train_loss"] for row in read_metrics(Path("eager"))]
    losses = [row["train_loss"] for row in read_metrics(Path("graphs"))]
    assert losses == pytest.approx(expected, rel=1e-5)
    assert "cuda_graphs" not in output
    assert counts["replays"] >= 5


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        ("attention_mask.sum().item() ** -0.1", "waits for the GPU"),
        ("1 + (random.random() < 0.01)", "draws random numbers on the CPU"),
        ("1 + next(CALLS) / 10", "a replay differs"),
    ],
)
def test_unreplayable_scorer_runs_eagerly(config, factor, reason):
    Path("mine.py").write_text(SCALED_SCORER.format(factor=factor))
    config = config.copy_with(limit_train=24, batchsize=2, precision="bf16")
    write_config(config.copy_with(architecture="mine.py:Scaled"))
    output, counts = run_on_device(COUNT_EPOCHS, "--cuda_device=0", "--cuda_graphs=true")
    assert output.count("Scaled runs without cuda_graphs") == 1
    assert reason in output
    assert "replays" not in counts


def test_fine_tuned_run_resumes(config, monkeypatch):
    config = config.copy_with(finetune_layers=1, dropout=0)
    expected = read_metrics(train_run(config))
    stop_after_one_epoch(config, monkeypatch)
    run_on_device(COUNT_EPOCHS, "--resume=stopped", "--cuda_device=0")
    loss = read_metrics(Path("stopped"))[-1]["train_loss"]
    assert loss == pytest.approx(expected[-1]["train_loss"], rel=1e-3)


def test_raw_text_equals_cpu(all_tasks_run):
    shutil.copytree(all_tasks_run, "run")
    text = "\n\n".join(tree.text for tree in read_conllu(DEV))
    Path("in.txt").write_text(text, "utf-8")
    run_on_device(COUNT_PARSING)
    expected = Parser.load("run", cuda_device="cpu").parse_text(text)
    assert Path("out.conllu").read_text("utf-8") == "".join(f"{tree}\n" for tree in expected)


def test_raw_text_operation_count(config):
    """The model has the depth of cpu.yml's, and so its operations, but is narrow."""
    shutil.copytree(config.encoder, "encoder")
    build_tiny_xlmr(num_hidden_layers=8, max_position_embeddings=514).save_pretrained("encoder")
    settings = {"encoder": "encoder", "encoder_layers": 8, "context_dim": 64, "mlp_dim": 32}
    settings |= {"treebank": "all.conllu", "epochs": 1, "segmenter_epochs": 1}
    train_run(Config.load(ROOT / "configs/cpu.yml", output_dir="run", **settings))

    trees = random.Random(0).choices(load_data("sample").train, k=3000)
    texts = [f"{number} {tree.text}" for number, tree in enumerate(trees)]  # all distinct
    Path("in.txt").write_text("\n\n".join(texts), "utf-8")
    _, counts = run_on_device(COUNT_PARSING)
    thousands_of_words = sum(map(len, trees)) / 1000
    assert counts["operations"] <= 300 * thousands_of_words
    assert counts["copies"] <= 3 * thousands_of_words

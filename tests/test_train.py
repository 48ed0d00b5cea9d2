import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    evaluate_run,
    load_data,
    read_best_metrics,
    read_metrics,
    run_python,
    train_run,
)
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel

import min_train
from headwise import Config, HeadwiseError, Parser, Sentence
from headwise.architectures import build_model
from headwise.config import BUILT_IN_ARCHITECTURES
from headwise.conllu import write_conllu
from headwise.system.precision import DTYPES
from min_train import compute_rate_factor, train

DEVICES = [
    "cpu",
    pytest.param("0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", BUILT_IN_ARCHITECTURES)
def test_built_in_scorer_learns(architecture, device):
    settings = {"epochs": 3, "batchsize": 8, "limit_train": 200, "mlp_dim": 128}
    config = Config(architecture=architecture, treebank="sample", cuda_device=device, **settings)
    directory = train_run(config)
    rows = read_metrics(directory)
    assert [row["epoch"] for row in rows] == [1, 2, 3]
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]

    metrics = read_best_metrics(directory)
    assert metrics["uas"] > 0.7
    assert metrics["las"] > 0.6
    assert metrics["upos"] > 0.8
    assert Parser.load(directory, cuda_device=device).evaluate(load_data("sample").dev) == metrics


def test_curves_plot_metrics(config, monkeypatch):
    figures = []
    save_figure = Figure.savefig

    def record_figure(figure, *args, **options):
        figures.append(figure)
        save_figure(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    directory = train_run(config)
    rows = read_metrics(directory)
    panels = [("train_loss", 1), ("root_accuracy", 100), ("uas", 100), ("las", 100)]
    for axes, (key, factor) in zip(figures[-1].axes, panels, strict=True):
        (line,) = axes.lines
        assert line.get_xydata().tolist() == [[row["epoch"], factor * row[key]] for row in rows]
    assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(config, device, precision):
    config = config.copy_with(
        architecture="disentangled",
        context_dim=64,
        finetune_layers=1,
        cuda_device=device,
        dropout=0,
    )
    expected_loss = read_metrics(train_run(config))[-1]["train_loss"]
    config.precision = precision
    model = build_model(config)
    dtypes = set()
    model.head_mlp.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    loss = read_metrics(train(config, "sample", model))[-1]["train_loss"]
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert DTYPES[precision] in dtypes
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_gradient_accumulation(config):
    config.dropout, config.limit_train, weights = 0, 37, []  # so the last step is uneven
    for config.batchsize, config.gradient_accumulation in [(16, 1), (4, 4), (4, 1)]:
        model = build_model(config)
        train(config, "sample", model)
        weights.append(nn.utils.parameters_to_vector(model.parameters()))
    torch.testing.assert_close(weights[0], weights[1], atol=1e-4, rtol=0)
    assert (weights[0] - weights[2]).abs().max() > 1e-3


@pytest.mark.parametrize("layers", [1, 2])
def test_fine_tuning(config, layers):
    config = config.copy_with(finetune_layers=layers, encoder_learning_rate=1e-5)
    initial = build_model(config).state_dict()
    directory = train_run(config)
    saved = load_file(directory / "model/model.safetensors")
    distances = {name: (saved[name] - initial[name]).abs().max() for name in saved}
    tuned = [name for name in saved if name.startswith("encoder.tuned.")]
    assert {name.split(".")[2] for name in tuned} == {str(i) for i in range(2 - layers, 2)}
    assert 1e-6 < max(distances[name] for name in tuned) < 2e-4 < distances["head_mlp.0.weight"]
    assert sum(tensor.numel() for tensor in saved.values()) < 10_000  # so no embeddings
    assert evaluate_run(directory) == read_best_metrics(directory)


def test_heads_only_treebank(config):
    trees = [replace(Sentence(s.words), heads=s.heads) for s in load_data("sample").dev]
    write_conllu("heads.conllu", trees)
    rows = read_metrics(train(config, ["heads.conllu"], build_model(config)))
    assert rows[0].keys() == {"epoch", "train_loss", "root_accuracy", "uas", "exact_match"}


def test_warm_run_equals_cold_run(config, monkeypatch):
    expected = read_metrics(train_run(config))
    monkeypatch.setattr("headwise.encoder.feature_store.BertEngine", None)
    assert read_metrics(train_run(config)) == expected


def test_only_subset_is_encoded(config):
    train_run(config)
    (path,) = Path("cache").glob("features/*/*")
    assert len(load_file(path)["lengths"]) == config.limit_train + config.limit_dev


def test_seed_changes_metrics(config):
    assert read_metrics(train_run(config)) != read_metrics(train_run(config.copy_with(seed=1)))


def test_best_epoch_is_saved(config, monkeypatch):
    model = build_model(config)
    uas_values = iter([0.2, 0.6, 0.4])
    weights = []
    evaluate = min_train.evaluate

    def evaluate_with_fixed_uas(*arguments):
        weights.append(model.biaffine.U1.detach().clone())
        return 0.1, next(uas_values), evaluate(*arguments)[2]

    monkeypatch.setattr(min_train, "evaluate", evaluate_with_fixed_uas)
    directory = train(config.copy_with(epochs=3), "sample", model)
    assert torch.equal(load_file(directory / "model/model.safetensors")["biaffine.U1"], weights[1])
    assert torch.equal(model.biaffine.U1, weights[2])


def test_run_is_not_overwritten(config):
    expected = read_metrics(train_run(config.copy_with(output_dir="out")))
    with pytest.raises(HeadwiseError, match="output_dir out is not empty.* --resume out"):
        train_run(config.copy_with(output_dir="out", seed=1))
    assert read_metrics(Path("out")) == expected


def test_out_of_memory_advice(config):
    def finish(scores):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(HeadwiseError, match="Halve batchsize and double gradient_accumulation"):
        train(config, "sample", OwnEncoder(config.encoder, finish))


def test_rate_schedule():
    factors = [compute_rate_factor(update, 100) for update in range(101)]
    assert factors[:5] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert factors[5:] == sorted(factors[5:], reverse=True)
    assert factors[100] == 0
    assert compute_rate_factor(0, 1) == 1


@pytest.mark.parametrize(
    ("name", "batchsize"), [("OneAtATime", 1), ("Batched", 8), ("Labelled", 8)]
)
def test_manual_scorers_train(config, name, batchsize, capsys):
    page = (ROOT / "docs/edge-scorer.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(# mymodel.py.*?)```", page, re.DOTALL)
    Path("mymodel.py").write_text("\n".join(blocks), "utf-8")
    config.architecture, config.batchsize = f"mymodel.py:{name}", batchsize
    rows = read_metrics(train_run(config))
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    assert ("las" in rows[0]) == (name == "Labelled")
    assert not re.search("Warning|Hint", capsys.readouterr().out)


class OwnEncoder(nn.Module):
    def __init__(self, name, finish=lambda scores: scores):
        super().__init__()
        self.xlmr, self.linear = AutoModel.from_pretrained(name), nn.Linear(16, 16)
        self.finish = finish

    def forward(self, x, attention_mask):
        with torch.no_grad():
            states = self.xlmr(x, attention_mask).last_hidden_state
        return self.finish(self.linear(states) @ states.mT)


def test_architecture_as_label(config):
    config.architecture = "my 1st/try: $x^$"
    model = OwnEncoder(config.encoder)
    before = model.linear.weight.clone()
    directory = train(config, "sample", model)
    assert directory.parent == Path("runs") and not torch.equal(model.linear.weight, before)
    assert load_file(directory / "model/model.safetensors").keys() == {
        "linear.weight",
        "linear.bias",
    }


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda s: s[:, 1:], r"shape \(bs, seqlen, seqlen\), here \(1, \d+, \d+\)"),
        (lambda s: (s,), "It returned tuple"),
        (lambda s: s * torch.nan, "loss is NaN"),
        (lambda s: s.detach(), "nothing to train"),
    ],
)
def test_invalid_scores(config, finish, message):
    with pytest.raises(HeadwiseError, match=message):
        train(config, "sample", OwnEncoder(config.encoder, finish))
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["missing", "xlmr"])
def test_invalid_token_states(config, name):
    model = OwnEncoder(config.encoder)
    model.token_states = name
    with pytest.raises(HeadwiseError, match="must name a submodule"):
        train(config, "sample", model)


def test_frozen_model(config):
    with pytest.raises(HeadwiseError, match="nothing to train"):
        train(config, "sample", build_model(config).requires_grad_(False))


def test_encoder_mismatch(config):
    with pytest.raises(HeadwiseError, match="same config"):
        train(config, "sample", build_model(Config()))


@pytest.mark.parametrize("command", [[ROOT / "main.py"], ["-m", "headwise", "train"]])
def test_error_without_traceback(command):
    result = run_python(*command, "--epochs", "many")
    assert result.returncode == 1 and result.stderr.startswith("error: epochs cannot be 'many'")


def test_os_error_without_traceback():
    result = run_python("-m", "headwise", "parse", "run", "x" * 5000)
    assert result.returncode == 1 and result.stderr.startswith("error: ")

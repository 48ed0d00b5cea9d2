"""Resolving `precision` on a CPU, the fallback to fp32, and the rounding of 16-bit shapes."""

import random

import pytest
import torch
from conftest import (
    evaluate_run,
    load_data,
    read_best_metrics,
    read_metrics,
    run_python,
    stop_after_one_epoch,
    train_run,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from biaffine import BiaffineParsingModel
from headwise import Encoder, Parser
from headwise.encoder.batches import MAX_PADDING, group_by_length
from headwise.system.device import round_shape
from headwise.system.precision import autocast, resolve_precision
from min_train import train

CPU = torch.device("cpu")


@pytest.fixture
def set_cpu_bf16(monkeypatch):
    """Mock the CPU's capability. PyTorch can compute in bf16 without it, only more slowly."""

    def set_capability(has_bf16):
        capabilities = dict(torch.cpu.get_capabilities()) | {"avx512_bf16": has_bf16}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)

    return set_capability


@pytest.mark.parametrize(
    ("has_bf16", "name", "options", "expected"),
    [
        (True, "auto", {}, ("bf16", torch.bfloat16, torch.bfloat16)),
        (False, "auto", {}, ("fp32", torch.float32, torch.float32)),
        (True, "fp32", {}, ("fp32", torch.float32, torch.float32)),
        (True, "int8", {}, ("int8", torch.bfloat16, torch.bfloat16)),
        (True, "fp16", {}, ("fp16", torch.float16, torch.float32)),
        (True, "auto", {"batchsize": 1}, ("bf16", torch.float32, torch.bfloat16)),
        (False, "fp16", {"from_saved_model": True}, ("fp32", torch.float32, torch.float32)),
    ],
)
def test_resolve_precision(set_cpu_bf16, has_bf16, name, options, expected):
    set_cpu_bf16(has_bf16)
    assert resolve_precision(name, CPU, **options) == expected


def test_bf16_run_reproduces_uas(config, set_cpu_bf16):
    set_cpu_bf16(True)
    directory = train_run(config.copy_with(precision="auto"))
    assert Parser.load(directory, cuda_device="cpu").models[0].dtype == torch.bfloat16
    assert evaluate_run(directory)["uas"] == read_best_metrics(directory)["uas"]


@pytest.mark.parametrize("precision", ["auto", "bf16"])
def test_bf16_run_loads_in_fp32_on_other_cpu(config, set_cpu_bf16, precision):
    set_cpu_bf16(True)
    directory = train_run(config.copy_with(precision=precision))
    set_cpu_bf16(False)
    assert Parser.load(directory, cuda_device="cpu").models[0].dtype == torch.float32


@pytest.mark.parametrize("starts_in_bf16", [True, False])
def test_resume_on_other_cpu(config, set_cpu_bf16, monkeypatch, starts_in_bf16):
    config.precision = "auto"
    set_cpu_bf16(starts_in_bf16)
    expected = read_metrics(train_run(config))
    stop_after_one_epoch(config, monkeypatch)
    set_cpu_bf16(not starts_in_bf16)
    resumed = read_metrics(train_run(config.copy_with(resume="stopped")))
    assert resumed[0] == expected[0]
    assert resumed[1]["train_loss"] != expected[1]["train_loss"]
    assert resumed[1]["train_loss"] == pytest.approx(expected[1]["train_loss"], rel=0.02)


def test_batchsize_1_is_never_padded(config, set_cpu_bf16):
    set_cpu_bf16(True)
    directory = train_run(config.copy_with(precision="auto", batchsize=1))
    (model,) = Parser.load(directory, cuda_device="cpu").models
    assert model.dtype == torch.float32
    for example in model.examples(load_data("sample").dev):
        assert model.batch([example]).attention_mask.all()


def test_mixed_precision_ensemble(config, set_cpu_bf16):
    set_cpu_bf16(True)
    runs = [train_run(config.copy_with(precision=precision)) for precision in ("auto", "fp32")]
    gold = load_data("sample").dev
    parser = Parser.load(*runs, cuda_device="cpu")
    expected = Parser.load(*runs, cuda_device="cpu", precision="fp32").evaluate(gold)
    assert [model.dtype for model in parser.models] == [torch.bfloat16, torch.float32]
    assert parser.evaluate(gold)["uas"] == pytest.approx(expected["uas"], abs=0.02)


class WithNumpy(BiaffineParsingModel):
    def forward(self, x, attention_mask):
        scores = super().forward(x, attention_mask)
        return scores + 0 * float(scores.detach().numpy().max())  # NumPy has no bf16


class WithBilinear(BiaffineParsingModel):
    def __init__(self, config):
        super().__init__(config)
        self.bilinear = nn.Bilinear(16, config.mlp_dim, 1)

    def forward(self, x, attention_mask):
        states = self.encoder(x, attention_mask)
        prior = self.bilinear(states, self.head_mlp(states))
        return super().forward(x, attention_mask) + prior


class WithTransformer(BiaffineParsingModel):
    def __init__(self, config):
        super().__init__(config)
        self.context = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, batch_first=True), 1)
        self.lstm = nn.LSTM(16, 16, batch_first=True)

    def forward(self, x, attention_mask):
        states = self.encoder(x, attention_mask)
        states = self.context(states, src_key_padding_mask=attention_mask == 0)
        states, _ = self.lstm(states)
        return self.biaffine(self.head_mlp(states), self.dep_mlp(states))


class WithPacking(BiaffineParsingModel):
    """Unpacking gives the length of the longest sentence, whatever the batch's was."""

    def forward(self, x, attention_mask):
        states = self.encoder(x, attention_mask)
        packed = pack_padded_sequence(states, attention_mask.sum(1), True, enforce_sorted=False)
        states, _ = pad_packed_sequence(packed, batch_first=True)
        return self.biaffine(self.head_mlp(states), self.dep_mlp(states))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("model_class", "expected_dtype"),
    [
        (BiaffineParsingModel, torch.bfloat16),
        (WithNumpy, torch.float32),
        (WithBilinear, torch.float32),
        (WithTransformer, torch.float32),
        (WithPacking, torch.float32),
    ],
)
def test_fallback_to_fp32(config, set_cpu_bf16, capsys, model_class, expected_dtype):
    set_cpu_bf16(True)
    config.precision = "auto"
    model = model_class(config)
    dtypes = []
    model.dep_mlp.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    directory = train(config, "sample", model.train())
    training_dtypes = dtypes[-10:-2]  # the last two calls are the probe, which is in fp32
    assert expected_dtype in training_dtypes
    assert (torch.bfloat16 in training_dtypes) == (expected_dtype == torch.bfloat16)
    assert ("runs in fp32" in capsys.readouterr().out) == (expected_dtype == torch.float32)
    uas = evaluate_run(directory, model=model_class(config))["uas"]
    assert uas == pytest.approx(read_best_metrics(directory)["uas"], abs=0.02)


def test_long_sentence_in_bf16(config):
    encoder = Encoder(config.copy_with(precision="bf16"))
    x = torch.arange(5, 105)[None]
    with autocast(torch.bfloat16, CPU):
        states = encoder(x, torch.ones_like(x))
    torch.testing.assert_close(states, encoder(x, torch.ones_like(x)).bfloat16())


def test_round_shape():
    sizes = range(1, 4001)
    rounded_sizes = [round_shape(size, torch.bfloat16, CPU) for size in sizes]
    for size, rounded in zip(sizes, rounded_sizes, strict=True):
        assert size <= rounded < max(size + 4, 1.25 * size)
    assert len(set(rounded_sizes)) < 50
    assert [round_shape(size, torch.float32, CPU) for size in sizes] == list(sizes)


def test_rounded_shapes_preserve_scores(trained_runs, monkeypatch):
    gold = load_data("sample").dev
    expected_trees = list(Parser.load(trained_runs[0], cuda_device="cpu").predict_trees(gold))
    for module in ("batches", "bert_engine"):
        monkeypatch.setattr(f"headwise.encoder.{module}.round_shape", lambda size, *_: size + 5)
    trees = list(Parser.load(trained_runs[0], cuda_device="cpu").predict_trees(gold))
    assert trees == expected_trees
    for tree, expected in zip(trees, expected_trees, strict=True):
        assert tree.scores == pytest.approx(expected.scores, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_batch_padding_is_bounded(seed):
    rng = random.Random(seed)
    lengths = [3 + int(rng.expovariate(1 / 30)) for _ in range(300)]
    groups = group_by_length(lengths, 32, CPU)
    assert sorted(i for group in groups for i in group) == list(range(300))
    for group in groups:
        sizes = [lengths[i] for i in group]
        assert len(sizes) * max(sizes) - sum(sizes) <= MAX_PADDING


MANY_SHAPES = """
import sys, torch
from headwise import Parser
Parser.load(sys.argv[1], cuda_device="cpu")
weight = torch.ones(64, 64, dtype=torch.bfloat16)
for rows in [*range(100, 500), 100]:
    torch.ones(rows, 64, dtype=torch.bfloat16) @ weight
"""


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs bf16")
def test_kernel_cache_is_bounded(trained_runs):
    """oneDNN logs each compilation. The first shape's kernel is evicted, and compiled again."""
    unset = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": None, "LRU_CACHE_CAPACITY": None}
    result = run_python(
        "-c", MANY_SHAPES, trained_runs[0], ONEDNN_VERBOSE="profile_create", **unset
    )
    of_first_shape = [line for line in result.stdout.splitlines() if ",100x64:" in line]
    assert sum("cache_miss" in line for line in of_first_shape) == 2

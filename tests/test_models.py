import itertools
from pathlib import Path

import pytest
import torch

from biaffine import Biaffine
from disentangled import MAX_BUCKET, PositionTerms, compute_distance_buckets
from headwise import Config, HeadwiseError
from headwise.architectures import build_model
from headwise.config import BUILT_IN_ARCHITECTURES


def test_biaffine_formula():
    torch.manual_seed(0)
    layer, H_head, H_dep = Biaffine(5), torch.randn(2, 4, 5), torch.randn(2, 4, 5)
    assert layer(H_head, H_dep).isfinite().all()
    U1, u2 = layer.U1.data.normal_(), layer.u2.data.normal_()
    scores = layer(H_head, H_dep)
    for b, i, j in itertools.product(range(2), range(4), range(4)):
        expected = H_head[b, i] @ U1 @ H_dep[b, j] + H_head[b, i] @ u2
        torch.testing.assert_close(scores[b, i, j], expected)


def test_position_terms_formula():
    torch.manual_seed(0)
    layer, q, k = PositionTerms(5), torch.randn(2, 7, 5), torch.randn(2, 7, 5)
    K, Q = layer.K.data.normal_(), layer.Q.data.normal_()
    scores = layer(q, k, compute_distance_buckets(7, q.device))
    for b, i, j in itertools.product(range(2), range(7), range(7)):
        expected = q[b, i] @ K[:, MAX_BUCKET + j - i] + k[b, j] @ Q[:, MAX_BUCKET + i - j]
        torch.testing.assert_close(scores[b, i, j], expected)


def test_distance_buckets():
    buckets = compute_distance_buckets(600, torch.device("cpu")) - MAX_BUCKET
    assert torch.equal(buckets, -buckets.T) and buckets[0, :9].tolist() == list(range(9))
    assert buckets[0].unique_consecutive().tolist() == list(range(MAX_BUCKET + 1))


@pytest.mark.parametrize(
    ("architecture", "mlp_count"), [("mlp", 1), ("biaffine", 2), ("disentangled", 2)]
)
def test_mlp_layers(config, architecture, mlp_count):
    def count_parameters(mlp_layers):
        model = build_model(config.copy_with(architecture=architecture, mlp_layers=mlp_layers))
        return sum(parameter.numel() for parameter in model.parameters())

    assert count_parameters(3) - count_parameters(1) == mlp_count * 2 * (32 * 32 + 32)


def test_biaffine_shape_error():
    with pytest.raises(AssertionError, match=r"\(bs, seqlen, 5\)"):
        Biaffine(5)(torch.zeros(4, 5), torch.zeros(4, 5))


@pytest.mark.parametrize("architecture", BUILT_IN_ARCHITECTURES)
def test_padding_does_not_change_scores(config, architecture):
    model = build_model(config.copy_with(architecture=architecture, context_dim=64)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    x = torch.tensor([[0, 581, 10269, 7, 5, 2], [0, 2673, 38, 2, 1, 1]])
    batched_scores = model(x, (x != 1).long())
    single_scores = model(x[1:, :4], torch.ones(1, 4))
    assert batched_scores.shape == (2, 6, 6)
    assert single_scores.std() > 0.1
    torch.testing.assert_close(batched_scores[1, :4, :4], single_scores[0], atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "arguments", ["self", "self, config", "self, anything", "self, x=1, cfg=None"]
)
def test_constructor_signatures(arguments):
    Path("mine").mkdir()
    Path("mine/sizes.py").write_text("WIDTH = 7")
    Path("mine/biaffine.py").write_text(
        "import torch, sizes\nclass Mine(torch.nn.Linear):\n"
        f"    def __init__({arguments}): super().__init__(sizes.WIDTH, 1)"
    )
    assert build_model(Config(architecture="mine/biaffine.py:Mine")).in_features == 7


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ("biafine", "Did you mean biaffine"),
        ("my-baseline", "To name a run, set run_name"),
        ("mine.py", "such as mymodel.py:MyModel"),
        ("other.py:Plain", "other.py, which does not exist"),
        ("mine.py:Plane", "no class 'Plane'. Did you mean Plain"),
        ("mine.py:Plain", "must be a torch.nn.Module"),
        ("mine.py:Linear", "requires the argument in_features"),
    ],
)
def test_invalid_architecture_message(architecture, message):
    Path("mine.py").write_text("from torch.nn import Linear\nclass Plain: pass")
    with pytest.raises(HeadwiseError, match=message):
        build_model(Config(architecture=architecture))


@pytest.mark.parametrize(("sentences", "is_nonzero"), [(12_000, False), (200, True)])
def test_biaffine_initialization(config, sentences, is_nonzero):
    model = build_model(config)
    model.before_training(sentences=sentences, epochs=10)
    assert model.biaffine.U1.any() == is_nonzero


def test_biaffine_keeps_trained_weights(config):
    model = build_model(config)
    expected = model.biaffine.U1.data.normal_().clone()
    model.before_training(sentences=200, epochs=10)
    assert torch.equal(model.biaffine.U1, expected)

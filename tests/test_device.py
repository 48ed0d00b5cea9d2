import random

import pytest
import torch
from conftest import DEV, add_synthetic_columns, build_parser_model

from headwise import Encoder, HeadwiseError
from headwise.architectures import build_model
from headwise.config import BUILT_IN_ARCHITECTURES, TASKS
from headwise.conllu import read_conllu
from headwise.encoder.batches import pad_ids, unpad_ids
from headwise.encoder.bert_engine import BertEngine
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.model.columns import ColumnHeads
from headwise.model.vocabulary import LabelVocabulary
from headwise.system.device import (
    describe_device,
    halve_on_memory_error,
    resolve_device,
    translate_memory_errors,
)
from headwise.system.precision import resolve_precision


@pytest.fixture
def two_gpus(monkeypatch):
    """Mock two GPUs. Return a list that receives the arguments of set_device."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["T4", "A100"].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: [(7, 5), (8, 0)][d.index])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    selected_devices = []
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    return selected_devices


@pytest.mark.parametrize(("cuda_device", "expected"), [("1", "cuda:1"), ("cpu", "cpu")])
def test_resolve_device(two_gpus, cuda_device, expected):
    assert resolve_device(cuda_device) == torch.device(expected)


def test_encoder_does_not_switch_gpu(two_gpus, config):
    Encoder(config.copy_with(cuda_device="1"))
    assert two_gpus == []


def test_missing_gpu_error(two_gpus):
    with pytest.raises(HeadwiseError, match=r"0 \(T4\), 1 \(A100\)"):
        resolve_device("2")


@pytest.mark.parametrize(("other", "expected"), [(None, "cpu"), (torch.device("mps"), "mps")])
def test_fallback_device(monkeypatch, other, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: other)
    assert resolve_device("3").type == expected
    monkeypatch.setattr("shutil.which", lambda program: None)
    assert describe_device(resolve_device("3"), "3") == f"{expected} (CUDA is not available)"


def test_unsupported_gpu_advice(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(HeadwiseError, match=r"no kernels for the T4.*pip install.*2\.14.*cu126$"):
        resolve_device("0")


def test_old_driver_advice(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "built for CUDA 13.0" in describe_device(torch.device("cpu"), "0")


@pytest.mark.parametrize(("cuda_device", "expected"), [("0", "fp32"), ("1", "bf16")])
def test_auto_precision_on_gpu(two_gpus, cuda_device, expected):
    assert resolve_precision("auto", resolve_device(cuda_device)).name == expected


def test_mps_memory_error():
    expect_error = pytest.raises(HeadwiseError, match="out of memory. Advice")
    with expect_error, translate_memory_errors("Advice."):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")


def test_mps_rejects_unsafe_fp16(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.12.1"))
    with pytest.raises(HeadwiseError, match="cannot be fp16"):
        resolve_precision("fp16", torch.device("mps"))


@pytest.mark.parametrize("architecture", BUILT_IN_ARCHITECTURES)
def test_step_stays_on_device(config, monkeypatch, architecture):
    """The meta device rejects CPU tensors, as a GPU does, and also any read of a value."""
    config = config.copy_with(architecture=architecture, context_dim=64)
    trees = add_synthetic_columns(read_conllu(DEV)[:8])
    parser = build_parser_model(build_model(config), config.encoder, "meta")
    width = 64 if architecture == "disentangled" else 16
    parser.columns = ColumnHeads(LabelVocabulary.from_trees(trees, TASKS, width), 0.1).to("meta")
    examples = parser.examples(trees)

    autocast = torch.autocast  # the meta device does not support it
    monkeypatch.setattr(torch, "autocast", lambda *_, enabled: autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    sequences = [example.ids for example in examples]
    features = {ids: torch.zeros(len(ids), 16, device="meta") for ids in sequences}
    parser.feature_stores[0].preloaded = features

    batch = parser.batch(examples)
    output = parser(batch)
    (output.edges.sum() + parser.compute_column_loss(batch, output)).backward()
    assert {p.grad.device.type for p in parser.parameters()} == {"meta"}


def test_padded_attention_equals_unpadded(tiny_encoder):
    engine = BertEngine(PretrainedCheckpoint(tiny_encoder), 2, torch.float32, torch.device("cpu"))
    rng = random.Random(0)
    sequences = [tuple(rng.choices(range(5, 1000), k=rng.randint(3, 20))) for _ in range(30)]
    expected = engine(sequences)
    engine.get_group_key = int.bit_length  # as on a GPU
    torch.testing.assert_close(engine(sequences), expected)


def test_modified_ids_are_read_again():
    x, mask = pad_ids([(0, 5, 2)], 1, torch.device("meta"))
    assert unpad_ids(x, mask) == [(0, 5, 2)]
    x[0, 1] = 3  # as word dropout does
    with pytest.raises(NotImplementedError, match="meta tensor"):
        unpad_ids(x, mask)


def test_batch_is_halved_until_it_fits():
    def process_batch(batch):
        if sum(batch) > 10:
            raise torch.OutOfMemoryError
        return [-item for item in batch]

    assert halve_on_memory_error(process_batch, [1, 9, 4, 7, 2]) == [-1, -9, -4, -7, -2]
    with pytest.raises(torch.OutOfMemoryError):
        halve_on_memory_error(process_batch, [1, 11])

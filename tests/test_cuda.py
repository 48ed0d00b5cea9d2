"""Each feature on a real GPU. These need no trained encoder, and skip without a GPU."""

from pathlib import Path

import pytest
import torch
from conftest import (
    DEV,
    ROOT,
    get_basic_columns,
    load_data,
    read_best_metrics,
    read_metrics,
    stop_after_one_epoch,
    train_run,
    write_config,
)

from headwise import Config, Parser
from headwise.config import BUILT_IN_ARCHITECTURES
from headwise.conllu import read_conllu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def config(config):
    return config.copy_with(cuda_device="0", precision="auto", context_dim=64, learning_rate=0.01)


@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
@pytest.mark.parametrize("architecture", BUILT_IN_ARCHITECTURES)
def test_load_cuda_run_on_cpu(config, architecture, precision):
    directory = train_run(config.copy_with(architecture=architecture, precision=precision))
    rows = read_metrics(directory)
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    dev = load_data("sample", limit_dev=20).dev
    on_gpu = Parser.load(directory).evaluate(dev)  # its batches are larger, so rounding differs
    assert on_gpu["uas"] == pytest.approx(read_best_metrics(directory)["uas"], abs=0.02)
    on_cpu = Parser.load(directory, cuda_device="cpu").evaluate(dev)
    assert on_cpu["uas"] == pytest.approx(read_best_metrics(directory)["uas"], abs=0.05)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize(
    "settings",
    [{"architecture": "disentangled", "gradient_accumulation": 2}, {"finetune_layers": 1}],
)
def test_graphs_equal_eager_steps(config, capsys, precision, settings):
    config = config.copy_with(precision=precision, batchsize=4, learning_rate=1e-3, **settings)
    expected = read_metrics(train_run(config))
    rows = read_metrics(train_run(config.copy_with(cuda_graphs=True)))
    assert "cuda_graphs" not in capsys.readouterr().out
    assert rows[-1]["train_loss"] == pytest.approx(expected[-1]["train_loss"], rel=0.02)


def test_load_cpu_run_on_cuda(all_tasks_run):
    text = " ".join(sentence.text for sentence in read_conllu(DEV))
    on_gpu = Parser.load(all_tasks_run).parse_text(text)
    on_cpu = Parser.load(all_tasks_run, cuda_device="cpu").parse_text(text)
    assert get_basic_columns(on_gpu) == get_basic_columns(on_cpu)
    assert on_gpu[0].confidence == pytest.approx(on_cpu[0].confidence, abs=0.01)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("device", ["0", "cpu"])
def test_resume_fine_tuned_run(config, monkeypatch, device, precision):
    config = config.copy_with(finetune_layers=1, dropout=0, precision=precision)
    uninterrupted = read_metrics(train_run(config))
    stop_after_one_epoch(config, monkeypatch)
    resumed = read_metrics(train_run(config.copy_with(resume=Path("stopped"), cuda_device=device)))
    assert resumed[-1]["train_loss"] == pytest.approx(uninterrupted[-1]["train_loss"], rel=0.02)


@pytest.mark.parametrize("precision", ["auto", "fp16", "int8"])
def test_raw_text_pipeline(config, run_cli, precision):
    if precision == "int8":
        pytest.importorskip("ctranslate2")
    config = Config.load(ROOT / "configs/cpu.yml", **config.model_dump(exclude={"tasks"}))
    directory = train_run(
        config.copy_with(architecture="disentangled", precision=precision, limit_train=400)
    )
    Path("text.txt").write_text("The dog barked at the postman.")
    assert "\n2\tdog\t" in run_cli("parse", directory, "--raw", "--confidence", "text.txt")
    assert "LAS" in run_cli("evaluate", directory, DEV, "--raw")
    run_cli("report", directory, DEV, "-o", "report.html")
    assert "<svg" in Path("report.html").read_text()


def test_self_training(config, run_cli):
    config = config.copy_with(teachers=2, student_epochs=1, min_confidence=0.1)
    write_config(config)
    run_cli("self-train", DEV, "--output_dir=out")
    ensemble = Parser.load("out/student", "out/teacher-1-0")
    (tree,) = ensemble.parse([["word"] * 100])  # more than the encoder takes at once
    assert tree.heads.count(0) == 1


@pytest.mark.parametrize("architecture", BUILT_IN_ARCHITECTURES)
def test_built_in_scorers_pass_checks(run_cli, architecture):
    report = run_cli("check", architecture, "--encoder_layers=0")
    assert "ok     fit" in report and "FAULT" not in report

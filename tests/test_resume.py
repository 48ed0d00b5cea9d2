import errno
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    SAMPLE,
    CommandFailed,
    build_tiny_xlmr,
    load_data,
    read_metrics,
    read_model_metadata,
    run_python,
    stop_after_one_epoch,
    train_run,
    write_config,
)
from safetensors import safe_open

from headwise import HeadwiseError, Parser
from headwise.cli.flags import read_config
from headwise.system.errors import format_command
from headwise.training.directories import lock_directory

# Draws on every generator that a student's model might.
NOISY_SCORER = """
import random, numpy, biaffine
class Noisy(biaffine.BiaffineParsingModel):
    def forward(self, *inputs):
        noise = random.random() * numpy.random.rand()
        return super().forward(*inputs) * (1 + noise if self.training else 1)
"""
# Forks a run for each kill_index: in the midst of encoding, or with a file half written.
KILL_SCRIPT = """
import itertools, os, pathlib, signal
from headwise import Config
from headwise.architectures import build_model
from headwise.encoder import feature_store, pretrained, tokenizer
from min_train import train

def replace(temporary_path, target):
    if ("features" not in str(target) or next(encoded) == 2) and next(rename_indices) == kill_index:
        if temporary_path.is_file():
            os.truncate(temporary_path, 5)
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace(temporary_path, target)

tokenizer.SubwordTokenizer(pretrained.PretrainedCheckpoint(Config.load().encoder))
feature_store.SUBWORDS_PER_FILE = 200
pathlib.Path.replace = replace
rename_indices = itertools.count()
encoded = itertools.count()
for kill_index in [99, 1, 3, 4, 5, 8, 10]:
    if os.fork() == 0:
        os.environ["HEADWISE_CACHE"] = f"cache{kill_index}"
        config = Config.load(output_dir=f"killed/{kill_index}")
        train(config, "sample", build_model(config))
        os._exit(0)
    assert os.wait()[1] == (0 if kill_index == 99 else signal.SIGKILL)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_resume_after_kill(config, run_cli, monkeypatch):
    Path("noisy.py").write_text(NOISY_SCORER)
    config.architecture, config.finetune_layers = "noisy.py:Noisy", 1
    config.learning_rate = 0.02
    write_config(config)
    result = run_python("-c", KILL_SCRIPT)
    assert result.returncode == 0, result.stderr
    Path("config.yml").write_text("epochs: 7")  # which a resumed run ignores

    uninterrupted = Path("killed/99")
    monkeypatch.setattr("headwise.encoder.feature_store.SUBWORDS_PER_FILE", 200)
    for directory in Path("killed").iterdir():
        monkeypatch.setenv("HEADWISE_CACHE", f"cache{directory.name}")
        if int(directory.name) > 3:  # once it has had a model, it has a whole one
            scores = Parser.load(directory, trust_code=True).evaluate(
                load_data("sample", 1, 20).dev
            )
            assert scores["las"] in [row["las"] for row in read_metrics(uninterrupted)]
        run_cli("train", "--resume", directory)
        assert read_metrics(directory) == read_metrics(uninterrupted)
        for file in ("model/model.safetensors", "model/columns.safetensors", "curves.png"):
            assert (directory / file).read_bytes() == (uninterrupted / file).read_bytes()
        assert not list(directory.rglob("*.tmp"))


def test_resume_after_ctrl_c(config):
    Path("impatient.py").write_text(
        "import biaffine, os, pathlib, signal\n"
        "class Model(biaffine.BiaffineParsingModel):\n"
        "    def train(self, mode=True):\n"
        "        if mode and 'STOP' in os.environ and pathlib.Path('a run/curves.png').exists():\n"
        "            signal.default_int_handler(signal.SIGINT, None)\n"
        "        return super().train(mode)\n"
    )
    config.architecture, config.output_dir = "impatient.py:Model", Path("a run")
    write_config(config)
    stopped = run_python(ROOT / "main.py", STOP=1, WANDB_MODE="offline")
    command = shlex.split(stopped.stderr.split("To resume: ")[1])
    assert stopped.returncode == 130
    assert command == [sys.executable, str(ROOT / "main.py"), "--resume", "a run"]

    result = run_python(*command[1:], WANDB_MODE="offline")
    assert (
        result.stderr == "" and "epoch  2/2" in result.stdout and "epoch  1/2" not in result.stdout
    )
    first, second = Path("wandb").glob("offline-run-*/run-*.wandb")
    assert first.name == second.name


def resume_run(*flags):
    return train_run(read_config(["--resume=stopped", *flags]))


def test_resume_with_accumulation(config, monkeypatch):
    config.dropout = 0
    expected = read_metrics(train_run(config))
    stop_after_one_epoch(config, monkeypatch)
    rows = read_metrics(resume_run("--batchsize=4", "--gradient_accumulation=2"))
    assert rows[1]["train_loss"] == pytest.approx(expected[1]["train_loss"], rel=1e-5)


def test_resume_rejects_changed_data(config, monkeypatch):
    config.treebank = shutil.copytree(SAMPLE, "ud")
    stop_after_one_epoch(config, monkeypatch)
    path = Path("ud/en_sample-ud-dev.conllu")
    path.write_bytes(path.read_bytes().replace(b"\tthe\t", b"\ta\t"))
    with pytest.raises(HeadwiseError, match="its data or encoder changed"):
        resume_run()


def test_resume_rejects_changed_encoder(config, monkeypatch):
    config.encoder = shutil.copytree(config.encoder, "encoder")
    stop_after_one_epoch(config, monkeypatch)
    build_tiny_xlmr(seed=1).save_pretrained("encoder")
    with pytest.raises(HeadwiseError, match="its data or encoder changed"):
        resume_run()


def test_corrupt_checkpoint(config, monkeypatch):
    stop_after_one_epoch(config, monkeypatch)
    path = Path("stopped/checkpoint.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(HeadwiseError, match="is corrupt"):
        resume_run()
    assert len(read_metrics(Path("stopped"))) == 1


@pytest.mark.parametrize("other_files", [[], ["metrics.jsonl"]])
def test_missing_checkpoint_preserves_model(config, monkeypatch, other_files):
    stop_after_one_epoch(config, monkeypatch)
    for name in ["checkpoint.safetensors", *other_files]:
        Path("stopped", name).unlink()
    expected = read_model_metadata("stopped")
    with pytest.raises(HeadwiseError, match="it has no checkpoint"):
        resume_run()
    assert read_model_metadata("stopped") == expected


def test_checkpoint_keys(trained_runs):
    """This format is released, so a change here needs a migration."""
    with safe_open(trained_runs[1] / "checkpoint.safetensors", "pt") as file:
        metadata = json.loads(file.metadata()["about"])
        names = set(file.keys())
    assert " ".join(metadata) == (
        "format rows fingerprint settings space_before_words pretrained schedule scaler "
        "scorer_probe"
    )
    assert {"random", "weights/scorer.mlp.0.weight", "weights/columns.edges.distance"} < names
    assert "optimizer/scorer.mlp.0.weight/exp_avg" in names


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--epochs=5", "epochs=5: it was started with epochs=2"),
        ("--batchsize=4", "batchsize=4: it was started with batchsize=8"),
        ("--config=other.yml", "epochs=9: it was started with epochs=2"),
        ("--output_dir=elsewhere", "output_dir cannot be elsewhere"),
    ],
)
def test_resume_rejects_changed_flag(config, monkeypatch, flag, message):
    stop_after_one_epoch(config, monkeypatch)
    Path("other.yml").write_text("epochs: 9")
    with pytest.raises(HeadwiseError, match=message):
        resume_run(flag)


def test_resume_rejects_edited_config(config, monkeypatch):
    stop_after_one_epoch(config, monkeypatch)
    path = Path("stopped/config.yml")
    path.write_text(path.read_text().replace("\nlearning_rate: 0.002", "\nlearning_rate: 0.5"))
    with pytest.raises(HeadwiseError, match="learning_rate=0.5: .* learning_rate=0.002"):
        resume_run()


def test_resume_key_in_config_file(config, monkeypatch, run_cli):
    stop_after_one_epoch(config, monkeypatch)
    Path("config.yml").write_text("resume: stopped")
    run_cli("train")
    assert read_metrics(Path("stopped")) == read_metrics(train_run(config))


def test_resume_with_moved_encoder(config, monkeypatch):
    config.encoder = shutil.copytree(config.encoder, "encoder")
    config.init_from = train_run(config)
    uninterrupted = train_run(config)
    stop_after_one_epoch(config, monkeypatch)
    shutil.rmtree(config.init_from)
    shutil.move("encoder", "moved")
    assert read_metrics(
        train_run(read_config(["--resume=stopped", "--encoder=moved"]))
    ) == read_metrics(uninterrupted)


def test_directory_is_locked(config, monkeypatch):
    stop_after_one_epoch(config, monkeypatch)
    with lock_directory(Path("stopped")):
        result = run_python(ROOT / "main.py", "--resume", "stopped")
    assert result.stderr == "error: stopped is being trained by another process.\n"


def test_resume_after_full_disk(config, monkeypatch, run_cli):
    write_config(config)
    write = Path.write_bytes

    def write_to_full_disk(path, data):
        if path.parent == Path("run").absolute() and Path("run/curves.png").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    message = "cannot write run/checkpoint.safetensors: No space.*\nTo resume: .* --resume run"
    with monkeypatch.context() as patch, pytest.raises(CommandFailed, match=message):
        patch.setattr(Path, "write_bytes", write_to_full_disk)
        run_cli("train", "--output_dir", "run")
    run_cli("train", "--resume", "run")
    assert read_metrics(Path("run")) == read_metrics(train_run(config))


def test_locked_curves_file(config, monkeypatch, capsys):
    def replace(temporary_path, target):
        if target.name == "curves.png":
            raise PermissionError(errno.EACCES, "Access is denied")
        os.replace(temporary_path, target)  # noqa: PTH105

    monkeypatch.setattr(Path, "replace", replace)
    assert (
        len(read_metrics(train_run(config))) == 2
        and "curves.png: Access is" in capsys.readouterr().out
    )


def test_windows_quoting(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert (
        format_command("--resume", r"runs\a b", r"runs\c", "d&e")
        == r'--resume "runs\a b" runs\c "d&e"'
    )

"""A student's class: its arguments, its run, and what is said about its mistakes."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from conftest import (
    DEV,
    ROOT,
    UD,
    CommandFailed,
    evaluate_run,
    load_data,
    needs_ud,
    read_best_metrics,
    read_metrics,
    run_python,
    stop_after_one_epoch,
    train_run,
)
from safetensors.torch import load_file

from biaffine import BiaffineParsingModel
from headwise import Config, HeadwiseError, Parser
from headwise.architectures import build_model, find_factory
from headwise.config import BUILT_IN_ARCHITECTURES
from headwise.layers import ACTIVATIONS
from min_train import train

# As the course's sheet asks for it.
SHEET = """
import torch
from torch import nn
from transformers import AutoModel

class Sheet(nn.Module):
    def __init__(self, mlp_dim=500, head_dropout=0.1, frozen=True):
        super().__init__()
        self.xlmr = AutoModel.from_pretrained(ENCODER).requires_grad_(not frozen)
        self.head = nn.Sequential(nn.Linear(16, mlp_dim), nn.ReLU(), nn.Dropout(head_dropout))
        self.dep = nn.Sequential(nn.Linear(16, mlp_dim), nn.ReLU())
        self.U1 = nn.Parameter(torch.eye(mlp_dim) * 0.1)
        self.u2 = nn.Parameter(torch.zeros(mlp_dim))

    def forward(self, x, attention_mask):
        states = self.xlmr(x, attention_mask).last_hidden_state
        H, D = self.head(states), self.dep(states)
        scores = H @ self.U1 @ D.transpose(1, 2) + (H @ self.u2)[:, :, None]
        return scores
"""
U2 = "self.u2 = nn.Parameter(torch.zeros(mlp_dim))"
ONE_AT_A_TIME = (
    "H, D = self.head(states), self.dep(states)",
    "H, D = self.head(states[:1]), self.dep(states[:1])",
)
TANH = ("nn.ReLU", "nn.Tanh")
MISTAKES = {  # each one's edit, and the check that finds it
    "shape": (("return scores", "return scores[:, 1:]"), "shape"),
    "batch size 1": (ONE_AT_A_TIME, "shape: .*set batchsize to 1"),
    "view": (("D.transpose(1, 2)", "D.reshape(len(x), -1, x.shape[1])"), "independence"),
    "no mask": (("(x, attention_mask).last", "(x).last"), "independence"),
    "batch mean": (("self.head(states)", "self.head(states - states.mean(0))"), "independence"),
    "random": (("return scores", "return nn.functional.dropout(scores)"), "independence"),
    "plain": ((U2, "self.u2 = torch.randn(mlp_dim)"), "tensors: u2 is neither"),
    "plain zeros": ((U2, "self.u2 = torch.zeros(mlp_dim)"), "tensors: u2 is neither"),
    "leaf": ((U2, "self.u2 = torch.zeros(mlp_dim, requires_grad=True)"), "tensors"),
    "scaled": ((U2, U2 + " * 0.1"), "tensors"),
    "layer in forward": (("self.dep(states)", "self.dep(nn.Linear(16, 16)(states))"), "tensors"),
    "unused": ((" + (H @ self.u2)[:, :, None]", ""), "gradients: no gradient reaches u2"),
    "empty": ((U2, "self.u2 = nn.Parameter(torch.empty(mlp_dim))"), "initial weights: u2"),
    "Tensor": ((U2, "self.u2 = nn.Parameter(torch.Tensor(mlp_dim))"), "initial weights: u2"),
    "huge": (("* 0.1", "* 1e9"), "initial weights: the scores reach"),
    "huge negative": (("* 0.1", "* -1e9"), "initial weights: the scores reach -"),
    "huge in hook": (
        (
            "    def forward",
            "    def before_training(self, *_): self.U1.data *= 1e9\n    def forward",
        ),
        "initial weights: the scores reach",
    ),
    "softmax": (("return scores", "return scores.softmax(dim=1)"), "softmax"),
    "cuda": (("torch.zeros(mlp_dim)", "torch.zeros(mlp_dim).cuda()"), "device"),
    "cannot fit": (("return scores", "return scores.mean(2, True).expand_as(scores)"), "fit"),
    "not saved": (
        (U2, "self.register_buffer('u2', torch.randn(mlp_dim), persistent=False)"),
        "reopening",
    ),
}
FATAL_MESSAGES = {
    "shape": "must return a tensor of shape",
    "batch size 1": "set batchsize to 1",
    "plain": "u2 is neither a parameter nor a buffer",
    "leaf": "u2 is neither a parameter nor a buffer",
    "scaled": "not among the model's parameters",
    "layer in forward": "not among the model's parameters",
    "not saved": "different scores after saving and loading",
}
WARNING_MESSAGES = {
    **dict.fromkeys(["view", "no mask", "batch mean"], "depend on the padding"),
    "random": "random even in evaluation",
    "plain zeros": "u2 is neither",
    "unused": "no gradient reaches u2",
    "huge": "the scores reach",
    "softmax": "ends in a softmax",
}


def write_sheet(config, *edits, file="sheet.py"):
    source = SHEET.replace("ENCODER", repr(config.encoder))
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    Path(file).write_text(source)
    Path("config.yml").write_text(config.model_dump_json(exclude_unset=True))
    return config.copy_with(architecture=f"{file}:Sheet")


def read_settings(directory):
    return yaml.safe_load((directory / "config.yml").read_text())


@pytest.mark.parametrize("mistake", MISTAKES)
def test_check_names_mistake(config, run_cli, mistake):
    edit, expected_check = MISTAKES[mistake]
    write_sheet(config, edit)
    with pytest.raises(CommandFailed, match=f"(?m)^FAULT +{expected_check}"):
        run_cli("check", "sheet.py:Sheet", "--mlp_dim=200")


@pytest.mark.parametrize("mistake", FATAL_MESSAGES)
def test_fatal_mistake_stops_training(config, mistake):
    config = write_sheet(config, MISTAKES[mistake][0])
    with pytest.raises(HeadwiseError, match=FATAL_MESSAGES[mistake]):
        train_run(config)
    assert not Path("runs").exists()


@pytest.mark.parametrize("mistake", WARNING_MESSAGES)
def test_other_mistake_warns_once(config, capfd, mistake):
    train_run(write_sheet(config, MISTAKES[mistake][0]))
    warnings = re.findall("Warning: in Sheet, (.*)", capfd.readouterr().out)
    assert len([warning for warning in warnings if WARNING_MESSAGES[mistake] in warning]) == 1


@pytest.mark.parametrize("architecture", [*BUILT_IN_ARCHITECTURES, "sheet.py:Sheet"])
def test_correct_class_passes_checks(config, run_cli, architecture):
    write_sheet(config.copy_with(mlp_dim=200))
    assert [line.split()[0] for line in run_cli("check", architecture).splitlines()] == ["ok"] * 10


@pytest.mark.parametrize("architecture", [*BUILT_IN_ARCHITECTURES, "sheet.py:Sheet"])
def test_correct_class_trains_without_warnings(config, capfd, architecture):
    train_run(write_sheet(config).copy_with(architecture=architecture))
    assert not re.search("Warning|Hint", capfd.readouterr().out)


@pytest.mark.parametrize(
    ("mistake", "flags", "expected"),
    [
        ("view", [], {"reopening"}),
        ("unused", ["--batchsize=1"], {"independence"}),
        ("plain", [], {"reopening", "fit"}),
    ],
)
def test_skipped_checks_are_not_ok(config, run_cli, mistake, flags, expected):
    write_sheet(config, MISTAKES[mistake][0])
    with pytest.raises(CommandFailed) as failure:
        run_cli("check", "sheet.py:Sheet", "--mlp_dim=200", *flags)
    assert set(re.findall(r"(?m)^skip +(\w+)", str(failure.value))) == expected


def test_single_sentence_class_at_batchsize_1(config, run_cli):
    write_sheet(config, ONE_AT_A_TIME)
    assert "FAULT" not in run_cli("check", "sheet.py:Sheet", "--batchsize=1", "--mlp_dim=200")


def test_idle_weight_hint(config, run_cli):
    bias = (
        (U2, U2 + "; self.b = nn.Parameter(torch.zeros(1))"),
        ("return scores", "return scores + self.b"),
    )
    write_sheet(config, ("[:, :, None]", "[:, None, :]"), *bias)
    output = run_cli("check", "sheet.py:Sheet", "--mlp_dim=200")
    assert re.findall(r"(?m)^hint +idle weights: (\w+)", output) == ["u2"]


def test_exception_keeps_traceback(config):
    write_sheet(config, ("return scores", "return open('missing.txt')"))
    for command in (["train", "--architecture"], ["check"]):
        result = run_python("-m", "headwise", *command, "sheet.py:Sheet")
        assert result.returncode == 1 and 'sheet.py", line 19, in forward' in result.stderr


def test_arguments_are_keys(config, run_cli):
    write_sheet(config)
    run_cli("train", "--architecture=sheet.py:Sheet", "--head_dropout=0.3", "--output_dir=run")
    settings = read_settings(Path("run"))
    assert (settings["mlp_dim"], settings["head_dropout"], settings["frozen"]) == (32, 0.3, True)
    assert not {"dropout", "mlp_layers", "context_dim", "tasks"} & settings.keys()
    assert Parser.load("run", trust_code=True).models[0].scorer.head[2].p == 0.3


def test_unset_argument_keeps_default(config):
    write_sheet(config, ("mlp_dim=500", "mlp_dim=7"))
    assert build_model(Config(architecture="sheet.py:Sheet")).U1.shape == (7, 7)


def test_misspelled_argument(config, run_cli):
    write_sheet(config)
    with pytest.raises(CommandFailed, match="'head_dropuot'. Did you mean head_dropout"):
        run_cli("train", "--architecture=sheet.py:Sheet", "--head_dropuot=0.3")


def test_factory_function(config):
    write_sheet(
        config, ("        return scores\n", "        return scores\nmake = lambda: Sheet(8)")
    )
    directory = train_run(config.copy_with(architecture="sheet.py:make"))
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)


def test_class_in_main_py(config, run_cli, monkeypatch):
    write_sheet(config.copy_with(finetune_layers=1, mlp_dim=500))
    source = (ROOT / "main.py").read_text().replace("build_model(config)", "Sheet(mlp_dim=100)")
    definition = Path("sheet.py").read_text()
    Path("main.py").write_text(source.replace("def main()", definition + "def main()"))
    Path("sheet.py").unlink()
    result = run_python("main.py")
    assert result.returncode == 0, result.stderr
    assert "finetune_layers: 1 does not apply to Sheet, which has 0" in result.stdout

    (directory,) = Path("runs").absolute().glob("Sheet-*")
    expected = {"mlp_dim": 100, "encoder_layers": 2, "finetune_layers": 0}
    assert expected.items() < read_settings(directory).items()
    monkeypatch.chdir("runs")
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)
    run_cli("report", directory, DEV, "--trust_code", "-o", "page.html")
    assert "<svg" in Path("page.html").read_text("utf-8")


def define_in_notebook(config, *edits):
    write_sheet(config, *edits)
    namespace = {}
    exec(Path("sheet.py").read_text(), namespace)
    return namespace["Sheet"]


def test_notebook_class_settings(config):
    model = define_in_notebook(config)(mlp_dim=24, head_dropout=0.4)
    expected = {"architecture": "Sheet", "mlp_dim": 24, "head_dropout": 0.4}
    assert expected.items() < read_settings(train(config, "sample", model)).items()


def test_notebook_class_loads_into_model(config):
    model_class = define_in_notebook(config)
    directory = train(config, "sample", model_class(24))
    with pytest.raises(HeadwiseError, match="holds a Sheet.*model="):
        Parser.load(directory, trust_code=True)
    assert evaluate_run(directory, model=model_class(24)) == read_best_metrics(directory)


def test_edited_notebook_class_is_rejected(config, monkeypatch):
    stop_after_one_epoch(config, monkeypatch, define_in_notebook(config)(24))
    edited_class = define_in_notebook(config, TANH)
    with pytest.raises(HeadwiseError, match="Sheet no longer gives the scores"):
        Parser.load("stopped", model=edited_class(24))
    with pytest.raises(HeadwiseError, match="Sheet no longer gives the scores"):
        train(config.copy_with(resume="stopped"), "sample", edited_class(24))


def test_edited_class_loads_from_saved_copy(config):
    directory = train_run(write_sheet(config))
    write_sheet(config, TANH)
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)
    Path("sheet.py").unlink()
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)


def test_edited_class_resumes_from_saved_copy(config, run_cli, monkeypatch):
    config = write_sheet(config)
    expected = read_metrics(train_run(config))
    stop_after_one_epoch(config, monkeypatch)
    write_sheet(config, TANH)
    with Path("stopped/config.yml").open("a") as file:
        file.write("trust_code: true\n")  # a run cannot declare itself trusted
    with pytest.raises(CommandFailed, match="sheet.py is missing or has changed.*--trust_code"):
        run_cli("train", "--resume=stopped")
    run_cli("train", "--resume=stopped", "--trust_code")
    assert read_metrics(Path("stopped")) == expected
    assert "Tanh" not in Path("stopped/model/scorer.py").read_text()


def test_edited_helper_is_rejected(config, monkeypatch):
    Path("helper.py").write_text("from torch.nn import ReLU as Activation")
    edits = [("import torch\n", "import torch, helper\n"), ("nn.ReLU", "helper.Activation")]
    directory = train_run(write_sheet(config, *edits)).absolute()
    monkeypatch.chdir("runs")
    command = ["-B", "-m", "headwise", "evaluate", directory, DEV, "--trust_code"]
    assert run_python(*command).returncode == 0
    Path("../helper.py").write_text("from torch.nn import Sigmoid as Activation")
    assert "Sheet no longer gives the scores" in run_python(*command).stderr


def test_edited_built_in_is_rejected(trained_runs, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "gelu", torch.nn.ReLU)
    with pytest.raises(HeadwiseError, match="no longer gives the scores"):
        Parser.load(trained_runs[0])


def test_settings_are_inferred(config):
    other = config.copy_with(mlp_dim=12, encoder_layers=1, dropout=0.5)
    directory = train(config.copy_with(architecture="mlp"), "sample", BiaffineParsingModel(other))
    keys = ("architecture", "mlp_dim", "encoder_layers", "dropout")
    assert [read_settings(directory)[key] for key in keys] == ["biaffine", 12, 1, 0.5]
    assert Parser.load(directory).evaluate(load_data("sample", 1, 20).dev) == read_best_metrics(
        directory
    )


def test_moved_project(config, monkeypatch):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    write_sheet(config)
    model_class, _ = find_factory("sheet.py:Sheet")
    directory = train(config, "sample", model_class(8))
    monkeypatch.chdir("..")
    monkeypatch.chdir(shutil.move("old", "new"))
    assert Parser.load(directory, trust_code=True).parse([["Hi"]])[0].heads == [0]


def test_own_encoder_learning_rate(config):
    config = write_sheet(config).copy_with(frozen=False, encoder_learning_rate=1e-5)
    before = build_model(config).state_dict()
    after = load_file(train_run(config) / "model/model.safetensors")
    moved = {name: torch.dist(after[name], before[name], torch.inf) for name in after}
    assert 1e-6 < max(moved[name] for name in moved if "xlmr" in name) < 2e-4 < moved["U1"]


@needs_ud
def test_biaffine_beats_mlp_in_short_trial():
    config = Config(treebank=str(UD / "UD_English-EWT"), limit_train=200, limit_dev=200, epochs=2)
    actual, baseline = (
        read_metrics(train_run(config.copy_with(architecture=a))) for a in ("biaffine", "mlp")
    )
    assert actual[-1]["uas"] > max(0.43, baseline[-1]["uas"])

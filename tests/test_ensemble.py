"""more_encoders: an ordinary run for each encoder, in a directory that opens as their ensemble."""

import json
import pickle
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from conftest import (
    DEV,
    ROOT,
    CommandFailed,
    evaluate_run,
    interrupt_after_epochs,
    load_data,
    read_best_metrics,
    read_metrics,
    run_python,
    train_run,
    write_config,
)

from headwise import Config, HeadwiseError, Parser
from headwise.architectures import build_model
from train_ensemble import train_ensemble

WORDS = [["Dogs", "bark", "unbelievably", "."]]


@pytest.fixture
def config(config):
    """A config with two tiny encoders, which is also in config.yml."""
    config.more_encoders = [str(shutil.copytree(config.encoder, "second"))]
    write_config(config)
    return config


@pytest.fixture
def ensemble(config):
    return train_ensemble(config.copy_with(output_dir="out"))


def test_members_are_ordinary_runs(config):
    config.more_encoders = ["google-t5/t5-small"]  # which has other subwords
    write_config(config)
    result = run_python(ROOT / "main.py", "--output_dir=out")
    assert (result.returncode, result.stderr) == (0, "")

    members = [Path("out/member-1"), Path("out/member-2")]
    member_configs = [Config.load(member / "config.yml") for member in members]
    assert [member.encoder for member in member_configs] == config.encoders
    assert [member.encoder_layers for member in member_configs] == [2, 4]
    assert read_metrics(train_run(member_configs[1])) == read_metrics(members[1])

    metrics = evaluate_run("out")
    assert metrics == Parser.load(*members).evaluate(load_data("sample", limit_dev=20).dev)
    assert f"UAS {metrics['uas']:.2%}" in result.stdout.splitlines()[-1]


def test_model_directory_is_self_contained(ensemble, run_cli):
    shutil.copytree(ensemble / "model", "shared/model")
    shutil.rmtree(ensemble)
    assert len(Parser.load("shared").models) == len(Parser.load("shared/model").models) == 2
    run_cli("report", "shared", DEV, "-o", "report.html")
    assert "<svg" in Path("report.html").read_text()


def test_pickle(ensemble):
    parser = Parser.load(ensemble)
    (expected,) = parser.parse(WORDS)
    (tree,) = pickle.loads(pickle.dumps(parser)).parse(WORDS)
    assert (tree, tree.confidence) == (expected, expected.confidence)


def test_add_segmenter(ensemble, run_cli):
    with pytest.raises(HeadwiseError, match="headwise add-segmenter out"):
        Parser.load(ensemble).parse_text("Dogs bark.")
    run_cli("add-segmenter", ensemble, "--segmenter_epochs=1")
    assert Parser.load(ensemble).parse_text("Dogs")[0].text == "Dogs"


def test_metrics_are_saved(ensemble):
    metadata = json.loads((ensemble / "model/ensemble.json").read_text())
    assert metadata["metrics"] == evaluate_run(ensemble)


def test_temperature_is_fitted(config):
    ensemble = train_ensemble(config.copy_with(learning_rate=0.02, limit_train=200, epochs=4))
    trees = Parser.load(ensemble).predict_trees(load_data("sample", limit_dev=20).dev)
    confidence = statistics.fmean(p for tree in trees for p in tree.confidence)
    assert confidence == pytest.approx(evaluate_run(ensemble)["uas"], abs=0.005)


@pytest.mark.parametrize("member", ["member-1", "member-2"])
@pytest.mark.parametrize("has_metadata", [True, False], ids=["format 5", "format 4"])
def test_missing_member(ensemble, member, has_metadata):
    shutil.rmtree(ensemble / "model" / member)
    if not has_metadata:
        (ensemble / "model/ensemble.json").unlink()
    with pytest.raises(HeadwiseError, match=f"ensemble of 2 models, but .*{member} is missing"):
        Parser.load(ensemble)


def test_class_in_main_py(config):
    source = (ROOT / "main.py").read_text().replace("return build_model(", "return Mine(")
    definition = "import simplemodel\nclass Mine(simplemodel.MlpParsingModel): pass\n"
    Path("main.py").write_text(source.replace("def main()", definition + "def main()"))
    result = run_python("main.py", "--output_dir=out")
    assert result.returncode == 0, result.stderr
    models = Parser.load("out", trust_code=True).models
    assert [type(model.scorer).__name__ for model in models] == ["Mine", "Mine"]


def test_curves_show_members(config, run_cli):
    run_cli("train", "--output_dir=out")
    run_cli("curves", "out", "-o", "whole.png")
    run_cli("curves", "out/member-1", "out/member-2", "-o", "members.png")
    assert Path("whole.png").read_bytes() == Path("members.png").read_bytes()


def test_only_first_member_has_segmenter(config):
    parser = Parser.load(train_ensemble(config.copy_with(tasks="segmentation", segmenter_epochs=1)))
    assert [bool(saved.metadata.segmenter) for saved in parser.saved_models] == [True, False]


@pytest.fixture
def stopped_ensemble(config, run_cli, monkeypatch, epoch_count):
    interrupt_after_epochs(monkeypatch, epoch_count)
    with pytest.raises(CommandFailed, match="--resume stopped\n"):
        run_cli("train", "--output_dir=stopped")
    return Path("stopped")


def assert_same_weights(*runs):
    weights = [[model.state_dict() for model in Parser.load(run).models] for run in runs]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("epoch_count", [1, 2, 3, 4])
def test_resume(stopped_ensemble, config, run_cli):
    with pytest.raises(HeadwiseError, match="unfinished ensemble. To finish it: --resume stopped"):
        Parser.load(stopped_ensemble)
    run_cli("train", "--resume", stopped_ensemble)
    assert_same_weights(stopped_ensemble, train_ensemble(config))


@pytest.mark.parametrize("epoch_count", [2])
def test_resume_after_member_directory_is_created(stopped_ensemble, config, run_cli):
    (stopped_ensemble / "member-2/model").mkdir(parents=True)
    (stopped_ensemble / "member-2/.lock").touch()
    run_cli("train", "--resume", stopped_ensemble)
    assert_same_weights(stopped_ensemble, train_ensemble(config))


@pytest.mark.parametrize("epoch_count", [1])
@pytest.mark.parametrize(
    "flag", ["--epochs=5", "--more_encoders=second,second", "--more_encoders=[]"]
)
def test_resume_rejects_changes(stopped_ensemble, run_cli, flag):
    with pytest.raises(CommandFailed, match="cannot resume stopped"):
        run_cli("train", "--resume", stopped_ensemble, flag)


def test_init_from_ensemble(ensemble, config):
    new_ensemble = train_ensemble(
        config.copy_with(init_from=ensemble, learning_rate=1e-9, epochs=1)
    )
    for name in ("member-1", "member-2"):
        assert read_best_metrics(new_ensemble / name) == read_best_metrics(ensemble / name)


def test_init_from_needs_same_member_count(ensemble, config):
    with pytest.raises(HeadwiseError, match="must be an ensemble of 2 runs"):
        train_ensemble(config.copy_with(init_from=ensemble / "member-1"))
    with pytest.raises(HeadwiseError, match="Name one member"):
        train_run(config.copy_with(init_from=ensemble, more_encoders=[]))


def test_self_training_with_ensembles(config, run_cli):
    flags = ["--teachers=1", "--student_epochs=1", "--min_confidence=0", "--output_dir=out"]
    run_cli("self-train", DEV, *flags)
    assert len(Parser.load("out/student").models) == 2


def test_encoders_are_validated_first(config, run_cli):
    Path("second/tokenizer.json").unlink()
    with pytest.raises(CommandFailed, match="needs a tokenizer"):
        run_cli("train")
    assert not Path("runs").exists()


def test_treebank_is_validated_first(config, run_cli):
    with pytest.raises(CommandFailed, match="missing"):
        run_cli("train", "--treebank=./missing")
    assert not Path("runs").exists()


def test_build_model_rejects_more_encoders(config):
    with pytest.raises(HeadwiseError, match=r"call train_ensemble\(config\)"):
        build_model(config)

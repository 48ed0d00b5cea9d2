from pathlib import Path

import pytest
from conftest import (
    DEV,
    SAMPLE,
    CommandFailed,
    interrupt_after_epochs,
    load_data,
    read_best_metrics,
    read_metrics,
    run_python,
    train_run,
    write_config,
)

from headwise import Config, HeadwiseError, Parser
from headwise.conllu import read_conllu, read_trees
from self_train import self_train


@pytest.fixture
def config(config):
    config = config.copy_with(teachers=2, student_epochs=2, min_confidence=0.1, learning_rate=0.02)
    write_config(config)
    return config


def test_generations(config):
    flags = ["--generations=2", "--student_epochs=1", "--min_confidence=0.15", "--output_dir=out"]
    result = run_python("-m", "headwise", "self-train", DEV, *flags)
    assert (result.returncode, result.stderr) == (0, "")

    gold = load_data("sample", 40, 20)
    assert load_data("out/gold")[:2] == gold[:2]
    sentences = [sentence for sentence in read_conllu(DEV) if sentence not in gold.dev]
    for generation, learner in [(1, "teacher-2-1"), (2, "student")]:
        labelled_path = Path(f"out/model-labelled-{generation}.conllu")
        teachers = Parser.load(*sorted(Path("out").glob(f"teacher-{generation}-*")))
        expected = list(teachers.predict_trees(sentences, 0.15, calibrate=False))
        assert len(teachers.models) == 2
        assert read_conllu(labelled_path) == expected
        assert Config.load(f"out/{learner}/config.yml").treebank == ["out/gold", str(labelled_path)]
    assert read_metrics(Path("out/teacher-1-0")) != read_metrics(Path("out/teacher-1-1"))
    assert f"Data: {40 + len(read_trees(labelled_path))} train" in result.stdout


def test_text_is_segmented(config):
    Path("text.txt").write_text("The dog slept, and it rains. We don't mind.\n")
    config = Config(treebank="sample", encoder_layers=0, epochs=1, segmenter_epochs=12, mlp_dim=8)
    config = config.copy_with(teachers=1, student_epochs=1, min_confidence=0, output_dir="out")
    self_train(config, "text.txt")
    words = [word for tree in read_conllu("out/model-labelled-1.conllu") for word in tree.words]
    assert words == "The dog slept , and it rains . We do n't mind .".split()  # noqa: SIM905


def test_student_segmenter_learns_from_gold(config):
    config = config.copy_with(tasks="all", segmenter_epochs=1, teachers=1, min_confidence=0)
    student = self_train(config, DEV)
    reference = train_run(config)
    path = "model/segmenter.safetensors"
    assert (student / path).read_bytes() == (reference / path).read_bytes()


def test_resume_with_lower_min_confidence(config, run_cli):
    with pytest.raises(CommandFailed, match="min_confidence=0.999.*\nTo resume: .* --resume out"):
        run_cli("self-train", DEV, "--output_dir=out", "--min_confidence=0.999", "--epochs=1")
    run_cli("self-train", "--resume=out", "--min_confidence=0")
    assert len(read_metrics(Path("out/student"))) == 2
    assert Config.load("out/config.yml").min_confidence == 0


def test_student_beats_teachers(config):
    """It trains from scratch, because 25 trees of the sample have little to teach multilingual."""
    config = Config(architecture="disentangled", context_layers=0, mlp_dim=256, dropout=0.4)
    config = config.copy_with(treebank="sample", limit_train=25, epochs=12, batchsize=8)
    config = config.copy_with(learning_rate=0.004)
    config = config.copy_with(encoder_layers=4, teachers=2, output_dir=Path("out"))
    student = self_train(config, SAMPLE / "en_sample-ud-train.conllu")
    teachers = [read_best_metrics(directory)["las"] for directory in Path("out").glob("teacher-*")]
    assert read_best_metrics(student)["las"] > max(teachers) + 0.01


def test_resume(config, run_cli, monkeypatch):
    run_cli("self-train", DEV, "--output_dir=uninterrupted")
    interrupt_after_epochs(monkeypatch, 3, 5, 7)  # in the second teacher, and in the student
    for arguments in [(DEV, "--output_dir=out"), ("--resume=out",)]:
        with pytest.raises(CommandFailed, match="self-train --resume out\n"):
            run_cli("self-train", *arguments)
    run_cli("self-train", DEV, "--resume=out")  # a repeated epoch would be the seventh
    assert read_metrics(Path("out/student")) == read_metrics(Path("uninterrupted/student"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["self-train", "--teachers=5"], "teachers=5: it was started with teachers=2"),
        (["self-train", SAMPLE / "en_sample-ud-train.conllu"], "unlabelled sentences changed"),
        (["self-train", f"--treebank={DEV}"], "its treebank or"),
        (["train"], "it is a self-training run. Use: headwise self-train --resume out"),
    ],
)
def test_resume_rejects_changes(config, run_cli, monkeypatch, arguments, message):
    interrupt_after_epochs(monkeypatch, 1)
    with pytest.raises(CommandFailed, match="interrupted"):
        run_cli("self-train", DEV, "--output_dir=out")
    with pytest.raises(CommandFailed, match=message):
        run_cli(*arguments, "--resume=out")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "bare.txt has no sentences"), ("Fine .\n" + "q7" * 5000, "line 2: .* 4,000 subwords")],
    ids=["empty", "too long"],
)
def test_invalid_input_is_rejected_first(config, text, message):
    Path("bare.txt").write_text(text)
    with pytest.raises(HeadwiseError, match=message):
        self_train(config, "bare.txt")
    assert not Path("runs").exists()

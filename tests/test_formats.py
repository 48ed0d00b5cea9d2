"""What must not change: runs of every released format, and what the built-in models compute."""

import json
from pathlib import Path

import pytest
import torch
from conftest import (
    DEV,
    ROOT,
    SAVED_RUNS,
    CommandFailed,
    add_synthetic_columns,
    build_parser_model,
    copy_writable,
    read_metrics,
    read_model_metadata,
    train_run,
)
from safetensors.torch import load_file, save_file

from headwise import Config, Parser
from headwise.architectures import build_model
from headwise.conllu import read_conllu
from headwise.encoder.pretrained import hash_files
from headwise.model.legacy_columns import create_column_heads
from headwise.model.vocabulary import LabelVocabulary
from headwise.model.word_features import pack_words
from headwise.segmenter.characters import Characters
from headwise.segmenter.network import BoundaryTagger, make_inputs
from headwise.serialization.migrations import matches_legacy_revision
from headwise.trees.sentence import COLUMNS, Sentence

needs_runs = pytest.mark.skipif(not SAVED_RUNS.is_dir(), reason="needs ../shared/saved-runs")
RUNS = [
    *("format-1", "format-2", "format-3-committee", "format-3-stopped", "format-3-ewt"),
    *("format-4-all", "format-4-ensemble", "format-4-stopped"),
]


def copy_run(name):
    return copy_writable(SAVED_RUNS / name, name)


def assert_expected_trees(directory):
    lines = (SAVED_RUNS / "sentences.txt").read_text("utf-8").splitlines()
    trees = Parser.load(directory, precision="fp32", cuda_device="cpu").parse(map(str.split, lines))
    rows = map(json.loads, (directory / "expected.jsonl").read_text("utf-8").splitlines())
    assert_trees_equal(trees, rows)


def assert_trees_equal(trees, rows):
    for tree, row in zip(trees, rows, strict=True):
        assert tree.confidence == pytest.approx(row.pop("confidence"), abs=2e-3)
        assert {key: getattr(tree, key) for key in row} == row


@needs_runs
@pytest.mark.parametrize("name", RUNS)
def test_released_run_trees(name):
    assert_expected_trees(SAVED_RUNS / name)


@needs_runs
@pytest.mark.parametrize("name", sorted(set(RUNS) - {"format-3-committee", "format-4-ensemble"}))
def test_released_state_dict(name):
    model = build_model(Config.load(SAVED_RUNS / name / "config.yml"))
    assert (
        load_file(SAVED_RUNS / name / "model/model.safetensors").keys() == model.state_dict().keys()
    )


@needs_runs
def test_released_segmenter():
    (tree,) = Parser.load(SAVED_RUNS / "format-4-all").parse_text("She didn't see the comets.")
    assert tree.lemmas == ["she", "do", "not", "see", "the", "comet", "."]


@needs_runs
@pytest.mark.parametrize(
    ("name", "uas"), [("format-3-stopped", 0.691), ("format-4-stopped", 0.716)]
)
def test_resume_released_run(run_cli, name, uas):
    directory = copy_run(name)
    run_cli("train", "--resume", directory, "--cuda_device", "cpu", "--precision", "fp32")
    rows = read_metrics(directory)
    assert [row["epoch"] for row in rows] == [1, 2, 3, 4]
    assert rows[-1]["uas"] == pytest.approx(uas, abs=0.002)


@needs_runs
@pytest.mark.parametrize("name", ["format-1", "format-3-committee"])
def test_released_run_takes_segmenter(run_cli, name):
    directory = copy_run(name)
    run_cli("add-segmenter", directory, "--segmenter_epochs=1")
    assert_expected_trees(directory)
    assert Parser.load(directory).parse_text("Cows eat grass")[0].words == ["Cows", "eat", "grass"]


@needs_runs
def test_committee_cannot_resume(run_cli):
    with pytest.raises(CommandFailed, match="committee .* init_from"):
        run_cli("train", "--resume", copy_run("format-3-committee"))


@needs_runs
def test_init_from_committee(run_cli):
    directory = SAVED_RUNS / "format-3-committee"
    flags = ["--epochs=1", "--learning_rate=1e-9", "--limit_train=20", "--output_dir=new"]
    run_cli("train", "--config", directory / "config.yml", "--init_from", directory, *flags)
    expected = [member.state_dict() for member in Parser.load(directory).models[0].scorer.members]
    actual = [model.scorer.state_dict() for model in Parser.load("new").models]
    torch.testing.assert_close(actual, expected)


@needs_runs
def test_init_from_released_run():
    directory = SAVED_RUNS / "format-1"
    config = Config.load(
        directory / "config.yml", init_from=directory, epochs=1, learning_rate=1e-9
    )
    assert read_metrics(train_run(config))[0]["uas"] == pytest.approx(
        read_metrics(directory)[-1]["uas"], abs=0.005
    )


def test_legacy_revision_ignores_readme():
    files = [Path(name) for name in ("config.json", "README.md")]
    for file in files:
        file.write_text(file.name)
    revision = hash_files(files)
    Path(".DS_Store").write_text("added")
    assert matches_legacy_revision(Path(), revision)
    files[0].write_text("another model")
    assert not matches_legacy_revision(Path(), revision)


def test_format_5_keys(all_tasks_run):
    """This format is released, so a change here needs a migration."""
    metadata = read_model_metadata(all_tasks_run)
    assert metadata["format"] == 5
    assert " ".join(metadata) == (
        "format class code has_source import_directory config sources encoders space_before_words "
        "columns pretrained segmenter temperature treebank metrics scorer_probe"
    )
    assert " ".join(metadata["sources"][0]) == "name revision checksum probe"
    assert metadata["sources"][0]["checksum"] == "7b0aad3e8690cc2d748c3c10ea8a813a"
    column_keys = "version width classes lexicon languages parts contexts spelling_buckets"
    assert " ".join(metadata["columns"]) == column_keys
    assert "lower\t\t\ts\t" in metadata["columns"]["classes"]["lemmas"]
    assert " ".join(metadata["segmenter"]) == (
        "version encoder_layers width spaces_in_tokens expansions expansions_by_language "
        "splits_punctuation is_inherited"
    )
    stems = sorted(path.stem for path in (all_tasks_run / "model").glob("*.safetensors"))
    assert stems == ["columns", "model", "segmenter"]


@pytest.fixture
def format_4_fixture():
    """Write the run that format_4.json describes, and return that description.

    Release 0.6.0 wrote its metadata, and computed its expected results. To keep the file small,
    it has only the shapes of the tensors, whose values come from `generate_tensor`.
    """
    fixture = json.loads((ROOT / "tests/format_4.json").read_text("utf-8"))
    Path("run/model").mkdir(parents=True)
    for name, content in fixture["files"].items():
        Path(name).write_text(content, "utf-8")
    for name, shapes in fixture["shapes"].items():
        tensors = {key: generate_tensor(key, shape) for key, shape in shapes.items()}
        save_file(tensors, name, fixture["tensor_metadata"].get(name))
    return fixture


def test_format_4_fixture_trees(format_4_fixture):
    trees = Parser.load("run", cuda_device="cpu").parse([format_4_fixture["text"].split()])
    assert_trees_equal(trees, format_4_fixture["expected_trees"])


def test_format_4_fixture_segmentation(format_4_fixture):
    trees = Parser.load("run", cuda_device="cpu").parse_text(format_4_fixture["text"])
    segmentation = " | ".join(" ".join(tree.words) for tree in trees)
    assert segmentation == format_4_fixture["expected_segmentation"]


def test_format_4_fixture_resumes(format_4_fixture, run_cli):
    run_cli("train", "--resume=run")
    loss = read_metrics(Path("run"))[-1]["train_loss"]
    assert loss == pytest.approx(format_4_fixture["expected_loss"], rel=1e-3)


def generate_values(shape, seed):
    """Return pseudo-random numbers that do not depend on any library's generator."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps**2 * 0.37 + seed).sin().reshape(shape).float()


def generate_tensor(name, shape):
    """The values depend on `name`, so a renamed tensor changes the results."""
    if name == "random":
        return torch.Generator().manual_seed(0).get_state()
    values = 0.3 * generate_values(shape, sum(name.encode()))
    return values.abs() + 1 if name.endswith(("step", "exp_avg_sq")) else values


def set_fixed_weights(module):
    for name, parameter in module.named_parameters():
        parameter.data = generate_tensor(name, parameter.shape)
    if hasattr(module, "encoder"):
        module.encoder.forward = lambda x, mask: generate_values((*x.shape, 16), 0)
    return module.eval()


def compute_digest(tensor):
    return [(tensor * generate_values(tensor.shape, seed)).sum().item() for seed in (1, 2)]


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("mlp", [-8.344, -13.432]), ("biaffine", [12.942, 9.761]), ("disentangled", [-17.259, 6.09])],
)
def test_scorer_outputs_are_stable(config, architecture, expected):
    """Released weights depend on these outputs. The sentence covers every distance bucket."""
    config = config.copy_with(architecture=architecture, context_dim=64, mlp_layers=2)
    x = torch.ones(1, 90, dtype=torch.long)
    scores = set_fixed_weights(build_model(config))(x, x)
    assert compute_digest(scores) == pytest.approx(expected, abs=0.02)


STABILITY_TEXT = "The iPhone 15 isn't naïve , 你好 ! " * 3


def score_columns(config, vocabulary, sentence):
    columns = set_fixed_weights(create_column_heads(vocabulary, dropout=0))
    parser = build_parser_model(torch.nn.Identity(), config.encoder)
    batch = parser.batch(parser.examples([sentence]))
    heads = (torch.arange(25) * 7 % 25)[None]
    words = pack_words(generate_values((1, 25, 16), 0), heads, batch)
    return [columns.score_column(task, words, [sentence]) for task in vocabulary.classes]


def test_version_1_column_outputs_are_stable(config):
    classes = dict.fromkeys(COLUMNS, ["a", "b", "c"])
    vocabulary = LabelVocabulary(width=16, classes=classes, lexicon={})
    scores = torch.stack(score_columns(config, vocabulary, Sentence(STABILITY_TEXT.split())))
    assert compute_digest(scores) == pytest.approx([-22.951, 10.765], abs=0.02)


def test_version_2_column_outputs_are_stable(config):
    trees = add_synthetic_columns(read_conllu(DEV))
    vocabulary = LabelVocabulary.from_trees(trees, list(COLUMNS), 16)
    sentence = Sentence(STABILITY_TEXT.split(), tags=["NOUN", "VERB"] * 12)
    scores = torch.cat(score_columns(config, vocabulary, sentence), dim=1).clamp(min=-100)
    assert compute_digest(scores) == pytest.approx([-302.515, -625.337], abs=0.05)


def test_segmenter_outputs_are_stable(config):
    tagger = set_fixed_weights(BoundaryTagger(config, 96, torch.float32))
    tokenizer = build_parser_model(tagger, config.encoder).tokenizer
    scores = torch.cat(
        tagger(make_inputs([Characters.from_text(STABILITY_TEXT)], tokenizer)), dim=2
    )
    assert compute_digest(scores) == pytest.approx([279.2, -4560.7], abs=1)

"""Opening saved runs: alone, as an ensemble, and as the start of another run."""

import json
import math
import shutil
from hashlib import sha1
from pathlib import Path

import huggingface_hub as hub
import pytest
import torch
from conftest import (
    COMMIT,
    DEV,
    SAMPLE,
    CommandFailed,
    build_tiny_xlmr,
    evaluate_run,
    read_best_metrics,
    read_model_metadata,
    record_encoded_batches,
    run_python,
    serve_hub,
    train_run,
)
from safetensors.torch import load_file, save_file

from headwise import HeadwiseError, Parser
from headwise.architectures import build_model
from headwise.conllu import read_conllu

WORDS = [sentence.words for sentence in read_conllu(DEV)]


def test_encoder_revision_is_pinned(config, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    repository = Path("hub/models--someone--tiny")
    (repository / "refs").mkdir(parents=True)
    for seed, commit in enumerate(["a" * 40, "b" * 40]):
        snapshot = shutil.copytree(config.encoder, repository / "snapshots" / commit)
        build_tiny_xlmr(seed).save_pretrained(snapshot)
    (repository / "refs/main").write_text("a" * 40)
    config.encoder = "someone/tiny"
    directory = train_run(config)
    before = Parser.load(directory).parse(WORDS)
    (repository / "refs/main").write_text("b" * 40)
    assert Parser.load(directory).parse(WORDS) == before


def test_init_from_with_more_tuned_layers(config):
    first = train_run(config.copy_with(finetune_layers=1))
    rates = {"learning_rate": 1e-9, "encoder_learning_rate": 1e-9}
    second = train_run(config.copy_with(init_from=first, finetune_layers=2, seed=1, **rates))
    for file in ("model/model.safetensors", "model/columns.safetensors"):
        expected = load_file(first / file)
        weights = load_file(second / file)
        torch.testing.assert_close({name: weights[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"finetune_layers": 0}, "unexpected weight encoder.tuned"),
        ({"mlp_dim": 8}, r"the saved model has \[32.*\], the new model has \[8"),
        ({"encoder_layers": 1}, "the saved model has 2, the config has 1"),
        ({"transformer_activation": "relu"}, "the saved model has gelu, the config has relu"),
        ({"init_from": "nowhere"}, "there is no run at nowhere"),
    ],
)
def test_init_from_mismatch(config, changes, message):
    config.finetune_layers = 1
    config.init_from = train_run(config)
    with pytest.raises(HeadwiseError, match=message):
        train_run(config.copy_with(**changes))
    assert len(list(Path("runs").iterdir())) == 1


def test_load_has_no_side_effects(trained_runs, monkeypatch, capsys):
    rng_state = torch.get_rng_state()
    monkeypatch.setattr(torch.cuda, "manual_seed_all", None)  # torch.manual_seed would call it
    Parser.load(trained_runs[0]).parse(WORDS[:1])
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert capsys.readouterr().out == ""


def test_relative_encoder_path(config, monkeypatch):
    config.encoder = shutil.copytree(config.encoder, "encoder")
    directory = train_run(config).absolute()
    monkeypatch.chdir("runs")
    assert evaluate_run(directory) == read_best_metrics(directory)
    shutil.move("../encoder", "encoder")  # as when the whole project has moved
    assert evaluate_run(directory) == read_best_metrics(directory)


def test_model_has_no_local_paths(config, tmp_path):
    Path("mine.py").write_text("import biaffine\nclass Mine(biaffine.BiaffineParsingModel): pass")
    treebank = shutil.copytree(SAMPLE, tmp_path / "ud")
    config = config.copy_with(architecture=f"{tmp_path}/mine.py:Mine", treebank=treebank)
    config = config.copy_with(dev_treebank=[treebank], init_from=train_run(config).absolute())
    assert str(tmp_path) not in json.dumps(read_model_metadata(train_run(config)))


def test_load_from_hub(trained_runs):
    names = ["metrics.jsonl", *(f"model/{p.name}" for p in (trained_runs[0] / "model").iterdir())]
    files = {name: (trained_runs[0] / name).read_bytes() for name in names} | {
        "model/old.pkl": b"x"
    }
    listing = [
        {"type": "file", "path": n, "size": len(b), "oid": sha1(b).hexdigest()}
        for n, b in files.items()
    ]
    info = {"id": "someone/parser", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
    pages = {f"/someone/parser/resolve/{COMMIT}/{name}": body for name, body in files.items()}
    pages["/api/models/someone/parser/revision/main"] = json.dumps(info).encode()
    pages[f"/api/models/someone/parser/tree/{COMMIT}"] = json.dumps(listing).encode()

    def parse(address):
        command = "-m", "headwise", "parse", "someone/parser", "--lines"
        return run_python(*command, stdin="Dogs bark .", HF_ENDPOINT=address, HF_HUB_CACHE="hub")

    with serve_hub(pages) as address:
        online = parse(address)
    (tree,) = Parser.load(trained_runs[0]).parse([["Dogs", "bark", "."]])
    assert online.stdout.endswith(f"{tree}\n") and not list(Path("hub").rglob("*.pkl"))
    assert parse(address).stdout == online.stdout


@pytest.fixture
def local_encoder_run(config):
    return train_run(config.copy_with(encoder=shutil.copytree(config.encoder, "encoder")))


def test_encoder_may_gain_files(local_encoder_run):
    for name in ("README.md", ".DS_Store", "notes.txt"):
        Path("encoder", name).write_text("added")
    assert evaluate_run(local_encoder_run / "model") == read_best_metrics(local_encoder_run)


def test_moved_encoder(local_encoder_run, run_cli):
    expected = run_cli("parse", local_encoder_run, DEV)
    shutil.move("encoder", "moved")
    with pytest.raises(CommandFailed, match="does not exist.* --encoder"):
        run_cli("parse", local_encoder_run, DEV)
    assert run_cli("parse", local_encoder_run, DEV, "--encoder", "moved") == expected
    assert "UAS" in run_cli("evaluate", local_encoder_run, DEV, "--encoder", "moved")


def test_changed_encoder(local_encoder_run, run_cli):
    build_tiny_xlmr(seed=1).save_pretrained("encoder")
    with pytest.raises(CommandFailed, match="encoder is not the encoder that the run was trained"):
        run_cli("report", local_encoder_run, DEV, "--encoder", "encoder")
    with pytest.raises(HeadwiseError, match="has changed since the run was trained"):
        Parser.load(local_encoder_run)


@pytest.mark.parametrize(
    "change",
    [
        *({"temperature": value} for value in (0, -1, math.nan, "warm")),
        *({key: ...} for key in ("temperature", "encoders", "columns", "format")),
        {"config": {"mlp_dim": 1_000_000}},
        {"config": {"mlp_layers": 100_000_000}},
        {"sources": []},
    ],
    ids=str,
)
def test_corrupt_metadata(trained_runs, change):
    file = shutil.copytree(trained_runs[1] / "model", Path("model")) / "model.json"
    fields = json.loads(file.read_text()) | change
    file.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))
    with pytest.raises(HeadwiseError, match="model is corrupt"):
        Parser.load("model")


@pytest.mark.parametrize("name", ["model", "columns"])
def test_missing_weight(trained_runs, name):
    path = shutil.copytree(trained_runs[1] / "model", Path("model")) / f"{name}.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    missing_name, _ = weights.popitem()
    save_file(weights, path)
    with pytest.raises(HeadwiseError, match=f"missing the weight {missing_name}"):
        Parser.load("model")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "truncated", "is corrupt"),
        ("columns.safetensors", "truncated", "is corrupt"),
        ("model.json", '{"format": 99}', "format 99.*Upgrade"),
    ],
)
def test_unreadable_file(trained_runs, name, content, message):
    shutil.copytree(trained_runs[1] / "model", "model")
    Path("model", name).write_text(content)
    with pytest.raises(HeadwiseError, match=message):
        Parser.load("model")


def test_code_runs_only_with_trust_code(config):
    Path("mine.py").write_text(
        "import biaffine, pathlib\npathlib.Path('executed').touch()\n"
        "class Mine(biaffine.BiaffineParsingModel): pass"
    )
    config.architecture = "mine.py:Mine"
    directory = train_run(config)
    model = build_model(config)
    Path("executed").unlink()
    with pytest.raises(HeadwiseError, match="trust_code"):
        Parser.load(directory)
    assert evaluate_run(directory, model=model) == read_best_metrics(directory)
    assert not Path("executed").exists()
    assert evaluate_run(directory, trust_code=True) == read_best_metrics(directory)


def test_ensemble_shares_encoder_pass(trained_runs, monkeypatch):
    parser = Parser.load(*trained_runs)
    batches = record_encoded_batches(monkeypatch)
    parser.parse(WORDS)
    assert sum(map(len, batches)) == len(WORDS)


def test_ensemble_averages_probabilities(trained_runs):
    parser = Parser.load(*trained_runs)
    for tree in parser.parse(WORDS):
        edges = [model(model.batch(model.examples([tree]))).edges[0] for model in parser.models]
        expected = (edges[0].softmax(0) + edges[1].softmax(0)) / 2
        actual = torch.tensor(tree.scores * parser.ensemble.temperature).exp()
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-2)
        assert "_" not in tree.labels + tree.tags


def test_uncalibrated_min_confidence(trained_runs):
    parser = Parser.load(*trained_runs)
    trees = parser.parse(WORDS)
    partial_trees = list(parser.predict_trees(trees, min_confidence=0.3, calibrate=False))
    for tree, partial_tree in zip(trees, partial_trees, strict=True):
        for word, partial_word in zip(tree, partial_tree, strict=True):
            probability = math.exp(tree.scores[word.head, word.id] * parser.ensemble.temperature)
            assert partial_word.head == (word.head if probability >= 0.3 else None)
            assert partial_word.deprel in ("_", probability >= 0.3 and word.deprel)
    assert {head is None for tree in partial_trees for head in tree.heads} == {True, False}


def test_ensemble_needs_same_classes(config, trained_runs):
    with pytest.raises(HeadwiseError, match="their classes for labels differ"):
        Parser.load(trained_runs[0], train_run(config.copy_with(limit_train=2)))


def test_heterogeneous_ensemble(config):
    runs = [
        train_run(config.copy_with(tasks=[])),
        train_run(config.copy_with(encoder="google-t5/t5-small")),
    ]
    uninterrupted = [Parser.load(directory) for directory in runs]
    ensemble = Parser.load(*runs)
    tree = ensemble.parse(WORDS)[0]
    scores = [
        torch.tensor(p.parse(WORDS)[0].scores * p.ensemble.temperature) for p in uninterrupted
    ]
    mean = (scores[0].softmax(0) + scores[1].softmax(0)) / 2
    torch.testing.assert_close(
        torch.tensor(tree.scores * ensemble.ensemble.temperature).exp(), mean
    )
    assert tree.tags == uninterrupted[1].parse(WORDS)[0].tags and tree.has_column("upos")


@pytest.mark.parametrize("name", ["runs/frist", "out/student", "mine/student", "existing/frist"])
def test_mistyped_path_is_not_a_hub_id(name, monkeypatch):
    Path("existing").mkdir()
    monkeypatch.setattr("headwise.serialization.lookup.snapshot_download", None)
    with pytest.raises(HeadwiseError, match=f"there is no run at {name}"):
        Parser.load(name)

import random
import re
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, CommandFailed, run_python

from headwise import Config, HeadwiseError
from headwise.cli.flags import read_config


def load_config(text):
    Path("config.yml").write_bytes(text.encode())
    return Config.load("config.yml")


def test_example_has_defaults():
    text = (ROOT / "config-example.yml").read_text()
    assert yaml.safe_load(text) == Config().model_dump(mode="json")
    assert re.findall(r"^(\w+):.*# \S", text, re.MULTILINE) == list(Config.model_fields)
    assert load_config(text) == Config()


def test_manual_lists_every_key():
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/config.md").read_text("utf-8"))
    assert re.findall(r"\w+", " ".join(cells)) == list(Config.model_fields)


def test_missing_file_gives_defaults(capsys):
    assert read_config([]) == Config()
    assert "No config.yml" in capsys.readouterr().out


def test_flags_override_file():
    load_config("epochs: 5\nbatchsize: 4\nlimit_dev: 7")
    flags = ["--epochs=3", "--betas", "[0.8, 0.9]", "--limit_dev=None"]
    assert read_config(flags) == Config(epochs=3, batchsize=4, betas=(0.8, 0.9))


def test_named_file_must_exist():
    with pytest.raises(HeadwiseError, match="other.yml"):
        read_config(["--config", "other.yml"])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("", {}),
        ("epochs:\nlimit_train: None", {}),
        ("learning_rate: 1e-3", {"learning_rate": 0.001}),
        ("epochs:\xa03", {"epochs": 3}),
        ("treebank: [a, b]", {"treebank": ["a", "b"]}),
        ("treebank: a, b c", {"treebank": ["a", "b c"]}),
        ("treebank: \"['a', 'b']\"", {"treebank": ["a", "b"]}),
        ("tasks: UPOS, labels", {"tasks": ["labels", "upos"]}),
        ("tasks: none", {"tasks": []}),
        ("tasks: None", {}),
        ("cuda_device: 1", {"cuda_device": "1"}),
        ("cuda_device: CPU", {"cuda_device": "cpu"}),
        ("betas: (0.8, 0.9)", {"betas": (0.8, 0.9)}),
        ("transformer_activation: ReLU", {"transformer_activation": "relu"}),
        ("\ufeffepochs: 010\r\nseed: 2\r\n", {"epochs": 10, "seed": 2}),
    ],
)
def test_value_spellings(text, values):
    assert load_config(text) == Config(**values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_size: 3", "Did you mean batchsize"),
        ("epochs: 1\nepochs: 2", "epochs more than once"),
        ("dropout: 1.5", "dropout cannot be '1.5'"),
        ("learning_rate: 0,001", "learning_rate cannot be '0,001'"),
        ("cuda_device: 0,1", "one GPU"),
        ("context_dim: 100", "context_dim cannot be .* multiple of 64"),
        ("epochs:3", "a space after the colon"),
        ("epochs: [", "not valid YAML"),
        ("tasks: [lemma]", "expected all, none, or some of labels"),
        ("mlp_dim: 1000000", "mlp_dim cannot be"),
        ("mlp_layers: 100000000", "mlp_layers cannot be"),
        ("mlp_dim: 10000\nmlp_layers: 100", "exceed the limit"),
        pytest.param("betas: " + "[" * 2000 + "]" * 2000, "nested", id="brackets"),
        ("a: &a [1, 1]\nb: &b [*a, *a]\nbetas: [*b, *b]", "nested"),
    ],
)
def test_invalid_config_message(text, message):
    with pytest.raises(HeadwiseError, match=message):
        load_config(text)


@pytest.mark.parametrize("name", ["best", "cpu", "fast", "few"])
def test_presets_load(name):
    config = Config.load(ROOT / f"configs/{name}.yml")
    assert config.inherit_architecture().architecture == "disentangled"


def test_misspelled_flag_suggestion(run_cli):
    with pytest.raises(CommandFailed, match="'batch_size'. Did you mean batchsize"):
        run_cli("train", "--batch_size=4")
    with pytest.raises(CommandFailed, match="'--batch-size=4'. Did you mean --batchsize"):
        run_cli("train", "--batch-size=4")


def test_fuzzed_file():
    rng = random.Random(0)
    text = "epochs: 3\nbetas: (0.9, 0.98)\ntreebank: [a, b]\n"
    error_count = 0
    for _ in range(1000):
        index = rng.randrange(len(text))
        noise = "".join(rng.choices("\t\n\0 :-,[]{}*&!?|'#~x²", k=2))
        try:
            assert load_config(text[:index] + noise + text[index + rng.randrange(9) :]).epochs > 0
        except HeadwiseError:
            error_count += 1
    assert 0 < error_count < 1000


def test_copy_with_validates():
    with pytest.raises(HeadwiseError, match="epochs cannot be -1"):
        Config().copy_with(epochs=-1)


def test_copy_with_preserves_unset_keys():
    config = Config(epochs=3, head_dim=7).copy_with(seed=1)
    assert config.model_dump(exclude_unset=True) == {"epochs": 3, "seed": 1, "head_dim": 7}


@pytest.mark.parametrize("flag", ["--wandb_examples", "--wandb_examples=True"])
def test_boolean_flag(flag):
    assert read_config([flag]).wandb_examples is True


@pytest.mark.parametrize("command", [[ROOT / "main.py"], ["-m", "headwise", "train"]])
def test_help_does_not_import_torch(command):
    result = run_python("-X", "importtime", *command, "--help")
    assert "--epochs" in result.stdout and " torch" not in result.stderr


def test_version_matches_changelog(run_cli):
    latest = re.search(r"## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]
    assert run_cli("--version") == f"headwise {latest}\n"

import ast
import shutil
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from conftest import ROOT, load_data, read_metrics, run_python, write_config


def test_installed_wheel_trains(config):
    copy_source()
    for name in ("pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, "copy")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target=site"]
    built = run_python("-m", "pip", "install", *options, "./copy", PYTHONPATH=None)
    assert built.returncode == 0, built.stderr
    installed = {path.name for path in Path("site").glob("*.py")}
    assert installed == {path.name for path in ROOT.glob("*.py")} - {"main.py"}

    write_config(config)
    result = run_python("site/bin/headwise", "train", "--treebank", "sample", PYTHONPATH="site")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(list(Path("runs").glob("biaffine-*/model/model.safetensors"))) == 1
    for pattern in ("templates/*", "pretrained/*/model/*", "pretrained/*/README.md"):
        expected = sorted(path.name for path in (ROOT / "headwise").glob(pattern))
        assert sorted(path.name for path in Path("site/headwise").glob(pattern)) == expected != []
    assert list(Path("site/__pycache__").glob("mst.*.nbi"))  # the installed decoder ran, and cached


LAYERS = [
    ["main", "self_train", "cli", "__main__"],
    ["train_ensemble", "server"],
    ["min_train"],
    ["disentangled"],
    ["simplemodel", "biaffine"],
    ["integrations", "review"],
    *[[name] for name in ("parser", "training", "checks", "serialization", "architectures")],
    *[[name] for name in ("model", "segmenter", "data", "evaluation", "encoder")],
    ["conllu", "layers"],
    *[[name] for name in ("trees", "config", "system", "mst")],
]
EXPORTED = {"Config": "config", "Encoder": "encoder", "Parser": "parser", "Sentence": "trees"}


def find_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "headwise":
            yield from (EXPORTED.get(alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_import_layers():
    layer_index = {name: i for i, names in enumerate(LAYERS) for name in names}
    paths = {*ROOT.glob("*.py"), *ROOT.glob("headwise/**/*.py")} - {ROOT / "headwise/__init__.py"}
    graph = {}
    for path in paths:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("headwise.")
        graph[module] = [name.removeprefix("headwise.") for name in find_imports(path)]
        module_layer = layer_index[module.split(".")[0]]
        for name in graph[module]:
            assert layer_index.get(name.split(".")[0], module_layer) >= module_layer, (
                f"{module} imports {name}"
            )
    TopologicalSorter(graph).prepare()  # raises on a cycle, also within one layer
    assert not set(graph["mst"]) & set(graph)


def test_transformers_verbosity_is_restored(trained_runs):
    script = (
        "import sys; from transformers.utils import logging; from headwise import Parser\n"
        "Parser.load(sys.argv[1]).parse([['Hi']])\n"
        "print(logging.get_verbosity(), logging.is_progress_bar_enabled())"
    )
    assert run_python("-c", script, trained_runs[0]).stdout == "30 True\n"


def copy_source():
    ignored = shutil.ignore_patterns("__pycache__")
    Path("copy").mkdir()
    shutil.copytree(ROOT / "headwise", "copy/headwise", ignore=ignored)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, "copy")


def test_assignment_without_solution(config):
    copy_source()
    Path("copy/mst.py").write_text(
        "def decode(scores, lengths):\n"
        "    return [[-1] + list(range(len(matrix) - 1)) for matrix in scores]\n"
    )
    for name in ("biaffine", "disentangled"):  # an installed copy must not stand in
        Path(f"copy/{name}.py").write_text(f"raise ModuleNotFoundError(name='{name}')")
    write_config(config)
    result = run_python("copy/main.py", "--architecture=mlp", "--output_dir=run", PYTHONPATH=None)
    assert (result.returncode, result.stderr) == (0, "")
    chain = [h == k for s in load_data("sample", 1, 20).dev for k, h in enumerate(s.heads)]
    assert read_metrics(Path("run"))[0]["uas"] == pytest.approx(sum(chain) / len(chain))
    assert "needs biaffine.py" in run_python("copy/main.py", PYTHONPATH=None).stderr


def test_parse_without_writable_directory(trained_runs):
    copy_source()
    for blocked in ("copy/__pycache__", "copy/headwise/trees/__pycache__", "home"):
        Path(blocked).touch()  # unlike permissions, a file at this path also blocks root
    env = {"HOME": "home", "XDG_CACHE_HOME": "home/cache", "HEADWISE_CACHE": None}
    command = "-m", "headwise", "parse", trained_runs[0], "--lines", "--confidence"
    result = run_python(*command, stdin="Cows eat", PYTHONPATH="copy", **env)
    assert result.stderr == "" and result.stdout.count("HeadProb") == 2


def test_library_does_not_print():
    for path in set(ROOT.glob("headwise/**/*.py")) - set(ROOT.glob("headwise/cli/*.py")):
        if path.name != "logs.py":
            names = {getattr(node, "id", None) for node in ast.walk(ast.parse(path.read_bytes()))}
            assert "print" not in names, path


@pytest.mark.parametrize(
    ("setup", "expected_count"),
    [
        ("pass", 1),
        ("logging.basicConfig()", 1),
        ("logging.basicConfig(filename='log.txt')", 1),
        ("logging.getLogger('headwise').setLevel(logging.WARNING)", 0),
    ],
)
def test_log_is_shown_once(setup, expected_count):
    script = (
        f"import logging; from headwise import Config; {setup}\n"
        "from headwise.data.treebanks import load_treebank\n"
        "load_treebank(Config(treebank='sample'))"
    )
    result = run_python("-c", script)
    assert (result.stdout + result.stderr).count("Data: 425 train") == expected_count


@pytest.mark.parametrize(("modules", "is_frozen"), [([], True), (["triton"], False)])
def test_final_collection_runs_with_triton(modules, is_frozen):
    script = (
        "import atexit, gc, sys; from headwise.cli.process import command\n"
        "atexit.register(lambda: print(gc.get_freeze_count() > 0))\n"
        f"with command(): sys.modules.update(dict.fromkeys({modules}, sys))"
    )
    assert run_python("-c", script).stdout == f"{is_frozen}\n"

"""The real `datasets` and `huggingface_hub` against a stand-in for the Hub on loopback."""

import json
import re
import socket
from pathlib import Path

import datasets
import pytest
import yaml
from conftest import COMMIT, SAMPLE, UD, load_data, needs_ud, run_python, serve_hub

from headwise.data.hub import RELEASE, REPOSITORY

COLUMNS = ["tokens", "lemmas", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
FIELDS = ["id", "form", "lemma", *COLUMNS[2:]]
TOKEN_FIELDS = ["id", "form", "feats", "misc"]
LOAD_SCRIPT = """
import json, pathlib, sys
from headwise import Config
from headwise.cli.process import command
from headwise.data.treebanks import load_treebank
with command():
    data = load_treebank(Config(treebank=sys.argv[1], tasks=sys.argv[2]))
    pathlib.Path("loaded.json").write_text(json.dumps(data, default=str))
"""


def convert_to_parquet(conllu_file, old_schema):
    rows = []
    for block in conllu_file.read_text(encoding="utf-8").strip().split("\n\n"):
        lines = [line.split("\t") for line in block.split("\n") if not line.startswith("#")]
        words = [line[1:] for line in lines if line[0].isdigit()]
        row = dict(zip(COLUMNS, map(list, zip(*words, strict=True)), strict=True))
        for column in ("xpos", "feats", "deps", "misc"):
            row[column] = [None if value == "_" else value for value in row[column]]
        row["head"] = row["head"] if old_schema else [int(head) for head in row["head"]]
        nulled = [[None if value == "_" else value for value in line] for line in lines]
        others = [dict(zip(FIELDS, line, strict=True)) for line in nulled]
        row["mwt"] = [
            {key: fields[key] for key in TOKEN_FIELDS} for fields in others if "-" in fields["id"]
        ]
        row["empty_nodes"] = [fields for fields in others if "." in fields["id"]]
        row["comments"] = []
        for comment in re.findall("(?m)^# (.*)", block):
            key, _, value = comment.partition(" = ")
            if key in ("sent_id", "text"):
                row[key], comment = value, f"__{key.upper()}__"
            row["comments"].append(comment)
        rows.append(row)
    text = datasets.Value("string")
    types = dict.fromkeys([*COLUMNS, "comments"], text)
    types |= {"mwt": dict.fromkeys(TOKEN_FIELDS, text), "empty_nodes": dict.fromkeys(FIELDS, text)}
    if old_schema:
        tags = "NOUN PUNCT ADP NUM SYM SCONJ ADJ PART DET CCONJ PROPN PRON X _ ADV INTJ VERB AUX"
        types["upos"] = datasets.ClassLabel(names=tags.split())
    else:
        types["head"] = datasets.Value("int16")
    features = datasets.Features({name: datasets.List(kind) for name, kind in types.items()})
    features.update(sent_id=text, text=text)
    datasets.Dataset.from_list(rows, features).to_parquet("split.parquet")
    return Path("split.parquet").read_bytes()


def serve_treebank(directory, old_schema=False, rate_limited_count=0):
    """A Hub whose en_ewt holds the directory's sentences, at the pinned release only."""
    paths = {split: f"parquet/en_ewt/{split}.parquet" for split in ("train", "dev")}
    files = {
        p: convert_to_parquet(next(directory.glob(f"*{s}.conllu")), old_schema)
        for s, p in paths.items()
    }
    data_files = [{"split": split, "path": path} for split, path in paths.items()]
    card = {"configs": [{"config_name": "en_ewt", "data_files": data_files}]}
    files["README.md"] = f"---\n{yaml.dump(card)}---\n".encode()
    listing = [{"type": "file", "path": p, "size": len(b), "oid": "0"} for p, b in files.items()]
    info = json.dumps({"id": REPOSITORY, "sha": COMMIT, "cardData": card}).encode()
    api = f"/api/datasets/{REPOSITORY}"
    pages = {f"/datasets/{REPOSITORY}/resolve/{COMMIT}/{p}": body for p, body in files.items()}
    pages |= {f"{api}/revision/{RELEASE}": info, f"{api}/revision/{COMMIT}": info}
    for below in ("", "/parquet", "/parquet/en_ewt"):
        inside = [entry for entry in listing if f"/{entry['path']}".startswith(below)]
        pages[f"{api}/tree/{COMMIT}{below}"] = json.dumps(inside).encode()

    return serve_hub(pages, rate_limited_count)


def load_in_subprocess(name, endpoint, tasks="labels"):
    return run_python(
        "-c", LOAD_SCRIPT, name, tasks, HF_ENDPOINT=endpoint, HF_HOME="hf", HF_HUB_OFFLINE=None
    )


@pytest.mark.parametrize(
    ("directory", "old_schema"),
    [(SAMPLE, False), (SAMPLE, True), pytest.param(UD / "UD_English-EWT", False, marks=needs_ud)],
)
def test_hub_equals_files(directory, old_schema):
    with serve_treebank(directory, old_schema) as endpoint:
        result = load_in_subprocess("en_ewt", endpoint)
    assert (result.returncode, result.stderr) == (0, "")
    train, dev, source, _ = json.loads(Path("loaded.json").read_text())
    assert [train, dev] == json.loads(json.dumps(load_data(str(directory))[:2], default=str))
    assert COMMIT in source
    assert "\tNOUN\t" in Path(f"cache/treebanks/{RELEASE}/en_ewt/dev.conllu").read_text()
    assert load_in_subprocess("en_ewt", endpoint).returncode == 0  # without the server


def test_unknown_config_suggestion():
    with serve_treebank(SAMPLE) as endpoint:
        assert "Did you mean en_ewt?" in load_in_subprocess("en_etw", endpoint).stderr


@pytest.mark.parametrize("silent", [False, True])
def test_unreachable_hub_message(silent):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if silent:
            server.listen()
        result = load_in_subprocess("en_ewt", f"http://127.0.0.1:{server.getsockname()[1]}")
    assert result.returncode == 1 and not Path("loaded.json").exists()
    assert result.stderr.startswith("error: cannot download en_ewt")
    assert "local UD directory" in result.stderr and "--treebank sample" in result.stderr


def test_missing_text_is_downloaded():
    directory = Path(f"cache/treebanks/{RELEASE}/en_ewt")
    directory.mkdir(parents=True)
    (directory / "commit").write_text("earlier")
    for split in ("train", "dev"):
        (directory / f"{split}.conllu").write_text("1\tHi\t_\t_\t_\t_\t0\troot\t_\t_\n")
    with serve_treebank(SAMPLE) as endpoint:
        assert "commit earlier" in load_in_subprocess("en_ewt", endpoint).stdout
        assert COMMIT in load_in_subprocess("en_ewt", endpoint, tasks="all").stdout
    assert "# text = " in (directory / "train.conllu").read_text("utf-8")


def test_rate_limit_is_retried():
    with serve_treebank(SAMPLE, rate_limited_count=1) as endpoint:
        result = load_in_subprocess("en_ewt", endpoint)
    assert (result.returncode, result.stderr) == (0, "")
    assert "rate limit" in result.stdout
    assert Path("loaded.json").exists()

"""The shipped model, and runs on several languages."""

import re
import shlex
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from conftest import (
    DEV,
    ROOT,
    CommandFailed,
    is_valid_ud,
    load_data,
    read_metrics,
    train_run,
)

from headwise import Config, HeadwiseError, Parser, Sentence
from headwise.config import PRETRAINED_DIRECTORY
from headwise.conllu import read_conllu, write_conllu

RUN = PRETRAINED_DIRECTORY / "multilingual"
TEXT_BY_LANGUAGE = {
    "en": "The children were playing in the garden when it started to rain.",
    "de": "Die Kinder spielten im Garten, als es zu regnen begann.",
    "fr": "Les enfants jouaient dans le jardin quand il a commencé à pleuvoir.",
    "ru": "Дети играли в саду, когда начался дождь.",
    "tr": "Yağmur başladığında çocuklar bahçede oynuyordu.",
    "ja": "雨が降り始めたとき、子供たちは庭で遊んでいました。",
}
HINDI = "बच्चे बगीचे में खेल रहे थे और बारिश शुरू हो गई।"


@pytest.fixture(scope="module")
def parser():
    return Parser.load("multilingual", cuda_device="cpu", precision="fp32")


def test_files():
    paths = list((RUN / "model").iterdir())
    assert {path.suffix for path in paths} == {".json", ".safetensors"}
    assert sum(path.stat().st_size for path in paths) <= 40e6


def test_card_lists_every_treebank(parser):
    card = (RUN / "README.md").read_text("utf-8")
    names = Config.load(ROOT / "configs/multilingual.yml").treebank
    assert [name for name in names if f"`{name}`" not in card] == []
    assert sorted(name.partition("_")[0] for name in names) == parser.languages


def test_languages_are_identified(parser):
    sentences = parser.parse_text("\n\n".join(TEXT_BY_LANGUAGE.values()))
    assert {sentence.language: sentence.text for sentence in sentences} == TEXT_BY_LANGUAGE


def test_german_sentence(parser):
    (tree,) = parser.parse_text("Die Kinder spielen im Garten.")
    assert tree.words == ["Die", "Kinder", "spielen", "in", "dem", "Garten", "."]
    assert tree.lemmas == ["der", "Kind", "spielen", "in", "der", "Garten", "."]
    assert tree.heads == [2, 3, 0, 6, 6, 3, 3]
    assert "Number=Plur" in tree.feats[1]


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("Hi Andrea, the wine is mellow.", "en", {"Andrea", "mellow"}),
        ("We’re late, and I’ll call.", "en", {"be", "will"}),
        ("L’homme est parti.", "fr", {"le", "homme"}),
        ("La casa es grande.", "es", {"el", "casa", "ser"}),
        ("İnekler ve ışıklar. Işıklar yandı.", "tr", {"inek", "ışık"}),
    ],
)
def test_lemmas(parser, text, language, expected):
    assert {word.lemma for tree in parser.parse_text(text, language) for word in tree} >= expected


def test_kept_tag_decides_lemma(parser):
    sentence = Sentence(["She", "is", "very", "worried"], tags=["_", "_", "_", "VERB"])
    (tree,) = parser.annotate_sentences([sentence], language="en")
    assert tree.lemmas[3] == "worry"
    assert "VerbForm=" in tree.feats[3]


def test_other_language(caplog):
    parser = Parser.load("multilingual", cuda_device="cpu")
    for tree in parser.parse([HINDI.split()] * 2):
        assert (tree.language, tree.heads.count(0), tree.tags[0]) == ("und", 1, "NOUN")
        assert not tree.has_column("lemmas")
    assert caplog.text.count("is in none of the run's 43 languages") == 1


def test_language_override(parser):
    (tree,) = parser.parse([TEXT_BY_LANGUAGE["de"].split()], language="nl")
    assert tree.language == "nl"
    with pytest.raises(HeadwiseError, match="UD code such as de, not 'German'"):
        parser.parse_text("Hallo", language="German")


def test_output_is_valid_ud(run_cli):
    Path("in.txt").write_text("\n\n".join([*TEXT_BY_LANGUAGE.values(), HINDI]), "utf-8")
    run_cli("parse", "multilingual", "--raw", "in.txt", "-o", "out.conllu")
    assert is_valid_ud("out.conllu")


def test_directory_wins(trained_runs):
    shutil.copytree(trained_runs[0], "multilingual")
    assert len(Parser.load("multilingual").languages) == 1


def test_missing_run_suggests_it(run_cli):
    with pytest.raises(CommandFailed, match="name the run multilingual"):
        run_cli("parse", "nowhere", DEV)


def test_init_from_needs_no_other_setting():
    config = Config(init_from="multilingual", treebank="sample", limit_train=8, limit_dev=10)
    directory = train_run(config.copy_with(epochs=1))
    assert read_metrics(directory)[0]["las"] > 0.7
    (tree,) = Parser.load(directory).parse_text("It didn't rain.")
    assert tree.words == ["It", "did", "n't", "rain", "."]


def write_treebank(name, trees):
    Path(name).mkdir()
    write_conllu(f"{name}/{name}-ud-train.conllu", trees)
    write_conllu(f"{name}/{name}-ud-dev.conllu", trees[:10])


def test_small_language_is_repeated():
    (tree,) = read_conllu(DEV)[:1]
    for name, size in [("aa_x", 4), ("bb_x", 36), ("cc_x", 90)]:
        write_treebank(name, [tree] * size)
    data = load_data(["aa_x", "bb_x", "cc_x"], limit_per_treebank=50)
    assert Counter(tree.language for tree in data.train) == {"aa": 12, "bb": 36, "cc": 50}


def test_each_treebank_is_scored(config):
    trees = read_conllu(DEV)
    write_treebank("aa_x", trees[:20])
    write_treebank("bb_x", trees[20:40])
    row = read_metrics(train_run(config.copy_with(treebank=["aa_x", "bb_x"], epochs=1)))[0]
    assert row["aa_x/uas"] != row["bb_x/uas"]
    assert row["uas"] == pytest.approx(fmean([row["aa_x/uas"], row["bb_x/uas"]]))


def follow_manual(page, run_cli):
    """Run the page's commands and Python blocks in order. Return the variables that they set."""
    variables = {}
    text = (ROOT / "docs" / page).read_text("utf-8")
    for language, block in re.findall(r"(?s)```(sh|python)\n(.*?)```", text):
        if language == "python":
            exec(block, variables)
        else:
            run_cli(*shlex.split(block)[1:])
    return variables


def test_corpus_manual(run_cli):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("The window was broken by the boy. The car was stolen.")
    Path("texts/b.txt").write_text("The boy broke the window.")
    variables = follow_manual("corpus.md", run_cli)
    assert list(variables["passives_by_file"]) == [2, 0]
    assert variables["agents_by_file"] == {"a.txt": 1, "b.txt": 0}


def test_treebank_manual(run_cli):
    texts = [tree.text for tree in read_conllu(DEV)]
    Path("batch-1.txt").write_text("\n\n".join(texts[:12]), "utf-8")
    Path("batch-2.txt").write_text(TEXT_BY_LANGUAGE["en"])
    follow_manual("treebank.md", run_cli)
    assert "<svg" in Path("review.html").read_text("utf-8")
    (tree,) = read_conllu("batch-2.conllu")
    assert (tree[3].form, tree[3].upos, tree[3].head) == ("playing", "VERB", 0)

"""XPOS, features and lemmas."""

import json
import random

import pytest
import torch
from conftest import (
    DEV,
    UD,
    add_synthetic_columns,
    build_parser_model,
    load_data,
    needs_ud,
    read_best_metrics,
    train_run,
)
from udtools import udeval

from headwise import Parser, Sentence
from headwise.conllu import read_conllu, write_conllu
from headwise.model.columns import ColumnHeads
from headwise.model.lemmas import EditTreeIndex, Orthography, find_edit_tree
from headwise.model.vocabulary import LabelVocabulary
from headwise.model.word_features import pack_words
from headwise.trees.sentence import COLUMNS

ENGLISH = Orthography()
TURKISH = Orthography(has_dotless_i=True)


def lemmatize(form, training_pairs, orthography=ENGLISH):
    """Return the lemmas that the edit trees of `training_pairs` give `form`."""
    trees = [find_edit_tree(*pair, orthography) for pair in training_pairs]
    return set(EditTreeIndex(dict(enumerate(trees)), orthography).find_lemmas(form))


@pytest.mark.parametrize("orthography", [ENGLISH, TURKISH])
def test_edit_tree_round_trip(orthography):
    rng = random.Random(0)
    for _ in range(2000):
        form, lemma = ("".join(rng.choices("abAIıßİé-1", k=rng.randint(1, 7))) for _ in range(2))
        assert lemma in lemmatize(form, [(form, lemma)], orthography)


@pytest.mark.parametrize(
    ("training_pair", "form", "expected"),
    [
        (("Cities", "city"), "Ponies", {"pony"}),
        (("gemacht", "machen"), "gesagt", {"sagen"}),
        (("Bäume", "Baum"), "Säume", {"Saum"}),  # two shared substrings
        (("walked", "walk"), "MICE", set()),  # it checks the letters that it removes
        (("'ll", "will"), "’ll", {"will"}),
        (("cafés", "café"), "the\u0301s", {"thé"}),  # in NFC
    ],
)
def test_edit_tree_generalizes(training_pair, form, expected):
    assert lemmatize(form, [training_pair]) == expected


@pytest.mark.parametrize(("form", "expected"), [("İnekler", "inek"), ("Işıkler", "ışık")])
def test_turkish_casing(form, expected):
    assert Orthography.from_lemmas(["ışık", "ev"]) == TURKISH
    assert lemmatize(form, [("Evler", "ev")], TURKISH) == {expected}


@pytest.mark.parametrize(
    ("form", "tag", "expected"),
    [
        ("went", "VERB", "go"),
        ("WENT", "VERB", "go"),
        ("found", "VERB", "found"),  # the classifier could have chosen "find"
        ("saw", "VERB", "see"),  # no edit tree gives "see"
        ("went", "NOUN", "went"),
        ("’re", "VERB", "be"),
    ],
)
def test_lexicon_overrides_unseen_lemma(form, tag, expected):
    words = ["saw", "saw", "saw", "went", "'re", "found", "found", "found", "bound"]
    gold_lemmas = ["see", "see", "saw", "go", "be", "find", "find", "found", "bind"]
    tree = Sentence(words, tags=["VERB"] * len(words), lemmas=gold_lemmas)
    columns = ColumnHeads(LabelVocabulary.from_trees([tree], ["upos", "lemmas"], 4), dropout=0)
    lemmas = [form]
    used_keys = columns.correct_lemmas([Sentence([form], tags=[tag])], lemmas)
    assert lemmas == [expected]
    assert len(used_keys) == (form != expected)


def test_lexicon_omits_irregular_lemmas():
    lemma_by_form = {
        "Andrea": "AndreaBertone@ENRON",
        "Bertone@ENRON": "_",
        "mellow": "melodramatic",
        "Ann@example.org": "ann@example.org",
        "http://A.org": "http://a.org",
        "went": "go",
    }
    tree = Sentence(
        list(lemma_by_form),
        heads=[0, 1, 1, 1, 1, 1],
        labels=["root", "goeswith", "dep", "dep", "dep", "dep"],
        lemmas=list(lemma_by_form.values()),
        feats=[None, None, "Typo=Yes", None, None, None],
    )
    assert list(LabelVocabulary.from_trees([tree], ["lemmas"], 4).lexicon.values()) == ["go"]


def test_url_is_its_own_lemma(all_tasks_run):
    words = ["See", "http://Example.org/Cats", "or", "Ann@Example.org"]
    (tree,) = Parser.load(all_tasks_run).parse([words])
    assert tree.lemmas[1::2] == words[1::2]


def test_columns_are_consistent(all_tasks_run):
    def collect_combinations(trees):
        return {(word.upos, word.xpos, word.feats) for tree in trees for word in tree}

    train = read_conllu(all_tasks_run.parent / "train.conllu")
    rng = random.Random(0)
    words = [word for tree in train for word in tree.words]
    predicted = Parser.load(all_tasks_run).parse([rng.choices(words, k=10) for _ in range(100)])
    assert collect_combinations(predicted) <= collect_combinations(train)


def test_saved_lexicon_is_pruned(all_tasks_run):
    trees = read_conllu(all_tasks_run.parent / "train.conllu")
    full_lexicon = LabelVocabulary.from_trees(trees, ["upos", "lemmas"], 4).lexicon
    parser = Parser.load(all_tasks_run)
    vocabulary = parser.models[0].columns.vocabulary
    assert len(vocabulary.lexicon) < len(full_lexicon) / 10
    pruned_lemmas = [tree.lemmas for tree in parser.predict_trees(trees)]
    vocabulary.lexicon = {key.replace("und", "mis", 1): v for key, v in full_lexicon.items()}
    assert pruned_lemmas == [tree.lemmas for tree in parser.predict_trees(trees)]


def test_all_columns_are_learned(all_tasks_run):
    metrics = read_best_metrics(all_tasks_run)
    assert min(metrics["xpos"], metrics["upos"]) > 0.8
    assert min(metrics["feats"], metrics["lemmas"]) > 0.96


def test_all_columns_are_saved(all_tasks_run):
    dev = read_conllu(all_tasks_run.parent / "dev.conllu")
    assert Parser.load(all_tasks_run).evaluate(dev) == read_best_metrics(all_tasks_run)


@pytest.mark.parametrize(
    ("treebank", "tasks", "expected"),
    [
        ("all.conllu", ["labels", "upos"], {"labels", "upos"}),
        ("all.conllu", ["lemmas"], {"lemmas"}),
        ("sample", ["labels", "xpos", "feats", "lemmas"], {"labels"}),
    ],
)
def test_only_trained_columns_are_predicted(config, treebank, tasks, expected):
    write_conllu("all.conllu", add_synthetic_columns(load_data("sample").dev))
    directory = train_run(config.copy_with(treebank=treebank, tasks=tasks))
    (tree,) = Parser.load(directory).parse([["a", "cat"]])
    assert set(filter(tree.has_column, COLUMNS)) == expected


def test_known_values_are_kept(all_tasks_run, run_cli):
    sentence = Sentence(
        ["The", "dogs", "and", "cats"],
        tags=["_", "NOUN", "ODD", "_"],
        lemmas=["mine", "_", "_", "_"],
        feats=["Mine=Yes", None, None, None],
    )
    write_conllu("in", [sentence])
    run_cli("parse", all_tasks_run, "in", "-o", "out")
    (tree,) = read_conllu("out")
    assert tree.lemmas == ["mine", "dog", "and", "cat"]
    assert "_" not in tree.xpos
    assert tree.tags[1:] == ["NOUN", "ODD", "NOUN"]
    assert tree.feats == ["Mine=Yes", "_", "_", "Number=Plur"]  # the file gives dogs no features


@pytest.mark.parametrize(
    ("files", "expected"),
    [(["tagged"], "Number=Plur"), (["tagged", "featured"], "Number=Plur"), (["both"], "_")],
)
def test_empty_features_depend_on_own_file(all_tasks_run, run_cli, monkeypatch, files, expected):
    monkeypatch.setattr("headwise.parser.CHUNK_SIZE", 2)
    tagged = Sentence(["the", "dogs"], tags=["DET", "NOUN"])
    featured = Sentence(["cats"], tags=["NOUN"], feats=["Mine=Yes"])
    write_conllu("tagged", [tagged])
    write_conllu("featured", [featured])
    write_conllu("both", [tagged, Sentence(["untagged"]), tagged, featured])
    run_cli("parse", all_tasks_run, *files, "-o", "out")
    trees = read_conllu("out")
    assert trees[0].feats[1] == expected
    assert [tree.words for tree in trees] == [s.words for f in files for s in read_conllu(f)]


@needs_ud
def test_column_metrics_equal_ud_scorer(run_cli):
    gold_path = UD / "UD_French-Sequoia/fr_sequoia-ud-dev.conllu"
    rng = random.Random(0)
    trees = read_conllu(gold_path)
    for tree in trees:
        for column in (tree.lemmas, tree.feats, tree.tags):
            column[rng.randrange(len(tree))] = rng.choice(column)
    write_conllu("predicted", trees)
    expected = udeval.evaluate(*map(udeval.load_conllu_file, [str(gold_path), "predicted"]))
    metrics = json.loads(run_cli("evaluate", "predicted", gold_path, "--json"))
    for key, name in [("lemmas", "Lemmas"), ("feats", "UFeats"), ("upos", "UPOS")]:
        assert metrics[key] == pytest.approx(expected[name].f1, abs=1e-5)
        assert metrics[key] < 0.99


def test_spelling_buckets_are_inherited(config, monkeypatch):
    write_conllu("train.conllu", add_synthetic_columns(read_conllu(DEV)))
    config = config.copy_with(treebank="train.conllu", tasks="upos,lemmas", epochs=1)
    with monkeypatch.context() as patch:
        patch.setattr("headwise.model.vocabulary.LARGE_FORM_COUNT", 10)
        first_run = train_run(config)
    second_run = train_run(config.copy_with(init_from=first_run, learning_rate=1e-9))
    first, second = (Parser.load(run).models[0].columns for run in (first_run, second_run))
    assert len(first.words.clues.weight) == 2**16
    torch.testing.assert_close(second.words.clues.weight, first.words.clues.weight)


def test_transfer_matches_classes_by_name(config):
    def build_heads(labels, tags):
        vocabulary = LabelVocabulary(
            version=2, width=4, classes={"labels": labels, "upos": tags}, lexicon={}
        )
        return ColumnHeads(vocabulary, dropout=0)

    old = build_heads(["det", "obj", "root"], ["X"])
    new = build_heads(["clf", "root", "det"], ["NOUN", "X"])
    new.transfer_weights(old.vocabulary, old.state_dict())
    parser = build_parser_model(torch.nn.Identity(), config.encoder)
    batch = parser.batch(parser.examples([Sentence(["Cows", "eat"])]))
    words = pack_words(torch.randn(1, 3, 4), torch.tensor([[0, 0, 1]]), batch)
    for task, old_indices, new_indices in [("labels", [0, 2], [2, 1]), ("upos", [0], [1])]:
        torch.testing.assert_close(
            new.score_column(task, words, batch.sentences)[:, new_indices],
            old.score_column(task, words, batch.sentences)[:, old_indices],
        )

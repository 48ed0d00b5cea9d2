"""Known values as constraints: parse --keep and Parser.annotate_sentences."""

import itertools
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import DEV, CommandFailed, run_python

from headwise import HeadwiseError, Parser, Sentence
from headwise.conllu import read_conllu, write_conllu
from headwise.trees.constraints import find_tree_error

WORDS = ["The", "dogs", "bark"]


@pytest.fixture(scope="module")
def parser(all_tasks_run):
    return Parser.load(all_tasks_run, cuda_device="cpu")


def is_tree(heads):
    def reaches_root(word):
        for _ in heads:
            word = heads[word - 1] if word else 0
        return word == 0

    return heads.count(0) == 1 and all(map(reaches_root, range(1, len(heads) + 1)))


def list_completions(known_heads):
    """Return every single-root tree that has the known heads."""
    choices = [range(len(known_heads) + 1) if head is None else [head] for head in known_heads]
    return [list(heads) for heads in itertools.product(*choices) if is_tree(heads)]


def generate_heads(rng):
    length = rng.randint(1, 5)
    return [rng.randint(0, length) if rng.random() < 0.4 else None for _ in range(length)]


def test_tree_error_equals_brute_force():
    rng = random.Random(0)
    for heads in (generate_heads(rng) for _ in range(300)):
        assert (find_tree_error(heads) is None) == bool(list_completions(heads)), heads


def test_kept_heads_equal_brute_force(parser):
    rng = random.Random(0)
    vocabulary = [word for tree in read_conllu(DEV) for word in tree.words]
    all_heads = filter(list_completions, (generate_heads(rng) for _ in range(150)))
    sentences = [Sentence(rng.choices(vocabulary, k=len(heads)), heads) for heads in all_heads]
    free_trees = parser.parse([sentence.words for sentence in sentences])
    trees = parser.annotate_sentences(sentences, keep="heads")
    assert sum(tree.heads != free.heads for tree, free in zip(trees, free_trees, strict=True)) > 10
    for sentence, free, tree in zip(sentences, free_trees, trees, strict=True):
        completions = list_completions(sentence.heads)
        word_ids = list(range(1, len(sentence) + 1))
        scores = [float(free.scores[heads, word_ids].sum()) for heads in completions]
        assert scores[completions.index(tree.heads)] == pytest.approx(max(scores), abs=1e-3)

        weights = [math.exp(score - max(scores)) for score in scores]
        for k, confidence in enumerate(tree.confidence):
            matches = [heads[k] == tree.heads[k] for heads in completions]
            expected = sum(itertools.compress(weights, matches)) / sum(weights)
            assert confidence == pytest.approx(expected, abs=1e-3)


def test_invalid_heads_are_all_reported(all_tasks_run, run_cli):
    all_heads = [[2, 1, None], [2, 3, 0], [0, 0, None], [9, None, None]]
    write_conllu("in", [Sentence(WORDS, heads) for heads in all_heads])
    pattern = r"(?s)in, line 1:.*cycle.*in, line 9:.*one root.*in, line 13:.*from 0 to 3"
    with pytest.raises(CommandFailed, match=pattern):
        run_cli("parse", all_tasks_run, "in", "--keep=heads", "-o", "out")
    assert not Path("out").exists()


def test_kept_tag_conditions_later_columns(parser):
    noun, verb = parser.annotate_sentences(
        [Sentence(WORDS, tags=["_", tag, "_"]) for tag in ("NOUN", "VERB")]
    )
    assert noun[1][2:6] == ("dog", "NOUN", "NS", "Number=Plur")
    assert verb[1][2:6] == ("dogs", "VERB", "V", "_")


def test_kept_xpos_conditions_tag(parser):
    (tree,) = parser.annotate_sentences([Sentence(WORDS, xpos=["_", "V", "_"])])
    assert tree.tags[1] == "VERB"


def test_kept_root_label_gets_head_0(parser):
    (tree,) = parser.annotate_sentences([Sentence(WORDS, labels=["root", "_", "_"])], "labels")
    assert tree.heads[0] == 0


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, (False, False, True)),
        ("none", (False, False, False)),
        ("all", (True, True, True)),
        ("heads, labels", (True, True, False)),
        (["upos"], (False, False, True)),
    ],
)
def test_kept_columns(parser, keep, expected):
    sentence = Sentence(WORDS, [0, 1, 2], ["root", "mine", "mine"], ["X", "X", "X"])
    original = replace(sentence)
    (tree,) = parser.annotate_sentences([sentence], keep)
    columns = ("heads", "labels", "tags")
    assert tuple(getattr(tree, name) == getattr(original, name) for name in columns) == expected
    assert sentence == original


def test_keep_all_is_idempotent(all_tasks_run, run_cli):
    run_cli("parse", all_tasks_run, DEV, "--keep=none", "-o", "parsed")
    assert run_cli("parse", all_tasks_run, "parsed", "--keep=all") == Path("parsed").read_text()


def test_unknown_column_name(parser):
    with pytest.raises(HeadwiseError, match="not 'head'. Did you mean heads"):
        parser.annotate_sentences([Sentence(WORDS)], keep="head")


def test_counts_are_reported(all_tasks_run):
    write_conllu("in", [Sentence(WORDS, [0, None, None], tags=["DET", "X", "_"])])
    result = run_python("-m", "headwise", "parse", all_tasks_run, "in")
    assert result.stderr == "Kept 2 known values, and replaced 1, of which 1 changed.\n"

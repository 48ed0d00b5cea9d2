"""From a model's subword scores to word scores, the loss and the metrics."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from conftest import DEV, SAMPLE, build_parser_model

from headwise import Sentence
from headwise.conllu import read_conllu
from headwise.encoder.batches import IGNORE, MAX_PAIRS, shuffle_by_length
from headwise.evaluation.metrics import compute_metrics
from headwise.model.columns import ColumnHeads
from headwise.model.vocabulary import LabelVocabulary
from min_train import evaluate

SENTENCES = [
    Sentence(
        ["Unbelievably", "loud", "parrots", "."],
        [2, 3, 0, 3],
        ["advmod", "amod:x", "root", "punct"],
        ["ADV", "ADJ", "NOUN", "PUNCT"],
    ),
    Sentence(["Hi"], [0], ["root"], ["INTJ"]),
]


class Scorer(torch.nn.Module):
    """Arbitrary scores that depend on a pair's ids and positions alone, masked with -inf."""

    token_states = "states"

    def __init__(self):
        super().__init__()
        self.states = torch.nn.Identity()

    def forward(self, x, attention_mask):
        self.states((x[..., None] * torch.arange(1, 9)).sin())
        positions = torch.arange(x.shape[1])
        scores = (x[:, :, None] * 0.37 + x[:, None] * positions[:, None] * 0.11 + positions).sin()
        scores = scores - 0.2 * (positions[:, None] - positions).abs()
        return scores.masked_fill(attention_mask[:, :, None] == 0, -torch.inf)


@pytest.fixture
def parser(tiny_encoder):
    torch.manual_seed(0)
    parser = build_parser_model(Scorer(), tiny_encoder)
    parser.columns = ColumnHeads(
        LabelVocabulary.from_trees(SENTENCES, ["labels", "upos"], 8), dropout=0
    )
    return parser


def compute_losses(parser, sentences):
    batch = parser.batch(parser.examples(sentences))
    output = parser(batch)
    head_loss = F.cross_entropy(output.edges, batch.heads, ignore_index=IGNORE, reduction="sum")
    return torch.stack([head_loss, parser.compute_column_loss(batch, output)])


def evaluate_sentences(parser, sentences):
    return evaluate(parser, [parser.batch(parser.examples(sentences))])


def test_word_score_is_block_mean(parser):
    batch = parser.batch(parser.examples(SENTENCES))
    subwords, words = Scorer()(batch.x, batch.attention_mask), parser(batch).edges
    for b, n in enumerate(batch.lengths):
        for i, k in itertools.product(range(5), range(n)):
            block = subwords[b][batch.word_of[b] == i][:, batch.word_of[b] == k]
            expected = block.mean().item() if i < n and i != k else -torch.inf
            assert words[b, i, k].item() == pytest.approx(expected, abs=1e-5)


def test_loss_is_additive(parser):
    first, second = (compute_losses(parser, [sentence]) for sentence in SENTENCES)
    torch.testing.assert_close(compute_losses(parser, SENTENCES), first + second)
    assert first.min() > 0
    assert second[0] == 0  # a single word can only choose the root


def split_annotation(tree):
    """Return two partial trees that together have the annotation of `tree`."""
    return [
        Sentence(
            tree.words,
            first.heads[:2] + second.heads[2:],
            first.labels[:2] + second.labels[2:],
            first.tags[:2] + second.tags[2:],
        )
        for first, second in itertools.permutations([tree, Sentence(tree.words)])
    ]


def test_unknown_values_have_no_loss(parser):
    halves = split_annotation(SENTENCES[0])
    torch.testing.assert_close(
        compute_losses(parser, SENTENCES[:1]), compute_losses(parser, halves)
    )


def test_unknown_values_are_not_scored(parser):
    halves = split_annotation(SENTENCES[0])
    _, uas, trees = evaluate_sentences(parser, SENTENCES[:1])
    whole, first, second = (compute_metrics([gold], trees) for gold in (SENTENCES[0], *halves))
    assert any(whole.values())
    assert all(whole[key] == (first[key] + second[key]) / 2 for key in ("uas", "las", "upos"))
    assert evaluate_sentences(parser, halves)[1] == uas


@pytest.mark.parametrize("trees", [SENTENCES, SENTENCES[1:]], ids=["several labels", "root alone"])
@pytest.mark.parametrize("root_bias", [-100, 100])
def test_root_label_matches_head_0(parser, trees, root_bias):
    parser.columns = ColumnHeads(LabelVocabulary.from_trees(trees, ["labels"], 8), dropout=0)
    root_index = parser.columns.class_indices["labels"]["root"]
    parser.columns.classifiers["labels"].bias.data[root_index] = root_bias
    for tree in evaluate_sentences(parser, read_conllu(DEV))[2]:
        assert [label == "root" for label in tree.labels] == [head == 0 for head in tree.heads]


def test_shuffle_by_length(parser):
    examples = parser.examples(read_conllu(SAMPLE / "en_sample-ud-train.conllu"))
    lengths = [len(example.ids) for example in examples]
    groups = shuffle_by_length(lengths, 16)
    assert sorted(i for group in groups for i in group) == list(range(len(examples)))
    assert sum(lengths) > 0.85 * sum(len(g) * max(lengths[i] for i in g) for g in groups)
    assert groups != shuffle_by_length(lengths, 16)


def test_batch_pairs_are_bounded(parser):
    lengths = [3] * 20 + [600] * 14 + [2500]
    batches = parser.make_batches(parser.examples([Sentence(["a"] * n) for n in lengths]), 16)
    assert sum(len(b.x) for b in batches) == len(lengths)
    assert all(len(b.x) == 1 or b.x.numel() * b.x.shape[1] <= MAX_PAIRS for b in batches)


def test_root_accuracy_is_greedy(parser):
    gold = read_conllu(DEV)
    matches = []
    for sentence in gold:
        greedy_heads = parser(parser.batch(parser.examples([sentence]))).edges[0].argmax(dim=0)
        matches += [greedy_heads[k] == head for k, head in enumerate(sentence.heads, start=1)]
    root_accuracy, uas, _ = evaluate_sentences(parser, gold)
    assert root_accuracy == pytest.approx(sum(matches) / len(matches)) != uas


def test_loop_agrees_with_metrics(parser):
    gold = read_conllu(DEV)
    root_accuracy, uas, trees = evaluate_sentences(parser, gold)
    metrics = compute_metrics(gold, trees)
    assert (root_accuracy, uas) == (metrics["root_accuracy"], metrics["uas"])

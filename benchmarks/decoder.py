"""Time mst.decode against ufal.chu_liu_edmonds, on random scores and on a trained model's."""

from timeit import timeit

import numpy as np
from ufal.chu_liu_edmonds import chu_liu_edmonds

import mst
from headwise import Parser, Sentence

SIZES = (5, 15, 30, 120, 500, 1000)  # nodes: the words and the root


def compare_decoders(score_type: str, scores: np.ndarray) -> None:
    transposed = np.ascontiguousarray(scores.transpose(0, 2, 1), np.float64)  # as ufal takes them
    n = scores.shape[1]
    lengths = np.full(len(scores), n)
    decoders = [
        lambda: [chu_liu_edmonds(matrix) for matrix in transposed],
        lambda: mst.decode(scores, lengths),
        lambda: [mst.decode(matrix[None], lengths[:1]) for matrix in scores],
    ]
    rounds = [[timeit(decoder, number=1) for decoder in decoders] for _ in range(7)]
    ufal, batch, single = np.min(rounds, axis=0) / len(scores)
    times = f"{ufal * 1e6:10.1f} {batch * 1e6:9.1f}"
    print(f"{score_type:8}{n:5} {times} {ufal / batch:6.1f} {ufal / single:13.1f}")


def main(parser: Parser, dev: list[Sentence]) -> None:
    print("scores  nodes  ufal (µs) ours (µs)  ratio  one per call")
    words = [word for sentence in dev for word in sentence.words]
    for n in SIZES:
        compare_decoders("random", np.random.default_rng(n).normal(size=(max(4, 5000 // n), n, n)))
    for n in SIZES:
        matching = [s.words for s in dev if len(s.words) == n - 1]  # the long ones are run together
        sentences = (
            matching if len(matching) > 3 else [words[i * n : i * n + n - 1] for i in range(4)]
        )
        compare_decoders("trained", np.stack([tree.scores for tree in parser.parse(sentences)]))

"""Print a table of a run's dev scores on many treebanks, by UD's scorer, and their means.

python -m benchmarks.multilingual multilingual path/to/UD_* --max_words 1500 -o parsed

The run identifies each sentence's language itself.
"""

import argparse
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from headwise import Parser, Sentence
from headwise.conllu import read_trees, write_conllu
from headwise.evaluation.ud_scorer import compute_aligned_metrics
from headwise.segmenter.gold import reconstruct_text, split_paragraphs

METRICS = ("words", "sentences", "upos", "feats", "lemmas", "uas", "las", "gold_las")
HEADER = ("Words", "Sentences", "UPOS", "UFeats", "Lemmas", "UAS", "LAS", "LAS with gold words")


def read_first_trees(path: Path, max_words: int) -> list[Sentence]:
    trees = read_trees(path)
    totals = accumulate(map(len, trees))
    return [tree for tree, total in zip(trees, totals, strict=True) if total <= max_words]


def print_row(name: str, cells: list[str]) -> None:
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    arg_parser = argparse.ArgumentParser(description=__doc__)
    arg_parser.add_argument("run")
    arg_parser.add_argument("treebanks", nargs="+", type=Path)
    arg_parser.add_argument("--max_words", type=int, default=10**9, help="of each dev file")
    arg_parser.add_argument("-o", "--output", type=Path, help="a directory for the parsed text")
    args = arg_parser.parse_args()
    parser = Parser.load(args.run)
    print_row("Treebank", ["Code", *HEADER])
    print_row("---", ["---"] * (1 + len(HEADER)))
    scores_by_metric = defaultdict(list)
    for path in (path for treebank in args.treebanks for path in treebank.glob("*dev.conllu")):
        gold = read_first_trees(path, args.max_words)
        trees = parser.parse_text("\n\n".join(map(reconstruct_text, split_paragraphs(gold))))
        if args.output:
            write_conllu(args.output / path.name, trees)
        metrics = compute_aligned_metrics(gold, trees)
        metrics["gold_las"] = parser.evaluate(gold)["las"]
        for key, score in metrics.items():
            scores_by_metric[key].append(score)
        cells = [f"{100 * metrics[key]:.1f}" if key in metrics else "" for key in METRICS]
        print_row(path.parent.name.removeprefix("UD_"), [path.name.partition("_")[0], *cells])
    means = [fmean(scores_by_metric[key]) for key in METRICS]
    print_row("**Mean**", ["", *(f"**{100 * mean:.1f}**" for mean in means)])


if __name__ == "__main__":
    main()

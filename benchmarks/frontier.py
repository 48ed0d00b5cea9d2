"""Time runs and spaCy on raw text, score them with UD's scorer, and draw LAS against speed.

python -m benchmarks.frontier path/to/UD_English-EWT runs/fast runs/cpu -o docs/speed.png
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit
from typing import NamedTuple

import spacy
from matplotlib.figure import Figure
from spacy.language import Language
from spacy.tokens import Doc

from benchmarks.timing import format_spread
from headwise import Parser, Sentence
from headwise.conllu import read_trees
from headwise.evaluation.ud_scorer import compute_aligned_metrics
from headwise.segmenter.gold import reconstruct_text, split_paragraphs

PIPELINE = "tagger,morphologizer,trainable_lemmatizer,parser"
ROUNDS = 3


class Corpus(NamedTuple):
    gold: list[Sentence]
    texts: list[str]  # its paragraphs


class BenchmarkResult(NamedTuple):
    name: str
    speed: float  # gold words a second
    scores: dict[str, float]


def read_corpus(*files: Path) -> Corpus:
    gold = [tree for file in files for tree in read_trees(file)]
    return Corpus(gold, [reconstruct_text(trees).strip() for trees in split_paragraphs(gold)])


def measure_speed(parse: Callable[[list[str]], object], corpus: Corpus) -> float:
    return sum(map(len, corpus.gold)) / timeit(partial(parse, corpus.texts), number=1)


def measure_spacy_speed(nlp: Language, corpus: Corpus) -> float:
    """With one process or with one per core, whichever is faster."""

    def parse_texts(process_count: int, texts: list[str]) -> object:
        return list(nlp.pipe(texts, batch_size=128, n_process=process_count))

    counts = (1, os.cpu_count())
    return max(measure_speed(partial(parse_texts, count), corpus) for count in counts)


def compare_speed(
    parser: Parser, name: str, nlp: Language, dev: Corpus, long: Corpus, spacy_speeds: list[float]
) -> BenchmarkResult:
    """Alternate with spaCy, whose speeds are appended to `spacy_speeds`."""
    trees = [tree for document in parser.parse_texts(dev.texts) for tree in document]
    corpus = dev if parser.configs[0].encoder_layers else long
    speeds = []
    ratios = []
    for _ in range(ROUNDS):
        spacy_speeds.append(measure_spacy_speed(nlp, long))
        speeds.append(measure_speed(parser.parse_texts, corpus))
        ratios.append(speeds[-1] / spacy_speeds[-1])
    print(f"{name} against spaCy: {format_spread(ratios)}", flush=True)
    return BenchmarkResult(name, median(speeds), compute_aligned_metrics(dev.gold, trees))


def convert_doc(doc: Doc) -> list[Sentence]:
    return [
        Sentence(
            words=[token.text for token in span],
            heads=[0 if token.head == token else token.head.i - span.start + 1 for token in span],
            labels=[token.dep_.lower().partition("||")[0] for token in span],
            tags=[token.pos_ or "X" for token in span],
            lemmas=[token.lemma_ for token in span],
            xpos=[token.tag_ for token in span],
            feats=[str(token.morph) or "_" for token in span],
        )
        for span in doc.sents
    ]


def train_spacy(train: Path, dev: Path, directory: Path) -> None:
    """Its efficiency pipeline, with its own defaults, which stop when dev stops improving."""

    def run_spacy(*arguments: object) -> None:
        subprocess.run([sys.executable, "-m", "spacy", *map(str, arguments)], check=True)

    directory.mkdir(parents=True, exist_ok=True)
    config = directory / "config.cfg"
    run_spacy("init", "config", config, "--force", "--lang=en", "--pipeline", PIPELINE)
    paths = []
    for split, file in [("train", train), ("dev", dev)]:
        run_spacy("convert", file, directory, "--n-sents=10")
        paths += [f"--paths.{split}", directory / f"{file.stem}.spacy"]
    run_spacy("train", config, "--output", directory, *paths)


def draw_frontier(results: list[BenchmarkResult], file: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, speed, scores in results:
        point = (speed, 100 * scores["las"])
        axes.plot(*point, "o", color="tab:gray" if name == "spaCy" else "tab:blue")
        offset = (0, -15) if name.endswith("int8") else (0, 7)  # it lies next to the same run
        axes.annotate(name, point, xytext=offset, textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="words a second", ylabel="LAS from raw text, on dev")
    axes.set_xticks([500, 1000, 2000, 5000, 10_000, 20_000])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.margins(0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    figure.savefig(file, dpi=150)


def main() -> None:
    arg_parser = argparse.ArgumentParser(description=__doc__)
    arg_parser.add_argument("treebank", type=Path)
    arg_parser.add_argument("runs", nargs="+", help="each named after its preset")
    arg_parser.add_argument("--spacy", type=Path, default="build/peers/spacy", help="trained once")
    arg_parser.add_argument("-o", "--output", type=Path, default="speed.png")
    args = arg_parser.parse_args()
    (train,) = args.treebank.glob("*train.conllu")
    (dev_file,) = args.treebank.glob("*dev.conllu")
    if not (args.spacy / "model-best").exists():
        train_spacy(train, dev_file, args.spacy)

    dev = read_corpus(dev_file)
    long = read_corpus(train, dev_file)  # so that starting processes costs little
    nlp = spacy.load(args.spacy / "model-best")
    spacy_speeds: list[float] = []
    results = []
    with tempfile.TemporaryDirectory() as empty:
        os.environ["HEADWISE_CACHE"] = empty  # training has left dev's features in the usual one
        for run in args.runs:
            parser = Parser.load(run, precision="auto")
            name = f"{Path(run).name}.yml"
            results.append(compare_speed(parser, name, nlp, dev, long, spacy_speeds))
            if parser.configs[0].encoder_layers:
                parser = Parser.load(run, precision="int8")
                name += ", int8"
                results.append(compare_speed(parser, name, nlp, dev, long, spacy_speeds))
    spacy_trees = [tree for doc in nlp.pipe(dev.texts) for tree in convert_doc(doc)]
    spacy_scores = compute_aligned_metrics(dev.gold, spacy_trees)
    results.append(BenchmarkResult("spaCy", median(spacy_speeds), spacy_scores))
    for name, speed, scores in results:
        metrics_text = "  ".join(f"{key} {100 * value:.2f}" for key, value in scores.items())
        print(f"{name:14}{speed:8,.0f} words a second  {metrics_text}")
    draw_frontier(results, args.output)


if __name__ == "__main__":
    main()

"""The commands that evaluate runs: evaluate, report and curves."""

import json
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from headwise.cli.inputs import validate_output_path
from headwise.cli.loading import create_run_arg_parser, load_parser, parse_path_argument
from headwise.config import read_yaml
from headwise.evaluation.curves import draw_curves, make_run_labels, read_history
from headwise.serialization.members import count_members, list_members
from headwise.system.errors import HeadwiseError
from headwise.system.files import open_output, write_atomically

if TYPE_CHECKING:
    from headwise import Sentence

IMAGE_FORMATS = ("png", "pdf", "svg")


def run_evaluate(argv: list[str]) -> None:
    arg_parser = create_run_arg_parser(
        "evaluate", "Score a run, or another parser's CoNLL-U, on gold trees."
    )
    arg_parser.add_argument("runs", nargs="+", metavar="RUN", help="several runs form an ensemble")
    arg_parser.add_argument("gold", type=Path, metavar="GOLD", help="a CoNLL-U file")
    arg_parser.add_argument(
        "--raw", action="store_true", help="start from the text, not gold words"
    )
    arg_parser.add_argument("--json", action="store_true", help="print as in metrics.jsonl")
    args = arg_parser.parse_intermixed_args(argv)
    files = [run for run in args.runs if Path(run).is_file()]
    if files and len(args.runs) > 1:
        raise HeadwiseError(f"{files[0]} is a file, and only runs can form an ensemble.")

    with redirect_stdout(sys.stderr):  # a student's model may print
        metrics, names = _evaluate_raw_text(args) if args.raw else _evaluate_gold_words(args)
    if args.json:
        print(json.dumps(metrics))
        return
    for key, value in metrics.items():
        print(f"{names[key]:20}{value:7.2%}")


def run_report(argv: list[str]) -> None:
    arg_parser = create_run_arg_parser(
        "report", "Write an HTML error report for one run, or compare two."
    )
    arg_parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="one or two: runs, or CoNLL-U files"
    )
    arg_parser.add_argument("gold", type=Path, metavar="GOLD", help="a CoNLL-U file")
    arg_parser.add_argument("-o", "--output", metavar="FILE", help="default: report-RUN-GOLD.html")
    args = arg_parser.parse_intermixed_args(argv)
    if len(args.runs) > 2:
        raise HeadwiseError(f"a report is on one run or two, not on {len(args.runs)}.")
    names = [Path(run).resolve().name for run in args.runs]
    if len(set(names)) < len(names):
        names = [f"{names[0]} (first)", f"{names[1]} (second)"]
    stem = re.sub(r"\W+", "-", " ".join(["report", *names, args.gold.stem]))
    output = parse_path_argument(args.output or f"{stem}.html")
    validate_output_path(output, [args.gold, *map(Path, args.runs)])

    from headwise.conllu import read_trees
    from headwise.evaluation.report import RunResult, render_report

    gold = read_trees(args.gold)
    results = []
    with open_output(output) as file, redirect_stdout(sys.stderr):
        for name, run in zip(names, args.runs, strict=True):
            if Path(run).is_file():
                results.append(RunResult(name, _read_predictions(Path(run), args.gold), []))
            else:
                parser = load_parser(args, run)
                history = read_history(parser.saved_models[0].directory.parent)
                results.append(RunResult(name, list(parser.predict_trees(gold)), history))
        file.write(render_report(f"{' and '.join(names)} on {args.gold.name}", gold, results))
    if output:
        print(f"Wrote {output}")


def run_curves(argv: list[str]) -> None:
    arg_parser = ArgumentParser("headwise curves", description="Draw several runs in one picture.")
    arg_parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's directory")
    arg_parser.add_argument("-o", "--output", type=Path, default="curves.png", metavar="FILE")
    arg_parser.add_argument("--title", default="")
    args = arg_parser.parse_intermixed_args(argv)
    image_format = args.output.suffix.lower().removeprefix(".")
    if image_format not in IMAGE_FORMATS:
        raise HeadwiseError(f"-o must end in one of {', '.join(IMAGE_FORMATS)}.")

    runs = []
    for run in args.runs:
        runs += list_members(run, count_members(run)) or [run]
    runs = list(dict.fromkeys(runs))
    histories = [read_history(run) for run in runs]
    for run, rows in zip(runs, histories, strict=True):
        if not rows:
            raise HeadwiseError(f"{run} has no finished epoch in metrics.jsonl.")
    files = [run / "config.yml" for run in runs]
    configs = [read_yaml(file) if file.exists() else {} for file in files]
    labels = make_run_labels(configs, [str(run) for run in runs])
    with write_atomically(args.output) as temporary_path:
        draw_curves(
            dict(zip(labels, histories, strict=True)), args.title, temporary_path, image_format
        )
    print(f"Wrote {args.output}")


def _evaluate_gold_words(args: Namespace) -> tuple[dict[str, float], dict[str, str]]:
    from headwise.conllu import read_trees
    from headwise.evaluation.metrics import METRIC_NAMES, compute_metrics

    gold = read_trees(args.gold)
    if Path(args.runs[0]).is_file():
        predicted = _read_predictions(Path(args.runs[0]), args.gold)
        return compute_metrics(gold, predicted), METRIC_NAMES
    return load_parser(args, *args.runs).evaluate(gold), METRIC_NAMES


def _evaluate_raw_text(args: Namespace) -> tuple[dict[str, float], dict[str, str]]:
    from headwise.conllu import read_conllu, read_trees
    from headwise.evaluation.ud_scorer import UD_METRIC_NAMES, compute_aligned_metrics
    from headwise.segmenter.gold import reconstruct_text, split_paragraphs

    gold = read_trees(args.gold)
    if Path(args.runs[0]).is_file():
        predicted = read_conllu(args.runs[0])
    else:
        text = "\n\n".join(map(reconstruct_text, split_paragraphs(gold)))
        predicted = load_parser(args, *args.runs).parse_text(text)
    return compute_aligned_metrics(gold, predicted), UD_METRIC_NAMES


def _read_predictions(path: Path, gold_path: Path) -> list["Sentence"]:
    """Return another parser's trees for the gold sentences that have heads."""
    from headwise.conllu import read_conllu

    gold = read_conllu(gold_path)
    trees = read_conllu(path, check_trees=False)
    for sentence, tree in zip(gold, trees, strict=False):
        if sentence.words != tree.words:
            raise HeadwiseError(
                f"{tree.source_location}: the words differ from {sentence.source_location}. "
                "To score a parser with its own tokenization, use headwise evaluate with --raw."
            )
    if len(trees) != len(gold):
        raise HeadwiseError(f"{path} has {len(trees)} sentences, and {gold_path} {len(gold)}.")
    pairs = zip(gold, trees, strict=True)
    return [tree for sentence, tree in pairs if sentence.has_heads()]

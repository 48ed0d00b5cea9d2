"""Render the HTML error report of one parser, or the comparison of two."""

import base64
import io
from typing import Any, NamedTuple

from headwise.evaluation import analysis
from headwise.evaluation.calibration import compute_calibration_error
from headwise.evaluation.curves import History, draw_curves
from headwise.evaluation.metrics import (
    METRIC_DESCRIPTIONS,
    METRIC_NAMES,
    compare_trees,
    compute_metrics,
)
from headwise.evaluation.templates import render_page
from headwise.trees.sentence import Sentence

EXAMPLE_COUNT = 3  # trees under each heading


class RunResult(NamedTuple):
    name: str
    trees: list[Sentence]
    history: History  # empty for a file, and for a run that came without its metrics.jsonl


def render_report(title: str, gold: list[Sentence], results: list[RunResult]) -> str:
    tests = {}
    wins = []
    if len(results) == 2:
        first, second = (result.trees for result in results)
        tests = analysis.run_paired_bootstrap(gold, first, second)
        wins = [_find_wins(gold, first, second), _find_wins(gold, second, first)]
    return render_page(
        "report.html",
        title=title,
        gold=gold,
        runs=[_analyze_result(gold, result) for result in results],
        names=METRIC_NAMES,
        meanings=METRIC_DESCRIPTIONS,
        curves=_encode_curves(results),
        tests=tests,
        wins=wins,
    )


def _analyze_result(gold: list[Sentence], result: RunResult) -> dict[str, Any]:
    words = analysis.collect_outcomes(gold, result.trees)
    has_confidence = result.trees[0].scores is not None
    return {
        "name": result.name,
        "scores": compute_metrics(gold, result.trees),
        "calibration": compute_calibration_error(gold, result.trees) if has_confidence else None,
        "tables": analysis.build_error_tables(words),
        "relations": analysis.compute_precision_recall(words),
        "confusions": analysis.count_confusions(words).most_common(12),
        "examples": {
            kind: analysis.select_examples(words, kind)[:EXAMPLE_COUNT]
            for kind in analysis.ATTACHMENTS
        },
    }


def _encode_curves(results: list[RunResult]) -> str:
    """Return a base64 PNG, or "" if no result has a history."""
    image = io.BytesIO()
    if histories := {result.name: result.history for result in results if result.history}:
        draw_curves(histories, "", image)
    return base64.b64encode(image.getvalue()).decode()


def _find_wins(
    gold: list[Sentence], winner: list[Sentence], loser: list[Sentence]
) -> list[tuple[Sentence, Sentence]]:
    """Return the gold and the losing tree of each sentence that only `winner` gets correct."""
    wins = [
        (sentence, losing_tree)
        for sentence, winning_tree, losing_tree in zip(gold, winner, loser, strict=True)
        if all(compare_trees(sentence, winning_tree)["uas"])
        and not all(compare_trees(sentence, losing_tree)["uas"])
    ]
    return sorted(wins, key=lambda win: abs(len(win[0]) - 10))

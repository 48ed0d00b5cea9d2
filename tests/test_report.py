import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import DEV, CommandFailed, needs_chromium, open_page, train_run

from headwise import Parser, Sentence
from headwise.conllu import read_conllu, write_conllu
from headwise.evaluation import analysis
from headwise.evaluation.metrics import compute_metrics
from headwise.trees.drawing import ERROR_COLOR, draw_tree

GOLD = Sentence(
    ["Ann", "'s", "old", "cats", "sat", "on", "mats", "purring", "and", "slept"],
    [4, 1, 4, 5, 0, 7, 5, 5, 10, 5],
    ["nmod:poss", "case", "amod", "nsubj", "root", "case", "obl", "advcl", "cc", "conj"],
    ["PROPN", "PART", "ADJ", "NOUN", "VERB", "ADP", "NOUN", "VERB", "CCONJ", "VERB"],
)
PREDICTED = replace(  # four wrong heads, one wrong label, and one other subtype
    GOLD,
    heads=[4, 1, 1, 5, 0, 7, 4, 7, 10, 8],
    labels=["nmod", "case", "amod", "obj", "root", "case", "nmod", "acl", "cc", "conj"],
    scores=np.zeros((11, 11)),
)


def test_error_tables():
    tables = analysis.build_error_tables(analysis.collect_outcomes([GOLD], [PREDICTED]))
    assert tables["attachment"] == {
        "prepositional phrase": (1, 1, 0),
        "verb phrase": (1, 1, 0),
        "modifier": (2, 1, 0),  # 's is not a preposition
        "coordination": (2, 1, 0),
    }
    arc_counts = {"root": (1, 0, 0), "1": (5, 1, 1), "2": (1, 1, 0), "3–5": (3, 2, 0)}
    assert tables["arc length"] == arc_counts
    assert tables["sentence length"] == {"1–10": (10, 4, 1)}
    assert tables["relation"]["case"] == (2, 0, 0)
    assert tables["relation"]["nsubj"] == (1, 0, 1)


def test_precision_recall():
    rates = analysis.compute_precision_recall(analysis.collect_outcomes([GOLD], [PREDICTED]))
    assert (rates["nmod"], rates["case"], rates["nsubj"]) == ((0.5, 1), (1, 1), (None, 0))


def test_confusions():
    outcomes = analysis.collect_outcomes([GOLD], [PREDICTED])
    assert analysis.count_confusions(outcomes) == {("nsubj", "obj"): 1}


def test_error_examples():
    outcomes = analysis.collect_outcomes([GOLD], [PREDICTED])
    assert [example.k for example in analysis.select_examples(outcomes, "verb phrase")] == [7]


def test_drawing_marks_errors():
    svg = draw_tree(PREDICTED, GOLD)
    assert svg.count("dasharray") == 2 * 4 and svg.count(f'stroke="{ERROR_COLOR}"') == 2 * 5
    assert ERROR_COLOR not in draw_tree(PREDICTED) + draw_tree(PREDICTED, Sentence(GOLD.words))


def test_paired_bootstrap():
    correct = replace(GOLD, scores=PREDICTED.scores)
    baseline = [PREDICTED, correct] * 50

    def compare_with_baseline(trees):
        return analysis.run_paired_bootstrap([GOLD] * 100, baseline, trees)["uas"]

    assert compare_with_baseline(baseline) == (0, 0, 1)

    low, high, p = compare_with_baseline(baseline[::-1])  # each sentence is 0.4 better or worse
    assert (low, high) == pytest.approx((-1.96 * 0.04, 1.96 * 0.04), abs=0.005)
    assert p > 0.9

    # Three sentences are better, and a resample misses all three with probability 0.97¹⁰⁰.
    low, high, p = compare_with_baseline([correct] * 6 + baseline[6:])
    assert low == 0 < high
    assert p == pytest.approx(2 * 0.97**100, abs=0.01)


def test_report_without_history(trained_runs, run_cli):
    shutil.copytree(trained_runs[1] / "model", "mlp/model")
    assert run_cli("report", "mlp", DEV) == "Wrote report-mlp-en_sample-ud-dev.html\n"


def test_report_with_equal_names(trained_runs, run_cli):
    shutil.copytree(trained_runs[1], "mlp")
    run_cli("report", "mlp", trained_runs[1], DEV, "-o", "two.html")
    assert "only mlp (second) gets right: 0" in Path("two.html").read_text("utf-8")


def test_report_rejects_three_runs(run_cli):
    with pytest.raises(CommandFailed, match="one run or two"):
        run_cli("report", "a", "b", "c", DEV)


@needs_chromium
def test_report_in_browser(trained_runs, run_cli):
    word, label = "</text></svg><script>document.title='run'</script>", "<img src=x>"
    gold = read_conllu(DEV)
    for sentence in gold:
        sentence.words[0], sentence.labels[-1] = word, label
    write_conllu("<i>.conllu", gold)
    shutil.copytree(trained_runs[1], "<u>")
    run_cli("report", trained_runs[0], "<u>", "<i>.conllu", "-o", "page.html")

    with open_page(Path("page.html").absolute().as_uri()) as (page, requests):
        assert page.title() == "disentangled and <u> on <i>.conllu" and len(requests) == 1
        assert page.locator("script, i, u").count() == 0 and page.locator("img").count() == 1
        assert page.locator("img").evaluate("image => image.naturalWidth") > 0
        assert word in page.locator("svg text").all_text_contents()
        assert label in page.locator("#relation").inner_text()
        assert "sent_id" in page.locator("figcaption").first.inner_text()
        assert "not about the sentence's root" in page.locator("ul").inner_text()
        assert "precision" in page.locator("#precision-and-recall").inner_text()
        row = page.locator("#scores tr", has_text="UAS").inner_text().split("\t")
    first, second = (100 * Parser.load(run).evaluate(gold)["uas"] for run in trained_runs)
    assert row[1:4] == [f"{first:.2f}", f"{second:.2f}", f"{second - first:+.2f}"]


def test_report_cannot_overwrite_input(trained_runs, run_cli):
    shutil.copy(DEV, "g.conllu")
    Path("link").symlink_to("g.conllu")
    for output in ("g.conllu", "link"):
        with pytest.raises(CommandFailed, match="would overwrite the input g.conllu"):
            run_cli("report", trained_runs[0], "g.conllu", "-o", output)
    assert Path("g.conllu").read_bytes() == DEV.read_bytes()


@pytest.fixture
def predicted_file(trained_runs, run_cli):
    run_cli("parse", trained_runs[0], DEV, "-o", "other.conllu")
    return "other.conllu"


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_evaluate_file(trained_runs, run_cli, predicted_file, flags):
    expected = json.loads(run_cli("evaluate", trained_runs[0], DEV, "--json"))
    metrics = json.loads(run_cli("evaluate", predicted_file, DEV, "--json", *flags))
    assert (metrics["uas"], metrics["las"]) == pytest.approx((expected["uas"], expected["las"]))


def test_report_on_file(trained_runs, run_cli, predicted_file):
    run_cli("report", predicted_file, trained_runs[0], DEV, "-o", "two.html")
    assert "only other.conllu gets right: 0" in Path("two.html").read_text("utf-8")


def test_evaluate_file_with_other_words(run_cli):
    write_conllu("other.conllu", read_conllu(DEV)[1:])
    with pytest.raises(CommandFailed, match="other.conllu, line 3: the words differ.*--raw"):
        run_cli("evaluate", "other.conllu", DEV)


def test_subtypes_count_in_full_las():
    metrics = compute_metrics([GOLD], [PREDICTED])
    assert (metrics["las"], metrics["full_las"]) == (0.5, 0.4)


def test_missing_labels():
    root_only = replace(PREDICTED, labels=["_"] * 4 + ["root"] + ["_"] * 5)
    assert compute_metrics([GOLD], [root_only])["las"] == 0.1
    assert "las" not in compute_metrics([GOLD], [replace(PREDICTED, labels=[])])


def test_curve_labels(trained_runs, run_cli):
    runs = [
        *trained_runs,
        shutil.copytree(trained_runs[1], "wide"),
        shutil.copytree(trained_runs[1], "again"),
    ]
    settings = Path("wide/config.yml")
    settings.write_text(settings.read_text().replace("mlp_dim: 32", "mlp_dim: 64"))
    run_cli("curves", *runs, "-o", "all.svg")
    svg = Path("all.svg").read_text("utf-8")
    for label in ("disentangled, mlp_dim 32:", "mlp, mlp_dim 64:", "mlp, mlp_dim 32 (again):"):
        assert label in svg
    with pytest.raises(CommandFailed, match="nowhere has no finished epoch"):
        run_cli("curves", "nowhere")


def test_run_name_labels_curves(config, run_cli):
    directory = train_run(config.copy_with(run_name="my: baseline"))
    assert directory.name.startswith("my-baseline-")
    run_cli("curves", directory, "-o", "curves.svg")
    assert "my: baseline: best UAS" in Path("curves.svg").read_text("utf-8")
